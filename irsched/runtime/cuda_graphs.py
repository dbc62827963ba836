"""Replays a program as a CUDA graph, without changing what its caller sees.

A recording is used only while the inputs are where they were. Small inputs that move are copied to
a fixed place instead, and results are copied out, so a later call never overwrites them.
"""

from __future__ import annotations

import atexit
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import starmap
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor
from torch._prims_common import is_non_overlapping_and_dense_or_false

from irsched.passes.pipeline import collector_paused
from irsched.runtime.copier import Copier
from irsched.runtime.interface import Interface, Run
from irsched.runtime.tensors import Sizes, allocator, view, view_as

MAX_STAGED_BYTES = 4 << 20  # of one input; a larger one that moves gets another recording
MAX_RECORDINGS = 32
MAX_WAITING_CALLS = 8  # a first call may wait for the device only to tune or to fill a cache


@cache
def _recording_stream(device: int) -> torch.cuda.Stream:
    """Torch's own is on whichever device recorded first."""
    return torch.cuda.Stream(device)


def _watched(run: Run, args: list[Any]) -> tuple[list[Any], bool]:
    """Its results, and whether an operator made the host wait for the device."""
    results: list[Any] = []

    def relayed(number: float) -> float:
        results.extend(run(args))
        return number

    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode(before or "warn")
        caught.clear()  # of the notice that this is a prototype
        try:
            # Torch's C++ warnings reach Python only inside a binding that relays them, as here.
            torch.empty((), device="cpu").apply_(relayed)
        finally:
            torch._C._cuda_set_sync_debug_mode(before)
    waits = [x for x in caught if "synchronizing CUDA operation" in str(x.message)]
    for x in caught:
        if before or x not in waits:
            warnings.warn_explicit(x.message, x.category, x.filename, x.lineno)
    return results, bool(waits)


@cache
def _communicating() -> WeakSet[Replayer]:
    """NCCL does not shut down while a recording has its collectives, so these let go first."""
    replayers = WeakSet[Replayer]()

    def release(name: str | None = None) -> None:
        for replayer in replayers:
            if name is None or name in replayer.groups:
                replayer.recordings, replayer.pool = {}, None

    def releasing(end: Callable[[Any], None]) -> Callable[[Any], None]:
        def method(group: Any) -> None:
            release(dist.distributed_c10d._world.pg_names.get(group))
            end(group)

        return method

    for name in ("shutdown", "abort"):  # torch has no hook for this
        setattr(dist.ProcessGroup, name, releasing(getattr(dist.ProcessGroup, name)))
    atexit.register(release)
    return replayers


