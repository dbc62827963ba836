"""Starts collectives on a process group. Each gives a `Work` to wait for.

These skip the functional collectives, whose waits are keyed by storage and cost more host time.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import AllgatherOptions, _resolve_process_group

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
        raise RuntimeError(
            f"the process group {name!r} has {found.size()} ranks, not {ranks}: "
            "compile again, after torch.compiler.reset()"
        )
    return found


@cache
def _options(kind: type, overlap: bool, op: str | None = None, root: int | None = None) -> Any:
    options = kind()
    options.asyncOp = overlap
    if op is not None:
        options.reduceOp = getattr(dist.ReduceOp, op.upper())
    if root is not None:
        options.rootRank = root
    return options


def finish(work: Any) -> None:
    """For a collective with `overlap=False`. NCCL runs it on the current stream."""
    if work is not None:
        work.wait()


def _flat(buffers: Buffers) -> Buffers:
    """Gloo wants the shapes of the two sides to match in a way of its own."""
    return [buffer if buffer.dim() == 1 else buffer.view(-1) for buffer in buffers]


def all_reduce(group: Group, buffers: Buffers, op: str, overlap: bool = True) -> Any:
    if len(buffers) == 1:
        return group.allreduce(buffers, _options(dist.AllreduceOptions, overlap, op))
    return group.allreduce_coalesced(buffers, _options(dist.AllreduceCoalescedOptions, overlap, op))


def all_gather(group: Group, outputs: Buffers, inputs: Buffers, overlap: bool = True) -> Any:
    options = _options(AllgatherOptions, overlap)
    if len(inputs) == 1:
        return group._allgather_base(*_flat(outputs + inputs), options)
    return group.allgather_into_tensor_coalesced(_flat(outputs), _flat(inputs), options)


def reduce_scatter(
    group: Group, outputs: Buffers, inputs: Buffers, op: str, overlap: bool = True
) -> Any:
    options = _options(dist.ReduceScatterOptions, overlap, op)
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
    overlap: bool = True,
) -> Any:
    (output,), (source,), ranks = outputs, inputs, group.size()
    return group.alltoall_base(
        output,
        source,
        _checked("output", output_splits, output, ranks),
        _checked("input", input_splits, source, ranks),
        _options(dist.AllToAllOptions, overlap),
    )


def broadcast(group: Group, buffers: Buffers, peer: int, overlap: bool = True) -> Any:
    return group.broadcast(buffers, _options(dist.BroadcastOptions, overlap, root=peer))


def send(group: Group, buffers: Buffers, peer: int, tag: int | None = None) -> Any:
    return group.send(buffers, peer, tag or 0)


def recv(group: Group, buffers: Buffers, peer: int, tag: int | None = None) -> Any:
    return group.recv(buffers, peer, tag or 0)
