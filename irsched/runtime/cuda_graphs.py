"""Replays a program as a CUDA graph, without changing what its caller sees.

A recording is used only while the inputs are where they were. Small inputs that move are copied to
a fixed place instead, and results are copied out, so a later call never overwrites them.
"""

from __future__ import annotations

import atexit
import math
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor
from torch._prims_common import is_non_overlapping_and_dense_or_false as is_dense

from irsched.runtime.interface import Interface, Run
from irsched.runtime.recording import Recording
from irsched.runtime.relay import with_warnings_relayed

TINY_BYTES = 64 << 10  # an input that costs less to copy in every call than to record for again
MAX_STAGED_BYTES = 4 << 20  # up to which one is copied if it keeps moving
RESTLESS_CALLS = 8  # within which it then moves twice
MAX_RECORDINGS = 128
MAX_WAITING_CALLS = 8  # a first call may wait for the device only to tune or to fill a cache

_PREPARING = threading.Lock()  # rehearsing and recording change settings of the whole process


def _watched(run: Run, args: list[Any]) -> tuple[list[Any], bool]:
    """Its results, and whether an operator made the host wait for the device."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode(before or "warn")
        caught.clear()  # of the notice that this is a prototype
        try:
            results = with_warnings_relayed(lambda: run(args))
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


@dataclass
class _Inputs:
    """What the calls with one set of sizes have shown."""

    addresses: dict[int, int]
    moved_in: dict[int, int] = field(default_factory=dict)  # the number of a call
    staged: set[int] = field(default_factory=set)

    def notice_moves(self, args: Sequence[Any], call: int) -> None:
        for n, address in self.addresses.items():
            if (x := args[n]).data_ptr() != address:
                restless = call - self.moved_in.get(n, -math.inf) <= RESTLESS_CALLS
                self.addresses[n], self.moved_in[n] = x.data_ptr(), call
                if x.nbytes <= (MAX_STAGED_BYTES if restless else TINY_BYTES) and is_dense(x):
                    self.staged.add(n)
        self.addresses = {n: x for n, x in self.addresses.items() if n not in self.staged}

    def key(self, args: Sequence[Any]) -> tuple[int, ...]:
        return id(self), *[args[n].data_ptr() for n in self.addresses]


class Replayer:
    def __init__(self, interface: Interface, run: Run) -> None:
        self.run, self.interface, self.lock = run, interface, threading.Lock()
        self.sources = [n for n, x in enumerate(interface.inputs) if x.symbolic]
        self.rehearsed: dict[object, _Inputs] = {}  # by their sizes
        self.recordings: dict[object, Recording] = {}
        self.calls = self.waiting_calls = 0
        self.missed: object = None  # the last call that found no room for a recording
        self.pool: Any = None
        self.stream = torch.cuda.current_stream()  # of the last replay
        self.groups = [name for name, _ in interface.groups]
        if self.groups:
            _communicating().add(self)

    def __call__(self, args: list[Any]) -> list[Any]:
        if torch.cuda.is_current_stream_capturing():
            return self.run(args)
        sized = (args[n] for n in self.sources)
        sizes = tuple((x.shape, x.stride()) if isinstance(x, Tensor) else x for x in sized)
        if (inputs := self.rehearsed.get(sizes)) is None:
            return self.rehearse(sizes, args)
        with self.lock:  # recordings share their memory
            self.calls += 1
            if recording := self.recordings.get(inputs.key(args)) or self.record(inputs, args):
                device = self.stream.device_index
                if torch._C._cuda_getCurrentRawStream(device) != self.stream.cuda_stream:
                    last, self.stream = self.stream, torch.cuda.current_stream()
                    self.stream.wait_stream(last)
                return recording.replay(args)
        return self.run(args)

    def rehearse(self, sizes: object, args: list[Any]) -> list[Any]:
        """Compiling and connecting cannot be recorded, nor can an operator that waits."""
        hopeless = len(self.rehearsed) >= MAX_RECORDINGS or self.waiting_calls >= MAX_WAITING_CALLS
        if hopeless or not _PREPARING.acquire(blocking=False):
            return self.run(args)
        try:
            inputs = _Inputs({n: args[n].data_ptr() for n in self.interface.with_memory})
            results, waits = _watched(self.run, args)
        finally:
            _PREPARING.release()
        self.waiting_calls = self.waiting_calls + 1 if waits else 0
        if not waits:
            self.rehearsed.setdefault(sizes, inputs)
        elif self.waiting_calls == MAX_WAITING_CALLS:
            warn_of_no_replay("one of its operators waits for the GPU")
        return results

    def record(self, inputs: _Inputs, args: Sequence[Any]) -> Recording | None:
        inputs.notice_moves(args, self.calls)
        if recording := self.recordings.get(key := inputs.key(args)):
            return recording
        if len(self.recordings) >= MAX_RECORDINGS:
            # The oldest makes room only for inputs that have settled.
            missed, self.missed = self.missed, (key, self.calls)
            if missed != (key, self.calls - 1):
                return None
            del self.recordings[next(iter(self.recordings))]
        if not _PREPARING.acquire(blocking=False):
            return None
        try:
            recording = Recording(self.run, self.interface, args, inputs.staged, self.pool)
        finally:
            _PREPARING.release()
        self.recordings[key], self.pool = recording, recording.graph.pool()
        return recording


def warn_of_no_replay(reason: str) -> None:
    warnings.warn(f"irsched runs a graph without cuda_graphs, because {reason}", stacklevel=1)
