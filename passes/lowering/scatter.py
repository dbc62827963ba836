"""Rules for operators that write in place at indices read from a tensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from irsched.dialects.dtypes import I32, I64
from irsched.dialects.index import ONE, Index
from irsched.dialects.layout import loops_over
from irsched.dialects.nest import Nest, Store
from irsched.dialects.ranges import less
from irsched.dialects.scalar import Scalar, cast
from irsched.passes.lowering.movement import AdvancedIndex, checked_address, index_at
from irsched.passes.lowering.pointwise import is_number
from irsched.passes.lowering.rule import Position, Tensor, element, replaced, require, rule

WARP = 32


def _scattered(
    x: Tensor,
    shape: Sequence[Index],
    target: Callable[[Position], Position],
    value: Callable[[Position], Scalar],
    atomic: str | None = None,
) -> Nest:
    # The GPU has no atomics for narrow integers, and its float maximum drops NaN.
    require(not atomic or x.dtype in (I32, I64) or (atomic == "sum" and x.dtype.kind == "float"))
    loops, at = loops_over(shape)
    require(x.rank)
    return Nest(loops, (), [Store(x.buffer, checked_address(x, target(at)), value(at), atomic)])


@rule("index_put_ _index_put_impl_")
def _index_put(
    x: Tensor,
    indices: Sequence[Tensor | None],
    values: Tensor,
    accumulate: bool = False,
    unsafe: bool = False,
) -> Nest:
    chosen = AdvancedIndex(x, indices)
    # Torch adds up short rows in 32 bits, where atomics would round each term.
    require(not accumulate or x.dtype.bytes > 2 or less(WARP, chosen.row))
    spare = [Index.of(0)] * values.rank  # values may have more leading dimensions, of size one
    return _scattered(
        x,
        chosen.shape,
        chosen.source,
        lambda at: element(values, [*spare, *at], x.dtype),
        "sum" if accumulate else None,
    )


def _along(
    x: Tensor,
    dim: int,
    index: Tensor,
    value: Callable[[Position], Scalar],
    atomic: str | None = None,
    wraps: bool = False,
) -> Nest:
    dim = x.dim(dim)
    require(index.rank <= 1)
    shape = replaced(x.shape, dim, index.shape[0] if index.rank else ONE)
    return _scattered(
        x,
        shape,
        lambda at: replaced(at, dim, index_at(index, [at[dim]], x.shape[dim], wraps)),
        value,
        atomic,
    )


@rule("index_add_")
def _index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any = 1) -> Nest:
    def value(at: Position) -> Scalar:
        term, factor = (element(y, at, x.dtype.arithmetic) for y in (source, alpha))
        return source.at(at) if is_number(factor, 1) else cast(term * factor, x.dtype)

    return _along(x, dim, index, value, "sum")


@rule("index_copy_")
def _index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Nest:
    return _along(x, dim, index, source.at)


@rule("index_fill_")
def _index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Nest:
    return _along(x, dim, index, lambda at: element(value, at, x.dtype), wraps=True)


_ATOMICS = {None: None, "add": "sum", "sum": "sum", "amax": "amax", "amin": "amin"}


@rule("scatter_ scatter_reduce_")
def _scatter(
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Any,
    reduce: str | None = None,
    include_self: bool = True,
) -> Nest:
    dim = x.dim(dim)
    require(reduce in _ATOMICS and include_self and index.rank == x.rank)
    return _scattered(
        x,
        index.shape,
        lambda at: replaced(at, dim, index_at(index, at, x.shape[dim])),
        lambda at: element(source, at, x.dtype),
        _ATOMICS[reduce],
    )


rule("scatter_add_")(lambda x, dim, index, source: _scatter(x, dim, index, source, "sum"))
