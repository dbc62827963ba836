"""Copies between fixed tensors and others like them, with one launch for many of a dtype."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

MIN_BATCH = 3
_BATCHED = (torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.int64, torch.bool)


class Copier:
    def __init__(self, fixed: dict[int, Tensor]) -> None:
        """`fixed` has dense tensors, each by the place of its counterpart among the others."""
        alike = defaultdict[torch.dtype, list[int]](list)
        for n, tensor in fixed.items():
            alike[tensor.dtype].append(n)
        self.batches = [
            (places, _as_bits([fixed[n] for n in places]))
            for dtype, places in alike.items()
            if dtype in _BATCHED and len(places) >= MIN_BATCH
        ]
        batched = {n for places, _ in self.batches for n in places}
        self.singles = [(n, tensor) for n, tensor in fixed.items() if n not in batched]

    def fill_from(self, others: Sequence[Any]) -> None:
        for n, tensor in self.singles:
            tensor.copy_(others[n])
        for places, tensors in self.batches:
            torch._foreach_copy_(tensors, _as_bits([others[n] for n in places]))

    def copy_to(self, others: Sequence[Any]) -> None:
        for n, tensor in self.singles:
            others[n].copy_(tensor)
        for places, tensors in self.batches:
            torch._foreach_copy_(_as_bits([others[n] for n in places]), tensors)


def _as_bits(tensors: list[Tensor]) -> list[Tensor]:
    """Torch copies 16-bit floats by way of float32, which changes the bits of a NaN."""
    return [x.view(torch.int16) for x in tensors] if tensors[0].itemsize == 2 else tensors
