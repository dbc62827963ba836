"""Starts collectives on a process group. Each gives a `Work` to wait for.

These skip the functional collectives, whose waits are keyed by storage and cost more host time.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _resolve_process_group

Group = Any  # a ProcessGroup, whose stubs lack some of its methods
Buffers = list[Tensor]


def group(name: str, ranks: int) -> Group:
    try:
        found = _resolve_process_group(name)  # type: ignore[arg-type, unused-ignore]
    except RuntimeError:
        raise RuntimeError(
            f"there is no process group named {name!r}: create it before running the program"
        ) from None
    if found.size() != ranks:
        raise RuntimeError(f"the process group {name!r} has {found.size()} ranks, not {ranks}")
    return found


@cache
def _reducing(kind: type, op: str) -> Any:
    options = kind()
    options.reduceOp = getattr(dist.ReduceOp, op.upper())
    return options


def _flat(buffers: Buffers) -> Buffers:
    """Gloo wants the shapes of the two sides to match in a way of its own."""
    return [buffer if buffer.dim() == 1 else buffer.view(-1) for buffer in buffers]


def all_reduce(group: Group, buffers: Buffers, op: str) -> Any:
    if len(buffers) == 1:
        return group.allreduce(buffers, _reducing(dist.AllreduceOptions, op))
    return group.allreduce_coalesced(buffers, _reducing(dist.AllreduceCoalescedOptions, op))


def all_gather(group: Group, outputs: Buffers, inputs: Buffers) -> Any:
    if len(inputs) == 1:
        return group._allgather_base(*_flat(outputs + inputs))
    return group.allgather_into_tensor_coalesced(_flat(outputs), _flat(inputs))


def reduce_scatter(group: Group, outputs: Buffers, inputs: Buffers, op: str) -> Any:
    options = _reducing(dist.ReduceScatterOptions, op)
    if len(inputs) == 1:
        return group._reduce_scatter_base(*_flat(outputs + inputs), options)
    return group.reduce_scatter_tensor_coalesced(_flat(outputs), _flat(inputs), options)


def _checked(side: str, splits: Sequence[int] | None, buffer: Tensor, ranks: int) -> Sequence[int]:
    rows = buffer.shape[0]
    if splits is None and rows % ranks:
        raise RuntimeError(
            f"all_to_all cannot cut its {side}'s {rows} rows into {ranks} equal parts"
        )
    if splits is not None and (sum(splits) != rows or min(splits) < 0):
        raise RuntimeError(f"all_to_all has the {side} splits {splits} for {rows} rows")
    return splits or []


def all_to_all(
    group: Group,
    outputs: Buffers,
    inputs: Buffers,
    output_splits: Sequence[int] | None = None,
    input_splits: Sequence[int] | None = None,
) -> Any:
    (output,), (source,), ranks = outputs, inputs, group.size()
    return group.alltoall_base(
        output,
        source,
        _checked("output", output_splits, output, ranks),
        _checked("input", input_splits, source, ranks),
        dist.AllToAllOptions(),
    )


def broadcast(group: Group, buffers: Buffers, peer: int) -> Any:
    options = dist.BroadcastOptions()
    options.rootRank = peer
    return group.broadcast(buffers, options)


def send(group: Group, buffers: Buffers, peer: int, tag: int | None = None) -> Any:
    return group.send(buffers, peer, tag or 0)


def recv(group: Group, buffers: Buffers, peer: int, tag: int | None = None) -> Any:
    return group.recv(buffers, peer, tag or 0)
