"""Rules for operators that only rearrange or gather elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from irsched.dialects.addresses import unflatten
from irsched.dialects.dtypes import I32, I64
from irsched.dialects.index import ONE, ZERO, Index, product
from irsched.dialects.layout import Layout
from irsched.dialects.nest import Nest
from irsched.dialects.ranges import mod, window
from irsched.dialects.scalar import Scalar, cast, inside, load, lookup, of_index, where
from irsched.passes.lowering.rule import (
    Position,
    Tensor,
    element,
    filled,
    overruns,
    replaced,
    require,
    rule,
)

MAX_PIECES = 8  # of a cat that is one kernel: each element tests every piece


@rule("flip rev")
def _flip(out: Tensor, x: Tensor, dims: Sequence[int]) -> Nest:
    flipped = set(map(x.dim, dims))
    return filled(
        out,
        lambda at: x.at([x.shape[d] - 1 - i if d in flipped else i for d, i in enumerate(at)]),
    )


@rule("roll")
def _roll(out: Tensor, x: Tensor, shifts: Sequence[Any], dims: Sequence[int] = ()) -> Nest:
    def back(at: Index, shift: Any, size: Index) -> Index:
        return mod(at + size - mod(shift, size), size)

    def value(at: Position) -> Scalar:
        if not dims:
            flat = Layout.contiguous(x.dtype, x.shape).address(at)
            return x.at(unflatten(back(flat, shifts[0], x.layout.numel), x.shape))
        for shift, dim in zip(shifts, map(x.dim, dims), strict=True):
            at = replaced(at, dim, back(at[dim], shift, x.shape[dim]))
        return x.at(at)

    require(x.rank and isinstance(shifts, tuple) and isinstance(dims, tuple))
    return filled(out, value)


@rule("repeat")
def _repeat(out: Tensor, x: Tensor, repeats: Sequence[Any]) -> Nest:
    return filled(out, lambda at: x.at(list(map(mod, at[out.rank - x.rank :], x.shape))))


@rule("constant_pad_nd")
def _pad(out: Tensor, x: Tensor, pad: Sequence[Any], value: Any = 0) -> Nest:
    def padded(at: Position) -> Scalar:
        result = x.at([window(i, size) for i, size in zip(shifted(at), x.shape, strict=True)])
        for i, size in zip(shifted(at), x.shape, strict=True):
            result = where(inside(i, size), result, element(value, at, x.dtype))
        return result

    def shifted(at: Position) -> list[Index]:
        before = [0] * (x.rank - len(pad) // 2) + list(pad[-2::-2])
        return [i - amount for i, amount in zip(at, before, strict=True)]

    return filled(out, padded)


@rule("cat")
def _cat(out: Tensor, pieces: Sequence[Tensor], dim: int = 0) -> Nest:
    dim = out.dim(dim)
    require(0 < len(pieces) <= MAX_PIECES and all(piece.rank == out.rank for piece in pieces))

    def value(at: Position) -> Scalar:
        start, choices = ZERO, []
        for piece in pieces:
            offset, size = at[dim] - start, piece.shape[dim]
            loaded = cast(piece.at(replaced(at, dim, window(offset, size))), out.dtype)
            choices.append((inside(offset, size), loaded))
            start += size
        result = choices.pop()[1]
        for chosen, loaded in reversed(choices):
            result = where(chosen, loaded, result)
        return result

    return filled(out, value)


def index_at(indices: Tensor, position: Position, size: Index, wraps: bool = False) -> Index:
    """An element of an index tensor. With `wraps`, negative ones count from the end."""
    require(indices.dtype in (I32, I64) and not indices.layout.device and size != ZERO)
    value = cast(indices.at(position), I64)
    return lookup(where(value < 0, value + of_index(size), value) if wraps else value, size)


def checked_address(x: Tensor, position: Position) -> Index:
    """Without broadcasting, so that an index into a dimension of one element is checked too."""
    require(len(position) == x.rank and not any(map(overruns, position, x.shape)))
    address = x.layout.address(position)
    # A stride of zero would drop an index, and its check with it.
    require(all(atom in address.lookups for at in position for atom in at.lookups))
    return address


def gathered(x: Tensor, position: Position) -> Scalar:
    return load(x.buffer, x.dtype, checked_address(x, position))


class AdvancedIndex:
    """The elements `x[indices]`, by NumPy's rules."""

    def __init__(self, x: Tensor, indices: Sequence[Tensor | None]) -> None:
        self.x, self.tensors = x, {dim: t for dim, t in enumerate(indices) if t is not None}
        require(self.tensors and len(indices) <= x.rank)
        self.rank = max(t.rank for t in self.tensors.values())
        sizes = [ONE] * self.rank
        for t in self.tensors.values():
            for dim, size in enumerate(t.shape, self.rank - t.rank):
                sizes[dim] = sizes[dim] if size == ONE else size
        first, last = min(self.tensors), max(self.tensors)
        self.start = first if last - first == len(self.tensors) - 1 else 0
        rest = [size for dim, size in enumerate(x.shape) if dim not in self.tensors]
        self.row = product(rest)  # the elements that one index picks
        self.shape = (*rest[: self.start], *sizes, *rest[self.start :])

    def source(self, at: Position) -> list[Index]:
        end = self.start + self.rank
        rest = iter([*at[: self.start], *at[end:]])
        return [
            index_at(self.tensors[dim], at[self.start : end], size, wraps=True)
            if dim in self.tensors
            else next(rest)
            for dim, size in enumerate(self.x.shape)
        ]


@rule("index _unsafe_index")
def _index(out: Tensor, x: Tensor, indices: Sequence[Tensor | None]) -> Nest:
    chosen = AdvancedIndex(x, indices)
    require(len(chosen.shape) == out.rank)
    return filled(out, lambda at: gathered(x, chosen.source(at)))


@rule("index_select")
def _index_select(out: Tensor, x: Tensor, dim: int, index: Tensor) -> Nest:
    dim = x.dim(dim)
    require(x.rank)
    return filled(
        out, lambda at: gathered(x, replaced(at, dim, index_at(index, [at[dim]], x.shape[dim])))
    )


@rule("gather")
def _gather(out: Tensor, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Nest:
    dim = x.dim(dim)
    require(x.rank and x.rank == index.rank)
    return filled(out, lambda at: gathered(x, replaced(at, dim, index_at(index, at, x.shape[dim]))))


@rule("embedding")
def _embedding(out: Tensor, weight: Tensor, indices: Tensor, *for_backward: Any) -> Nest:
    return filled(
        out, lambda at: gathered(weight, [index_at(indices, at[:-1], weight.shape[0]), at[-1]])
    )
