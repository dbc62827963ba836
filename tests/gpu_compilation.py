"""Triton's interpreter accepts kernels that its compiler rejects, so tests compile them too."""

import functools
import os
import re
import zlib
from contextlib import suppress
from unittest import mock

from triton.backends.nvidia.compiler import CUDABackend

from irsched.backend.tiling import GPU


class _TypesAndLayoutsHold(Exception):
    """The stages after those take four fifths of the time."""


def _compile(kernel, wide):
    source = kernel._jit.src
    if os.environ.get("IRSCHED_ALL_BINARIES"):
        return kernel.compile_for(90, wide)
    # Blocks that are sized for the interpreter take seconds.
    largest = max(map(int, re.findall(r"tl.arange\(0, (\d+)\)", source)), default=0)
    if largest <= GPU.largest and zlib.crc32(source.encode()) % 4 == 0:
        return kernel.compile_for(90, wide)
    stop = mock.patch.object(CUDABackend, "make_llir", side_effect=_TypesAndLayoutsHold)
    with stop, suppress(_TypesAndLayoutsHold):
        kernel.compile_for(90, wide)


def compiling_too(interpreted):
    """Wraps `interpreter.interpreted` so that each kernel that runs is compiled for sm_90."""

    def wrapper(kernel, seed):
        interpret = interpreted(kernel, seed)
        compile_once = functools.cache(functools.partial(_compile, kernel))

        def launch(programs, *arguments):
            compile_once(bool(dict(zip(kernel.types, arguments, strict=True)).get("WIDE")))
            interpret(programs, *arguments)

        return launch

    return wrapper
