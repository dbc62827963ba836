"""A compiled graph, ready to run."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import unset_fake_temporarily

from irsched.backend.emit import emit
from irsched.dialects.graph import GraphOp
from irsched.dialects.irs import to_text
from irsched.dialects.types import is_tensor, layout_of
from irsched.dialects.verifier import verify
from irsched.frontend.importer import Imported
from irsched.options import Options
from irsched.passes.report import Report, report_on, schedule_of
from irsched.runtime.inputs import OverlapCheck, TypeCheck, UnfitArguments
from irsched.runtime.loader import Run, load

_dumps = itertools.count()


def _as_python_would(results: list[Any]) -> Any:
    return tuple(results) if len(results) > 1 else results[0] if results else None


class Program:
    """Call it as the function that it was made from. It records no gradients."""

    def __init__(
        self,
        imported: Imported,
        options: Options,
        any_device: bool = False,
        flatten: Callable[..., list[Any]] = lambda *args: list(args),
        unflatten: Callable[[list[Any]], Any] = _as_python_would,
    ) -> None:
        self._imported, self._options, self._any_device = imported, options, any_device
        self._runs: dict[torch.device, Run] = {}
        self._flatten, self._unflatten = flatten, unflatten
        for stage in options.pipeline():
            stage.run(self.graph)
        verify(self.graph)
        if folder := os.environ.get("IRSCHED_DUMP_DIR"):
            self._dump(Path(folder))

    @property
    def graph(self) -> GraphOp:
        return self._imported.graph

    @cached_property
    def ir(self) -> str:
        return to_text(self.graph)

    @cached_property
    def source(self) -> str:
        return emit(self.graph).source

    @cached_property
    def report(self) -> Report:
        return report_on(self.graph)

    @cached_property
    def schedule(self) -> str:
        return schedule_of(self.graph)

    def _dump(self, folder: Path) -> None:
        rank = dist.get_rank() if dist.is_initialized() else 0
        folder.mkdir(parents=True, exist_ok=True)
        stem = f"rank{rank}.{next(_dumps):03}.{self.graph.sym_name.data.replace('/', '_')}"
        for suffix, text in (("mlir", self.ir), ("py", self.source), ("txt", f"{self.report}\n")):
            (folder / f"{stem}.{suffix}").write_text(text, encoding="utf-8")

    def boxed(self, device: torch.device, *checks: Callable[[list[Any]], None]) -> Run:
        """A function from a list of arguments, which it empties, to the list of results."""
        imported, graph = self._imported, self.graph
        with unset_fake_temporarily():
            run = load(graph, device, self._options.cuda_graphs)
        if graph.writable and sum(map(is_tensor, graph.inputs)) > 1:
            checks += (OverlapCheck(graph),)
        if imported.offsets:
            checks += (self._check_offsets,)
        bound, hidden = imported.bound, imported.hidden_outputs

        def checked(args: list[Any]) -> list[Any]:
            args += bound
            for check in checks:
                check(args)
            return run(args)[:-hidden] if hidden else run(args)

        return checked

    def _check_offsets(self, args: list[Any]) -> None:
        for n, offset in self._imported.offsets.items():
            if args[n].storage_offset() != offset:
                raise UnfitArguments(f"argument {n} must start at offset {offset}, for as_strided")

    def _device_for(self, args: list[Any]) -> torch.device:
        for value, arg in zip(self.graph.inputs, args, strict=False) if self._any_device else ():
            if isinstance(arg, torch.Tensor) and is_tensor(value) and not layout_of(value).device:
                return arg.device
        return self._imported.device

    def __call__(self, *args: Any) -> Any:
        flat = self._flatten(*args)
        if (device := self._device_for(flat)) not in self._runs:
            self._runs[device] = self.boxed(device, TypeCheck(self.graph, device))
        with torch.no_grad(), torch._C._DisableAutocast():
            return self._unflatten(self._runs[device](flat))
