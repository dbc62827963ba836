"""How the arguments of a traced function become the tensors that its graph takes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from irsched.runtime.inputs import UnfitArguments, byte_range, neighbours
from irsched.runtime.tensors import view_as


@dataclass(frozen=True)
class _Place:
    """Where a tensor lies in the memory that it shares with others."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    start: int  # in bytes


def _joined(tensors: Sequence[Tensor]) -> tuple[Tensor, list[_Place]]:
    """One flat tensor over all the memory of the given ones, and their places in it."""
    first = tensors[0]
    if any(x.untyped_storage().data_ptr() != first.untyped_storage().data_ptr() for x in tensors):
        raise UnfitArguments(
            "arguments that overlapped when the program was lowered must do so now"
        )
    starts, ends = zip(*map(byte_range, tensors), strict=True)
    dtype = min((x.dtype for x in tensors), key=lambda dtype: dtype.itemsize)
    widest = max(x.itemsize for x in tensors)
    low = min(starts) // widest * widest
    size, offset = (
        (x - y) // dtype.itemsize for x, y in ((max(ends), low), (low, first.data_ptr()))
    )
    places = [_Place(x.dtype, tuple(x.shape), x.stride(), x.data_ptr() - low) for x in tensors]
    return view_as(first, (size,), (1,), offset, dtype), places


def _placed(whole: Tensor, place: _Place) -> Tensor:
    if place.dtype != whole.dtype:
        ratio = place.dtype.itemsize // whole.itemsize
        whole = whole[: whole.numel() // ratio * ratio].view(place.dtype)
    return whole[place.start // whole.itemsize :].as_strided(place.shape, place.strides)


def _parameter_names(function: Callable[..., Any], count: int) -> list[str]:
    names: list[str] = []
    with suppress(TypeError, ValueError):
        parameters = inspect.signature(getattr(function, "forward", function)).parameters
        names = [name for name, x in parameters.items() if x.kind < x.VAR_POSITIONAL]
    return [*names, *["arg"] * count][:count]


class Binding:
    """Anything but a tensor is compiled in. With `joins`, tensors that overlap become one input."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], joins: bool) -> None:
        leaves, self.structure = tree_flatten(args)
        self.is_flat = len(leaves) == len(args) and all(
            a is b for a, b in zip(leaves, args, strict=True)
        )
        tensors = {n: x for n, x in enumerate(leaves) if isinstance(x, Tensor)}
        self.fixed = {n: x for n, x in enumerate(leaves) if n not in tensors}
        groups = {n: [n] for n in tensors}
        for m, n in neighbours(tensors) if joins else ():
            merged = sorted({*groups[m], *groups[n]})
            groups |= dict.fromkeys(merged, merged)
        self.groups = [group for n, group in groups.items() if n == group[0]]
        self.places = [len(g) > 1 and _joined([leaves[n] for n in g])[1] for g in self.groups]
        self.examples = self.inputs(*args)
        named = zip(_parameter_names(function, len(args)), args, strict=True)
        names = [name for name, arg in named for _ in tree_leaves(arg)]
        self.names = [names[group[0]] for group in self.groups]

    def inputs(self, *args: Any) -> list[Any]:
        leaves, structure = (list(args), None) if self.is_flat else tree_flatten(args)
        if len(leaves) != self.structure.num_leaves or structure not in (None, self.structure):
            raise UnfitArguments("the arguments differ in number or nesting from the examples")
        for n, wanted in self.fixed.items():
            if leaves[n] is not wanted and (type(leaves[n]), repr(leaves[n])) != (
                type(wanted),
                repr(wanted),
            ):
                raise UnfitArguments(
                    f"argument {n} was compiled in as {wanted!r}, not {leaves[n]!r}"
                )
        inputs = []
        for group, places in zip(self.groups, self.places, strict=True):
            whole, found = (
                _joined([leaves[n] for n in group]) if places else (leaves[group[0]], places)
            )
            if found != places:
                raise UnfitArguments("the arguments overlap in another way than the examples did")
            inputs.append(whole)
        return inputs

    def arguments(self, inputs: Sequence[Tensor]) -> tuple[Any, ...]:
        leaves = dict(self.fixed)
        for group, places, whole in zip(self.groups, self.places, inputs, strict=True):
            leaves |= zip(
                group, [_placed(whole, x) for x in places] if places else [whole], strict=True
            )
        return tuple(tree_unflatten([leaves[n] for n in sorted(leaves)], self.structure))
