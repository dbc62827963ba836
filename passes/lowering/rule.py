"""What lowering rules are made of.

A rule takes its outputs and then the operator's arguments, by torch's names, and gives a nest.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from irsched.dialects.dtypes import BOOL, DTYPES, F32, F64, I64, U8, DType
from irsched.dialects.index import ONE, ZERO, Index, Loop
from irsched.dialects.layout import Layout, loops_over
from irsched.dialects.nest import Nest, Store
from irsched.dialects.ranges import bounds, less
from irsched.dialects.scalar import Scalar, cast, const, load, of_index

Position = Sequence[Index]
Rule = Callable[..., Nest]
RULES: dict[str, Rule] = {}


class Declined(Exception):
    """The operator stays a call."""


def require(condition: object) -> None:
    if not condition:
        raise Declined


def rule[Function: Callable[..., Any]](names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def overruns(at: Index, size: Index) -> bool:
    """Whether shapes in handwritten IR surely do not fit. Left a call, torch says what is wrong."""
    if at.symbols or not all(isinstance(atom, Loop) for atom in at.atoms):
        return False
    return (known := bounds(at)) is not None and (less(known[0], 0) or less(size - 1, known[1]))


@dataclass(frozen=True)
class Tensor:
    buffer: int
    layout: Layout
    is_number: bool = False  # a Python float, known at run time

    @property
    def dtype(self) -> DType:
        return self.layout.dtype

    @property
    def shape(self) -> tuple[Index, ...]:
        return self.layout.shape

    @property
    def rank(self) -> int:
        return self.layout.rank

    def dim(self, dim: int) -> int:
        require(isinstance(dim, int) and -max(1, self.rank) <= dim < max(1, self.rank))
        return dim % max(1, self.rank)

    def address(self, position: Position) -> Index:
        """Broadcasts, as torch does."""
        require(len(position) >= self.rank)
        pairs = zip(position[len(position) - self.rank :], self.shape, strict=True)
        own = [ZERO if size == ONE else at for at, size in pairs]
        require(not any(map(overruns, own, self.shape)))
        return self.layout.address(own)

    def at(self, position: Position) -> Scalar:
        return load(self.buffer, self.dtype, self.address(position))

    def store(self, position: Position, value: Scalar, atomic: str | None = None) -> Store:
        return Store(self.buffer, self.address(position), cast(value, self.dtype), atomic)


def filled(out: Tensor, element: Callable[[Position], Scalar]) -> Nest:
    loops, position = loops_over(out.shape)
    return Nest(loops, (), [out.store(position, element(position))])


def replaced(position: Position, dim: int, *new: Index) -> list[Index]:
    return [*position[:dim], *new, *position[dim + 1 :]]


def element(operand: Any, position: Position, dtype: DType) -> Scalar:
    """A tensor's element or a number, as `dtype`."""
    if isinstance(operand, Tensor):
        require(dtype.kind == "float" or not operand.is_number)
        return cast(operand.at(position), dtype)
    if isinstance(operand, Index):
        return cast(of_index(operand), dtype)
    require(isinstance(operand, int | float))
    low, high = dtype.limits
    require(dtype.kind != "int" or (math.isfinite(operand) and low <= operand <= high))
    return cast(const(operand, dtype.arithmetic), dtype)


_KINDS = ("bool", "int", "float")


def _wider(a: DType, b: DType) -> DType:
    if a.kind != b.kind or a.bytes != b.bytes:
        return max(a, b, key=lambda dtype: (_KINDS.index(dtype.kind), dtype.bytes))
    return a if a is b else DTYPES["i16"] if U8 in (a, b) else F32


def promoted(operands: Sequence[Any]) -> DType:
    """Torch's common dtype: tensors outrank 0-d tensors, and those numbers, of the same kind."""
    ranks: list[list[DType]] = [[], [], []]
    for x in operands:
        if isinstance(x, Tensor):
            ranks[2 if x.is_number else x.rank == 0].append(F32 if x.is_number else x.dtype)
        elif isinstance(x, int | float | Index):
            ranks[2].append(BOOL if isinstance(x, bool) else F32 if isinstance(x, float) else I64)
    found = [reduce(_wider, dtypes) for dtypes in ranks if dtypes]
    require(found)
    return max(found, key=lambda dtype: _KINDS.index(dtype.kind))


NUMBER = Layout(F64, (), (), device="cpu")
