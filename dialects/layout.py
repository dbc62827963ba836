"""Where the elements of a tensor lie in its storage."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from irsched.dialects.addresses import apart, injective, nesting
from irsched.dialects.dtypes import DType
from irsched.dialects.index import ONE, ZERO, Index, Integer, Loop, Symbol, product, total
from irsched.dialects.ranges import CACHED

MAX_ENUMERATED = 1 << 14


@lru_cache(maxsize=CACHED)
def contiguous_strides(shape: tuple[Index, ...]) -> tuple[Index, ...]:
    return tuple(product(shape[dim + 1 :]) for dim in range(len(shape)))


def loops_over(shape: Sequence[Index]) -> tuple[tuple[Loop, ...], list[Index]]:
    """A loop for each dimension longer than one, and the position that they visit."""
    loops = {dim: Loop(dim, size) for dim, size in enumerate(shape) if size != ONE}
    position = [loops[dim].index if dim in loops else ZERO for dim in range(len(shape))]
    return tuple(loops.values()), position


@dataclass(frozen=True)
class Layout:
    """Strides and the offset count elements, from the first element of the storage's owner."""

    dtype: DType
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]
    offset: Index = ZERO
    device: str | None = None  # None is the graph's own device

    @staticmethod
    def contiguous(dtype: DType, shape: Sequence[Integer], device: str | None = None) -> Layout:
        sizes = tuple(map(Index.of, shape))
        return Layout(dtype, sizes, contiguous_strides(sizes), ZERO, device)

    def __str__(self) -> str:
        text = f"{self.dtype}[{', '.join(map(str, self.shape))}]"
        if self.strides != contiguous_strides(self.shape):
            text += f" strides [{', '.join(map(str, self.strides))}]"
        return text if self.offset == ZERO else f"{text} offset {self.offset}"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def numel(self) -> Index:
        return product(self.shape)

    @cached_property
    def span(self) -> Index:
        """Elements from the first to the last, gaps included."""
        return ZERO if self.numel == ZERO else self.address([n - 1 for n in self.shape]) + 1

    @property
    def nbytes(self) -> Index:
        return self.numel * self.dtype.bytes

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return self.offset.symbols.union(*(x.symbols for x in (*self.shape, *self.strides)))

    def address(self, position: Sequence[Index]) -> Index:
        return total([self.offset, *(i * k for i, k in zip(position, self.strides, strict=True))])

    @cached_property
    def addresses(self) -> Index:
        """The address of every element, with loop `n` running over dimension `n`."""
        return _addresses(self)

    @cached_property
    def is_contiguous(self) -> bool:
        dense = Layout(self.dtype, self.shape, contiguous_strides(self.shape), self.offset)
        return self.numel == ZERO or self.addresses == dense.addresses

    @cached_property
    def is_injective(self) -> bool:
        """Whether it is proved that no two elements share an address."""
        return (
            self.is_contiguous
            or injective(self.addresses, loops_over(self.shape)[0])
            or self.numel == ZERO
        )

    @property
    def repeats(self) -> bool:
        """Whether some elements surely share an address."""
        return self.numel != ZERO and any(
            stride == ZERO and size != ONE
            for size, stride in zip(self.shape, self.strides, strict=True)
        )

    @cached_property
    def is_writable(self) -> bool:
        """Whether its elements are apart, or may be. Small layouts are simply enumerated."""
        if self.repeats or self.symbols or self.is_injective:
            return not self.repeats
        if (self.numel.value or 0) > MAX_ENUMERATED:
            return False
        pairs = zip(self.shape, self.strides, strict=True)
        steps = [[n * (k.value or 0) for n in range(size.value or 0)] for size, k in pairs]
        return len(set(map(sum, itertools.product(*steps)))) == self.numel.value

    @property
    def is_dense(self) -> bool:
        return self.is_injective and self.span - self.offset == self.numel

    def packed(self) -> Layout:
        """A layout for a new tensor of this shape, with the dimensions in the same order."""
        order = [loop.axis for loop in nesting(self.addresses) or ()]
        if not self.is_injective or self.is_contiguous:
            return Layout.contiguous(self.dtype, self.shape, self.device)
        steps = dict(
            zip(order, contiguous_strides(tuple(self.shape[d] for d in order)), strict=True)
        )
        return replace(
            self, strides=tuple(steps.get(d, ONE) for d in range(self.rank)), offset=ZERO
        )

    def broadcast(self, shape: Sequence[Index]) -> Layout:
        """The same elements seen with `shape`, by torch's broadcasting rules."""
        pairs = list(zip(self.shape, self.strides, strict=True))[max(0, self.rank - len(shape)) :]
        kept = [ZERO if size == ONE else stride for size, stride in pairs]
        strides = (ZERO,) * (len(shape) - len(kept)) + tuple(kept)
        return (
            self
            if tuple(shape) == self.shape
            else replace(self, shape=tuple(shape), strides=strides)
        )

    def narrow(self, dim: int, start: Index, length: Index) -> Layout:
        shape = (*self.shape[:dim], length, *self.shape[dim + 1 :])
        return replace(self, shape=shape, offset=self.offset + start * self.strides[dim])

    def same_elements(self, other: Layout) -> bool:
        """Whether the two, in one storage, have the same element at every position."""
        return (self.dtype, self.shape, self.addresses) == (
            other.dtype,
            other.shape,
            other.addresses,
        )

    def apart_from(self, other: Layout) -> bool:
        """Whether it is proved that the two, in one storage, share no byte."""
        if ZERO in (self.numel, other.numel):
            return True
        return apart(self.addresses, self.dtype.bytes, other.addresses, other.dtype.bytes)


@lru_cache(maxsize=CACHED)
def _addresses(layout: Layout) -> Index:
    return layout.address(loops_over(layout.shape)[1])
