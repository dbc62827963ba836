"""Inputs that share a storage, of which a graph overwrites some.

If they may overlap, AOTAutograd passes their base instead, and builds in where they lay in the
first call. Dynamo guards on none of that.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._functorch._aot_autograd import runtime_wrappers

from irsched.runtime.inputs import overlapping

_torch_finds = runtime_wrappers.compute_overlapping_inputs  # type: ignore[attr-defined]


def _plain(inputs: Sequence[Any]) -> dict[int, Tensor]:
    """Those that have memory of their own, unlike a DTensor."""
    return {
        n: x
        for n, x in enumerate(inputs)
        if isinstance(x, Tensor) and x.layout == torch.strided
        if type(x).__torch_dispatch__ is Tensor.__torch_dispatch__
    }


def _arrangement(inputs: Sequence[Any]) -> list[object]:
    """Which inputs share a storage, and where they and their bases lie in it."""
    sharing: dict[int, dict[int, Tensor]] = {}
    for n, x in _plain(inputs).items():
        sharing.setdefault(x.untyped_storage()._cdata, {})[n] = x

    def place(x: Tensor) -> object:
        base = x if x._base is None else x._base
        around = base.shape, base.stride(), base.storage_offset(), x.untyped_storage().nbytes()
        return x.storage_offset(), base is x, around

    groups = (group for group in sharing.values() if len(group) > 1)
    return [{n: place(x) for n, x in group.items()} for group in groups]


@contextmanager
def merges_noticed(inputs: Sequence[Any]) -> Iterator[set[int]]:
    """Gives the inputs that AOTAutograd merges meanwhile.

    It merges none if all are apart, which its own test cannot see in interleaved ones. Each call
    then checks that they still are, and they may lie anywhere.
    """
    merged: set[int] = set()

    @cache  # torch asks once for each shared storage
    def all_apart() -> bool:
        known = len(plain := _plain(inputs)) == sum(isinstance(x, Tensor) for x in inputs)
        return known and not any(overlapping(plain))

    def find(*args: Any) -> set[int]:
        found = set() if all_apart() else _torch_finds(*args)
        merged.update(found)
        return found

    with mock.patch.object(runtime_wrappers, _torch_finds.__name__, find):
        yield merged


def placement_check(
    inputs: Sequence[Any], merged: Collection[int], written_later: Collection[int]
) -> Callable[[Sequence[Any]], bool] | None:
    """Whether a later call's inputs lie as was traced, where a program cannot tell by itself."""
    if merged:
        expected = _arrangement(inputs)
        return lambda args: _arrangement(args) == expected
    if written_later:
        return lambda args: not any(overlapping(_plain(args), written_later))
    return None
