"""Replays a program as a CUDA graph, without changing what its caller sees.

A recording is used only while the inputs are where they were. Small inputs that move are copied to
a fixed place instead, and results are copied out, so a later call never overwrites them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from irsched.runtime.interface import Interface, Run
from irsched.runtime.tensors import view, view_as

MAX_STAGED_BYTES = 4 << 20  # of one input; a larger one that moves gets another recording
MAX_RECORDINGS = 32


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


@dataclass
class _Recording:
    graph: torch.cuda.CUDAGraph
    staged: dict[int, Tensor]
    owners: list[Tensor]  # all of each storage that the results have to themselves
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
        self.pool: Any = None

    def __call__(self, args: list[Any]) -> list[Any]:
        if torch.cuda.is_current_stream_capturing():
            return self.run(args)
        if (recording := self.recordings.get(key := self.key(args))) is None:
            self.notice_moves(args)
            # The first call with these sizes compiles and connects, which cannot be recorded.
            warm = key[0] in self.warm
            if len(self.warm) < MAX_RECORDINGS:
                self.warm.add(key[0])
            if (recording := self.recordings.get(key := self.key(args))) is None:
                if not warm or len(self.recordings) >= MAX_RECORDINGS:
                    return self.run(args)
                recording = self.recordings[key] = self.record(args)
        for n, buffer in recording.staged.items():
            buffer.copy_(args[n])
        recording.graph.replay()
        for n in self.written.intersection(recording.staged):
            args[n].copy_(recording.staged[n])
        bases = [*args, *(owner.clone() for owner in recording.owners)]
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

    def record(self, args: Sequence[Any]) -> _Recording:
        staged = {
            n: args[n].new_empty_strided(args[n].shape, args[n].stride()) for n in self.staged
        }
        inputs = [staged.get(n, arg) for n, arg in enumerate(args)]
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self.pool, capture_error_mode="thread_local"):
            outputs = self.run(list(inputs))
        # Results are copied out at once, so recordings can share their working memory.
        self.pool = graph.pool()
        seen, owned = dict[int, int](), dict[int, int]()
        firsts = [seen.setdefault(id(x), n) for n, x in enumerate(outputs)]
        recording = _Recording(graph, staged, [], [], firsts)
        for output, n in zip(outputs, self.aliased, strict=True):
            if not isinstance(output, Tensor):
                recording.results.append((None, output))
                continue
            if n is None:
                storage = output.untyped_storage()
                if (n := owned.setdefault(storage._cdata, len(inputs))) == len(inputs):
                    inputs.append(output.new_empty(0).set_(storage))
                    recording.owners.append(inputs[-1])
            recording.results.append((n, _viewer(output, inputs[n])))
        return recording
