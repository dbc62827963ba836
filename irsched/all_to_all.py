"""An all-to-all exchange that can be traced and differentiated, with or without its splits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives  # registers the operators
from torch import Tensor

c10d = torch.ops._c10d_functional


def _exchange(x: Tensor, received: list[int], sent: list[int], group: str) -> Tensor:
    result: Tensor = c10d.wait_tensor(c10d.all_to_all_single(x.contiguous(), received, sent, group))
    return result


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, received: list[int], sent: list[int], group: str) -> Tensor:
        ctx.received, ctx.sent, ctx.group = received, sent, group
        return _exchange(x, received, sent, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _exchange(grad, ctx.sent, ctx.received, ctx.group), None, None, None


def _sizes(splits: Sequence[int] | Tensor | None, rows: int, ranks: int) -> list[int]:
    if splits is None:
        torch._check(rows % ranks == 0, lambda: "without splits, the rows must divide evenly")
        return [rows // ranks] * ranks
    sizes = splits.tolist() if isinstance(splits, Tensor) else list(splits)
    if len(sizes) != ranks:
        raise ValueError(f"a group of {ranks} ranks needs as many splits, not {len(sizes)}")
    for size in sizes:
        torch._check(size >= 0, lambda: "a split cannot be negative")
    return sizes


def all_to_all_single(
    x: Tensor,
    output_splits: Sequence[int] | Tensor | None = None,
    input_splits: Sequence[int] | Tensor | None = None,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    """Sends `input_splits[r]` rows of `x` to each rank `r`, and gets `output_splits[r]` from it.

    A list that is None means equal parts of `x`'s rows.
    """
    chosen: Any = dist.group.WORLD if group is None else group
    rows, ranks = x.shape[0], dist.get_world_size(chosen)
    received, sent = _sizes(output_splits, rows, ranks), _sizes(input_splits, rows, ranks)
    torch._check(sum(sent) == rows, lambda: "the input splits must add up to the number of rows")
    result: Tensor = _Exchange.apply(x, received, sent, chosen.group_name)
    return result
