"""The functions of torch.distributed, in terms of operators that tracing sees."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed._functional_collectives import REDUCE_OP_TO_STR
from torch.fx.experimental.symbolic_shapes import statically_known_true

from irsched.dialects.errors import IRError

c10d = torch.ops._c10d_functional
_NAMES = """
    all_reduce broadcast send isend recv irecv all_to_all_single
    all_gather_into_tensor all_gather_single reduce_scatter_tensor reduce_scatter_single
"""
TRACEABLE = {getattr(dist, name) for name in _NAMES.split() if hasattr(dist, name)}


@dataclass
class _Work:
    result: Tensor
    destination: Tensor | None = None

    def wait(self) -> bool:
        result = c10d.wait_tensor(self.result)
        if self.destination is not None:
            self.destination.copy_(result.view(self.destination.shape))
            self.destination = None  # which may have changed by a second wait
        return True


def _start(name: str, named: dict[str, Any]) -> _Work:
    first, second, *_ = named.values()
    group: Any = named["group"] or dist.group.WORLD
    ranks, op = group.size(), REDUCE_OP_TO_STR[named["op"]] if "op" in named else None
    if name == "all_reduce":
        return _Work(c10d.all_reduce_(first, op, group.group_name))
    if name == "broadcast" or "tag" in named:
        within: Any = named.get("group_src", named.get("group_dst"))
        if second is None and within is None:
            raise IRError(f"{name} has to name its peer")
        peer = within if second is None else dist.get_group_rank(group, second)
        if name == "broadcast":
            return _Work(c10d.broadcast_(first, peer, group.group_name))
        # Any use of a storage waits for its transfers, and a peer may need a later one first.
        whole = statically_known_true(
            first.numel() * first.itemsize == first.untyped_storage().nbytes()
        )
        shared, address = name.startswith("i") and not whole, (peer, named["tag"], group.group_name)
        if "send" in name:
            return _Work(c10d.isend(first.clone() if shared else first, *address))
        if shared:
            return _Work(c10d.irecv(first.new_empty(first.shape), *address), first)
        return _Work(c10d.irecv(first, *address))
    if name == "all_to_all_single":
        sides = ((first, "output_split_sizes"), (second, "input_split_sizes"))
        splits = [named[key] or [tensor.shape[0] // ranks] * ranks for tensor, key in sides]
        return _Work(c10d.all_to_all_single(second.contiguous(), *splits, group.group_name), first)
    flat = second.reshape(-1)
    if op:
        return _Work(c10d.reduce_scatter_tensor(flat, op, ranks, group.group_name), first)
    return _Work(c10d.all_gather_into_tensor(flat, ranks, group.group_name), first)


def call_traceably(function: Callable[..., Any], args: Any, kwargs: Any) -> _Work | None:
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    work = _start(function.__name__, bound.arguments)
    if function.__name__ in ("isend", "irecv"):
        return work
    # The scheduler moves the wait, and a caller may never ask for it.
    work.wait()
    return _Work(work.result) if bound.arguments.get("async_op") else None
