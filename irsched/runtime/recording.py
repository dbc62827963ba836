"""One call of a program as a CUDA graph, with the copies into and out of it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import cache
from itertools import starmap
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import is_non_overlapping_and_dense_or_false

from irsched.passes.pipeline import collector_paused
from irsched.runtime.copier import Copier
from irsched.runtime.interface import Interface, Run
from irsched.runtime.tensors import allocator, view, view_as


@cache
def _recording_stream(device: int) -> torch.cuda.Stream:
    """Torch's own is on whichever device recorded first."""
    return torch.cuda.Stream(device)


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


def _itself(value: Any) -> Any:
    return value


def _whole(output: Tensor) -> Tensor:
    """All of its storage: if possible itself, so that a copy of it needs no view."""
    storage = output.untyped_storage()
    if output.nbytes == storage.nbytes() and is_non_overlapping_and_dense_or_false(output):
        return output
    kind = torch.uint8 if storage.nbytes() % output.itemsize else output.dtype
    return output.new_empty(0, dtype=kind).set_(storage)


def _borrowed(tensor: Tensor) -> Tensor:
    """The same memory, which stays in its pool but is free there for other recordings to use."""
    at = tensor.data_ptr(), tensor.device, tensor.nbytes
    storage: Any = torch._C._construct_storage_from_data_pointer(*at)
    with torch.inference_mode(False):  # a later call may be outside that mode
        return tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride())


class Recording:
    """It keeps nothing in its pool between calls, so a program's recordings can share one."""

    def __init__(
        self,
        run: Run,
        interface: Interface,
        args: Sequence[Any],
        staged: Collection[int],
        pool: Any,
    ) -> None:
        """The inputs in `staged` are copied to a fixed place, and the others have to stay."""
        self.graph, inputs = torch.cuda.CUDAGraph(), list(args)
        stream = _recording_stream(torch.cuda.current_device())
        self.allocate = allocator(stream.device)
        with (
            collector_paused(),  # collecting a Triton kernel unloads it, which ends a recording
            torch.cuda.graph(self.graph, pool, stream, capture_error_mode="thread_local"),
        ):
            for at in staged:
                inputs[at] = args[at].new_empty_strided(args[at].shape, args[at].stride())
            outputs = run(list(inputs))
        seen, owned = dict[int, int](), dict[int, int]()
        # Where each result first occurs. Given two objects, autograd lets two gradients share it.
        self.firsts = [seen.setdefault(id(x), n) for n, x in enumerate(outputs)]
        # For each result, the input or new tensor that it comes from and how, or None and itself.
        self.results: list[tuple[int | None, Any]] = []
        for output, n in zip(outputs, interface.aliased, strict=True):
            if not isinstance(output, Tensor):
                self.results.append((n, output if n is None else _itself))
                continue
            if n is None:
                storage = output.untyped_storage()._cdata
                if (n := owned.setdefault(storage, len(inputs))) == len(inputs):
                    inputs.append(_whole(output))
            whole = n >= len(args) and output is inputs[n]
            self.results.append((n, _itself if whole else _viewer(output, inputs[n])))
        self.new = [(tuple(x.shape), x.stride(), x.dtype) for x in inputs[len(args) :]]
        changed = (*interface.written.intersection(staged), *owned.values())
        self.staged, self.changed = (
            Copier({n: _borrowed(inputs[n]) for n in places}) for places in (staged, changed)
        )

    def replay(self, args: list[Any]) -> list[Any]:
        self.staged.fill_from(args)
        self.graph.replay()
        bases = [*args, *starmap(self.allocate, self.new)]
        self.changed.copy_to(bases)
        args.clear()
        made = [make if n is None else make(bases[n]) for n, make in self.results]
        return [made[n] for n in self.firsts]
