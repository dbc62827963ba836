"""Mutating operators that a compiler knows only by their schemas."""

import torch
from torch import Tensor


@torch.library.custom_op("fuzz::axpy", mutates_args={"y"})
def axpy(y: Tensor, x: Tensor, a: int) -> None:
    y.add_(x, alpha=a)


@torch.library.custom_op("fuzz::mirror_into", mutates_args={"out"})
def mirror_into(out: Tensor, x: Tensor) -> None:
    """Clears `out` before reading `x`, so it is wrong if the compiler lets them share memory."""
    out.zero_()
    out.copy_(x.flip(0))
