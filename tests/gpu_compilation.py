"""Triton's interpreter accepts kernels that its compiler rejects, so tests compile them too."""

import functools
import re

from irsched.backend.tiling import GPU


def compiling_too(interpreted):
    """Wraps `interpreter.interpreted` so that each kernel that runs is compiled for sm_90."""

    def wrapper(kernel, seed):
        interpret = interpreted(kernel, seed)
        lengths = map(int, re.findall(r"tl.arange\(0, (\d+)\)", kernel._jit.src))
        if max(lengths, default=0) > GPU.largest:  # sized for the interpreter, and slow to compile
            return interpret
        compile_once = functools.cache(kernel.compile_for)

        def launch(programs, *arguments):
            wide = dict(zip(kernel.types, arguments, strict=True)).get("WIDE", False)
            compile_once(90, bool(wide))
            interpret(programs, *arguments)

        return launch

    return wrapper
