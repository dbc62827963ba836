"""Turns a graph into a function that runs it on one device."""

from __future__ import annotations

import hashlib
import linecache
import os
from typing import Any

import torch

from irsched.backend.emit import emit
from irsched.backend.tiling import interpreter_machine
from irsched.runtime.cuda_graphs import Replayer, warn_of_no_replay
from irsched.runtime.evaluator import evaluated
from irsched.runtime.interface import Run
from irsched.versions import Version


def _execute(source: str) -> dict[str, Any]:
    # Triton and tracebacks both read the text of a function back.
    name = f"<irsched {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    scope: dict[str, Any] = {"__name__": "irsched.generated"}
    exec(compile(source, name, "exec"), scope)
    return scope


def _on_device(run: Run, index: int) -> Run:
    current = torch._C._cuda_getDevice

    def guarded(args: list[Any]) -> list[Any]:
        if current() == index:
            return run(args)
        with torch.cuda.device(index):
            return run(args)

    return guarded


def load(version: Version, device: torch.device, replay: bool = False) -> Run:
    """Kernels run as Triton on CUDA. Elsewhere they run as ATen, or in Triton's interpreter."""
    interprets = device.type == "cpu" and os.environ.get("TRITON_INTERPRET", "0") not in ("", "0")
    shuffle = os.environ.get("IRSCHED_SHUFFLE_PROGRAMS") if interprets else None
    seed = int(shuffle) if shuffle else None
    module = version.module if seed is None else emit(version.graph, interpreter_machine(seed))
    if not module.kernels or not (interprets or device.type == "cuda"):
        scope = _execute(module.source_without_kernels)
        scope |= {kernel.name: evaluated(kernel.signature) for kernel in module.kernels}
    elif interprets:
        from irsched.runtime import interpreter

        scope = _execute(module.source)
        scope |= {x.name: interpreter.interpreted(scope[x.name], seed) for x in module.kernels}
    else:
        from irsched.runtime.kernel import compile_all

        scope = _execute(module.source)
        with torch.cuda.device(device):
            compile_all(scope[kernel.name] for kernel in module.kernels)
        scope |= {kernel.name: scope[kernel.name].launch for kernel in module.kernels}
    run: Run = scope["build"](device)
    if device.type != "cuda":
        return run
    if replay and version.interface.replayable:
        with torch.cuda.device(device):
            run = Replayer(version.interface, run)
    elif replay:
        warn_of_no_replay("it needs the host, or its results are too large to copy out")
    return _on_device(run, device.index)