def _viewer(model: Tensor, base: Tensor) -> Callable[[Tensor], Tensor]:
    """Takes from another base the view that `model` is of this one."""
    start = model.storage_offset() * model.itemsize - base.storage_offset() * base.itemsize
    geometry, dtype = (
        (tuple(model.shape), model.stride(), int(start) // model.itemsize),
        model.dtype,
    )
    if dtype == base.dtype:
        return lambda other: view(other, *geometry)
    return lambda other: view_as(other, *geometry, dtype)


def _whole(output: Tensor) -> Tensor:
    """All of its storage: if possible itself, so that a copy of it needs no view."""
    storage = output.untyped_storage()
    if output.nbytes == storage.nbytes() and is_non_overlapping_and_dense_or_false(output):
        return output
    return output.new_empty(0).set_(storage)


@dataclass
class _Recording:
    graph: torch.cuda.CUDAGraph
    staged: Copier
    owners: list[tuple[Sizes, Sizes, torch.dtype]]  # each storage that only results have
    changed: Copier  # the overwritten among the staged inputs, and then the owners
    # For each tensor, the input or owner that it is a view of and how; or None and the value.
    results: list[tuple[int | None, Any]]
    # Where each result first occurs. Given two objects, autograd would let two gradients share it.
    firsts: list[int]


class Replayer:
    def __init__(self, interface: Interface, run: Run) -> None:
        self.run, self.written, self.aliased = run, interface.written, interface.aliased
        self.tensors = interface.with_memory
        self.sources = [n for n, x in enumerate(interface.inputs) if x.symbolic]
        self.staged: set[int] = set()
        self.addresses: dict[int, int] = {}
        self.recordings: dict[object, _Recording] = {}
        self.warm: set[object] = set()
        self.waiting_calls = 0
        self.pool: Any = None
        self.allocate = allocator(torch.device("cuda"))
        self.groups = [name for name, _ in interface.groups]
        if self.groups:
            _communicating().add(self)

    def __call__(self, args: list[Any]) -> list[Any]:
        if torch.cuda.is_current_stream_capturing():
            return self.run(args)
        if (recording := self.recordings.get(key := self.key(args))) is None:
            self.notice_moves(args)
            if (recording := self.recordings.get(key := self.key(args))) is None:
                if key[0] not in self.warm:
                    return self.rehearse(key[0], args)
                if len(self.recordings) >= MAX_RECORDINGS:
                    return self.run(args)
                recording = self.recordings[key] = self.record(args)
        recording.staged.fill_from(args)
        recording.graph.replay()
        bases = [*args, *starmap(self.allocate, recording.owners)]
        recording.changed.copy_to(bases)
        args.clear()
        made = [make if n is None else make(bases[n]) for n, make in recording.results]
        return [made[n] for n in recording.firsts]

    def key(self, args: Sequence[Any]) -> tuple[object, ...]:
        sized = (args[n] for n in self.sources)
        sizes = tuple((x.shape, x.stride()) if isinstance(x, Tensor) else x for x in sized)
        fixed = [args[n].data_ptr() for n in self.tensors if n not in self.staged]
        return sizes, len(self.staged), *fixed

    def notice_moves(self, args: Sequence[Any]) -> None:
        for n in self.tensors:
            moved = self.addresses.setdefault(n, args[n].data_ptr()) != args[n].data_ptr()
            if (
                moved
                and args[n].nbytes <= MAX_STAGED_BYTES
                and n not in self.sources
                and args[n].is_contiguous()
            ):
                self.staged.add(n)

    def rehearse(self, sizes: object, args: list[Any]) -> list[Any]:
        """Compiling and connecting cannot be recorded, nor can an operator that waits."""
        if len(self.warm) >= MAX_RECORDINGS or self.waiting_calls >= MAX_WAITING_CALLS:
            return self.run(args)
        results, waits = _watched(self.run, args)
        self.waiting_calls = self.waiting_calls + 1 if waits else 0
        if not waits:
            self.warm.add(sizes)
        return results

    def record(self, args: Sequence[Any]) -> _Recording:
        staged = {
            n: args[n].new_empty_strided(args[n].shape, args[n].stride()) for n in self.staged
        }
        inputs = [staged.get(n, arg) for n, arg in enumerate(args)]
        graph, stream = torch.cuda.CUDAGraph(), _recording_stream(torch.cuda.current_device())
        with (
            collector_paused(),  # collecting a Triton kernel unloads it, which ends a recording
            torch.cuda.graph(graph, self.pool, stream, capture_error_mode="thread_local"),
        ):
            outputs = self.run(list(inputs))
        # Results are copied out at once, so recordings can share their working memory.
        self.pool = graph.pool()
        seen, owned = dict[int, int](), dict[int, int]()
        firsts = [seen.setdefault(id(x), n) for n, x in enumerate(outputs)]
        results: list[tuple[int | None, Any]] = []
        for output, n in zip(outputs, self.aliased, strict=True):
            if not isinstance(output, Tensor):
                results.append((None, output))
                continue
            if n is None:
                storage = output.untyped_storage()._cdata
                if (n := owned.setdefault(storage, len(inputs))) == len(inputs):
                    inputs.append(_whole(output))
            itself = n >= len(args) and output is inputs[n]
            results.append((n, (lambda x: x) if itself else _viewer(output, inputs[n])))
        owners = [(tuple(x.shape), x.stride(), x.dtype) for x in inputs[len(args) :]]
        changed = {n: inputs[n] for n in (*self.written.intersection(staged), *owned.values())}
        return _Recording(graph, Copier(staged), owners, Copier(changed), results, firsts)
