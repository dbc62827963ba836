"""A compiled graph, ready to run."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Sequence
from functools import cache, cached_property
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
from irsched.explain import Explanation, analyse, read_profile
from irsched.frontend.importer import Imported
from irsched.options import Options
from irsched.passes.chain import ChainPass, chain_of, rewrites_of
from irsched.passes.editor import GraphPass
from irsched.passes.pipeline import collector_paused
from irsched.passes.report import Report, report_on, schedule_of
from irsched.runtime.inputs import OverlapCheck, TypeCheck, UnfitArguments
from irsched.runtime.loader import Run, load
from irsched.runtime.rendezvous import Rendezvous, counting_replays

_dumps = itertools.count()


def _as_python_would(results: list[Any]) -> Any:
    return tuple(results) if len(results) > 1 else results[0] if results else None


class _Version:
    """A graph that has been through the passes, and what there is to say about it."""

    @collector_paused()
    def __init__(self, graph: GraphOp, stages: Sequence[GraphPass]) -> None:
        for stage in stages:
            stage.run(graph)
        verify(graph)
        self.graph = graph

    @cached_property
    def ir(self) -> str:
        return to_text(self.graph)

    @cached_property
    def source(self) -> str:
        return emit(self.graph).source

    @cached_property
    def report(self) -> Report:
        return report_on(self.graph)


class Program:
    """Call it as the function that it was made from. It records no gradients.

    It has two versions if the passes rewrote its collectives. Its properties are those of the one
    that ran last.
    """

    @collector_paused()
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
        graph, stages = imported.graph, options.pipeline(imported.device)
        while stages and not isinstance(stages[0], ChainPass):
            stages.pop(0).run(graph)
        asks = stages and options.rewrite_collectives == "agreed" and chain_of(graph)
        written = graph.clone() if asks else graph
        self._version = self._best = _Version(graph, stages)
        self._as_written: Callable[[], _Version] | None = None
        if rewrites_of(written) != rewrites_of(graph):
            rest = [stage for stage in stages if not isinstance(stage, ChainPass)]
            self._as_written = cache(lambda: _Version(written, rest))
        self._number = next(_dumps)
        self._dump()

    @property
    def graph(self) -> GraphOp:
        return self._version.graph

    @property
    def ir(self) -> str:
        return self._version.ir

    @property
    def source(self) -> str:
        return self._version.source

    @property
    def report(self) -> Report:
        return self._version.report

    @property
    def schedule(self) -> str:
        return schedule_of(self.graph)

    def explain(self, profile: str | os.PathLike[str] | None = None) -> Explanation:
        """Where its time and memory go. `profile` is a Chrome trace from torch's profiler."""
        ran = read_profile(Path(profile).read_text("utf-8-sig"), str(profile)) if profile else None
        stages = self._options.pipeline(self._imported.device)
        return Explanation([analyse(self.graph, compiled_with=stages, profile=ran)])

    def _repr_html_(self) -> str:
        return self.explain()._repr_html_()

    def _dump(self) -> None:
        if folder := os.environ.get("IRSCHED_DUMP_DIR"):
            rank = dist.get_rank() if dist.is_initialized() else 0
            Path(folder).mkdir(parents=True, exist_ok=True)
            stem = f"rank{rank}.{self._number:03}.{self.graph.sym_name.data.replace('/', '_')}"
            for suffix, text in (
                ("mlir", self.ir),
                ("py", self.source),
                ("txt", f"{self.report}\n"),
            ):
                Path(folder, f"{stem}.{suffix}").write_text(text, encoding="utf-8")

    def _loaded(self, device: torch.device) -> Run:
        best, as_written, replays = self._best, self._as_written, self._options.cuda_graphs
        named = ((x.settings["group"], x.settings["ranks"]) for x in chain_of(best.graph))
        groups = list(dict.fromkeys(named))

        @cache
        def loaded(version: _Version) -> Run:
            with unset_fake_temporarily():
                run = load(version.graph, device, replays)
            return counting_replays(run, groups) if replays and groups else run

        if as_written is None:
            return loaded(best)
        rendezvous = Rendezvous(rewrites_of(best.graph), groups)
        loaded(best)

        def run(args: list[Any]) -> list[Any]:
            if (version := best if rendezvous.agreed() else as_written()) is not self._version:
                self._version = version
                self._dump()
            return loaded(version)(args)

        return run

    def boxed(self, device: torch.device, *checks: Callable[[list[Any]], None]) -> Run:
        """A function from a list of arguments, which it empties, to the list of results."""
        imported, graph, run = self._imported, self.graph, self._loaded(device)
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
