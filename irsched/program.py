"""A compiled graph, ready to run."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import unset_fake_temporarily

from irsched.dialects.graph import GraphOp
from irsched.options import Options
from irsched.passes.chain import ChainPass
from irsched.passes.editor import GraphPass
from irsched.passes.report import Report, schedule_of
from irsched.progress import progress
from irsched.runtime.inputs import OverlapCheck, TypeCheck, UnfitArguments
from irsched.runtime.interface import Interface, Run
from irsched.runtime.loader import load
from irsched.runtime.outputs import tracked
from irsched.runtime.rendezvous import Rendezvous, counting_replays
from irsched.versions import Original, Version

if TYPE_CHECKING:
    from irsched.explain import Explanation

_dumps = itertools.count()


def _as_python_would(results: list[Any]) -> Any:
    return tuple(results) if len(results) > 1 else results[0] if results else None


class Program:
    """Call it as the function that it was made from. It records no gradients.

    It has two versions if the passes rewrote its collectives. Its properties are those of the one
    that ran last.
    """

    def __init__(
        self,
        original: Original,
        options: Options,
        any_device: bool = False,
        flatten: Callable[..., list[Any]] = lambda *args: list(args),
        unflatten: Callable[[list[Any]], Any] = _as_python_would,
        first: Sequence[GraphPass] = (),
    ) -> None:
        self._original, self._options, self._any_device = original, options, any_device
        self._runs: dict[torch.device, Run] = {}
        self._flatten, self._unflatten = flatten, unflatten
        stages = [*first, *options.pipeline(original.device)]
        asks = options.rewrite_collectives == "agreed" and original.communicates
        self._version = self._best = original.compile(stages)
        self._as_written: Callable[[], Version] | None = None
        if asks and self._best.interface.rewrites != original.rewrites:
            rest = [stage for stage in stages if not isinstance(stage, ChainPass)]
            self._as_written = cache(lambda: original.compile(rest))
        self._number = next(_dumps)
        self._dump()

    @property
    def graph(self) -> GraphOp:
        return self._version.graph

    @property
    def interface(self) -> Interface:
        return self._version.interface

    @property
    def ir(self) -> str:
        return self._version.ir

    @property
    def source(self) -> str:
        return self._version.module.source

    @property
    def report(self) -> Report:
        return self._version.report

    @property
    def schedule(self) -> str:
        return schedule_of(self.graph)

    def explain(self, profile: str | os.PathLike[str] | None = None) -> Explanation:
        """Where its time and memory go. `profile` is a Chrome trace from torch's profiler."""
        from irsched.explain import Explanation, analyse, read_profile

        ran = read_profile(Path(profile).read_text("utf-8-sig"), str(profile)) if profile else None
        stages = self._options.pipeline(self._original.device)
        return Explanation([analyse(self.graph, compiled_with=stages, profile=ran)])

    def _repr_html_(self) -> str:
        return self.explain()._repr_html_()

    def _dump(self) -> None:
        if folder := os.environ.get("IRSCHED_DUMP_DIR"):
            rank = dist.get_rank() if dist.is_initialized() else 0
            Path(folder).mkdir(parents=True, exist_ok=True)
            stem = f"rank{rank}.{self._number:03}.{self._original.name.replace('/', '_')}"
            for suffix, text in (
                ("mlir", self.ir),
                ("py", self.source),
                ("txt", f"{self.report}\n"),
            ):
                Path(folder, f"{stem}.{suffix}").write_text(text, encoding="utf-8")

    def _loaded(self, device: torch.device) -> Run:
        best, as_written, replays = self._best, self._as_written, self._options.cuda_graphs
        groups = best.interface.groups

        @cache
        def loaded(version: Version) -> Run:
            with unset_fake_temporarily(), progress("building kernels"):
                run = load(version, device, replays)
            return counting_replays(run, groups) if replays and groups else run

        if as_written is None:
            return loaded(best)
        rendezvous = Rendezvous(best.interface.rewrites, groups)
        loaded(best)

        def run(args: list[Any]) -> list[Any]:
            if (version := best if rendezvous.agreed() else as_written()) is not self._version:
                self._version = version
                self._dump()
            try:
                return loaded(version)(args)
            except Exception:
                if version is best:
                    rendezvous.abandon()
                raise

        return run

    def boxed(
        self, device: torch.device, *checks: Callable[[list[Any]], None], for_autograd: bool = False
    ) -> Run:
        """A function from a list of arguments, which it empties, to the list of results."""
        original, interface, run = self._original, self.interface, self._loaded(device)
        if for_autograd:
            run = tracked(run, interface)
        if interface.written and len(interface.with_memory) > 1:
            checks += (OverlapCheck(interface),)
        if original.offsets:
            checks += (self._check_offsets,)
        bound, hidden = original.bound, original.hidden_outputs

        def checked(args: list[Any]) -> list[Any]:
            args += bound
            for check in checks:
                check(args)
            return run(args)[:-hidden] if hidden else run(args)

        return checked

    def _check_offsets(self, args: list[Any]) -> None:
        for n, offset in self._original.offsets.items():
            if args[n].storage_offset() != offset:
                raise UnfitArguments(f"argument {n} must start at offset {offset}, for as_strided")

    def _device_for(self, args: list[Any]) -> torch.device:
        for value, arg in (
            zip(self.interface.inputs, args, strict=False) if self._any_device else ()
        ):
            if isinstance(arg, torch.Tensor) and value.layout and not value.layout.device:
                return arg.device
        return self._original.device

    def __call__(self, *args: Any) -> Any:
        flat = self._flatten(*args)
        if (device := self._device_for(flat)) not in self._runs:
            self._runs[device] = self.boxed(device, TypeCheck(self.interface, device))
        with torch.no_grad(), torch._C._DisableAutocast():
            return self._unflatten(self._runs[device](flat))
