"""Rules for operators that reduce over some dimensions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from irsched.dialects.addresses import count, flatten
from irsched.dialects.dtypes import BOOL, I32, I64, DType
from irsched.dialects.index import ONE, ZERO, Loop
from irsched.dialects.nest import Nest, Store
from irsched.dialects.scalar import Scalar, apply, cast, const, of_index, where
from irsched.passes.lowering.pointwise import number
from irsched.passes.lowering.rule import RULES, Tensor, element, require, rule

Dims = int | Sequence[int] | None
Outputs = Tensor | tuple[Tensor, ...]


class Rows:
    """A tensor cut into rows, each running over the dimensions `dims`: all, if there are none."""

    def __init__(self, x: Tensor, dims: Dims) -> None:
        listed = [dims] if isinstance(dims, int) else dims or range(x.rank)
        self.x, self.dims = x, set(map(x.dim, listed))
        loops = [Loop(dim, size, dim in self.dims) for dim, size in enumerate(x.shape)]
        self.position = [ZERO if loop.extent == ONE else loop.index for loop in loops]
        self.rows = [loop for loop in loops if loop.extent != ONE and not loop.inner]
        self.columns = [loop for loop in loops if loop.extent != ONE and loop.inner]

    def value(self, dtype: DType, of: Tensor | None = None) -> Scalar:
        working = I32 if dtype is BOOL else dtype.arithmetic
        return cast(element(of or self.x, self.position, dtype), working)

    def reduce(self, op: str, value: Scalar) -> Scalar:
        return apply(op, value) if self.columns else value

    def size(self, like: Scalar) -> Scalar:
        return cast(of_index(count(self.columns)), like.dtype)

    def mean(self, value: Scalar) -> Scalar:
        return self.reduce("sum", value) / self.size(value)

    def store(self, out: Tensor, value: Scalar) -> Store:
        """One value for each row, with the reduced dimensions kept or not."""
        kept = [at for dim, at in enumerate(self.position) if dim not in self.dims]
        require(out.rank in (self.x.rank, len(kept)))
        return out.store(self.position if out.rank == self.x.rank else kept, value)

    def nest(self, outputs: Outputs, *values: Scalar) -> Nest:
        outs = outputs if isinstance(outputs, tuple) else (outputs,)
        require(len(outs) == len(values))
        return Nest(self.rows, self.columns, list(map(self.store, outs, values)))


def _plain(
    op: str, out: Tensor, x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Nest:
    rows = Rows(x, dim)
    require(dim != () or out.layout.numel == ONE)  # to prims it means no dimension
    return rows.nest(out, rows.reduce(op, rows.value(out.dtype)))


for _name in ("sum", "prod", "amax", "amin"):
    rule(_name)(partial(_plain, _name))


@rule("aminmax")
def _aminmax(out: Outputs, x: Tensor, *, dim: int | None = None, keepdim: bool = False) -> Nest:
    rows = Rows(x, dim)
    return rows.nest(out, *(rows.reduce(op, rows.value(x.dtype)) for op in ("amin", "amax")))


@rule("count_nonzero")
def _count_nonzero(out: Tensor, x: Tensor, dim: Dims = None) -> Nest:
    rows = Rows(x, dim)
    return rows.nest(out, rows.reduce("sum", cast(rows.value(BOOL), out.dtype)))


def _logical(op: str, out: Tensor, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Nest:
    require(dim != ())  # for these two, it means no dimension
    rows = Rows(x, dim)
    # A row that is empty reduces to the limit of the integer type.
    return rows.nest(out, rows.reduce(op, rows.value(BOOL)) > 0)


rule("any")(partial(_logical, "amax"))
rule("all")(partial(_logical, "amin"))


@rule("mean")
def _mean(
    out: Tensor, x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Nest:
    require(out.dtype.kind == "float")
    rows = Rows(x, dim)
    return rows.nest(out, rows.mean(rows.value(out.dtype)))


def _extreme_and_place(op: str, rows: Rows) -> tuple[Scalar, Scalar]:
    """The first place that has the extreme, or the first NaN."""
    value = rows.value(rows.x.dtype)
    best = rows.reduce(op, value)
    found = apply("eq", value, best) | apply("ne", value, value)
    place = where(found, of_index(flatten(rows.columns)), const(I64.limits[1], I64))
    return best, rows.reduce("amin", place)


def _extreme(op: str, out: Outputs, x: Tensor, dim: Any = None, keepdim: bool = False) -> Nest:
    if isinstance(dim, Tensor):
        return RULES["maximum" if op == "amax" else "minimum"](out, x, dim)
    rows = Rows(x, dim)
    best, place = _extreme_and_place(op, rows)
    return rows.nest(out, best) if dim is None else rows.nest(out, best, place)


def _place(op: str, out: Tensor, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Nest:
    rows = Rows(x, dim)
    return rows.nest(out, _extreme_and_place(op, rows)[1])


for _name in ("max", "min"):
    rule(_name)(partial(_extreme, f"a{_name}"))
    rule(f"arg{_name}")(partial(_place, f"a{_name}"))


def _spread(
    root: bool,
    out: Outputs,
    x: Tensor,
    dim: Dims = None,
    *,
    correction: Any = None,
    keepdim: bool = False,
) -> Nest:
    require(x.dtype.kind == "float" and not isinstance(dim, bool))  # a bool is `unbiased`
    rows = Rows(x, dim)
    require(dim != () or isinstance(out, tuple) or out.layout.numel == ONE)
    mean = rows.mean(value := rows.value(x.dtype))
    freedom = rows.size(mean) - element(1 if correction is None else correction, (), mean.dtype)
    squares = rows.reduce("sum", (value - mean) * (value - mean))
    variance = squares / apply("maximum", freedom, number(0, mean))
    spread = apply("sqrt", variance) if root else variance
    return rows.nest(out, spread, mean) if isinstance(out, tuple) else rows.nest(out, spread)


rule("var var_mean")(partial(_spread, False))
rule("std std_mean")(partial(_spread, True))


_PLAIN_NORMS = {1: "sum", math.inf: "amax", -math.inf: "amin"}


@rule("linalg_vector_norm")
def _norm(
    out: Tensor,
    x: Tensor,
    ord: Any = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
) -> Nest:
    require(out.dtype.kind == "float" and isinstance(ord, int | float))
    rows = Rows(x, dim)
    value = rows.value(out.dtype)
    size = apply("abs", value)
    if ord == 0:
        return rows.nest(out, rows.reduce("sum", cast(cast(value, BOOL), value.dtype)))
    if ord in _PLAIN_NORMS or not rows.columns:
        return rows.nest(out, rows.reduce(_PLAIN_NORMS.get(ord, "sum"), size))
    if ord == 2:
        return rows.nest(out, apply("sqrt", rows.reduce("sum", value * value)))
    total = rows.reduce("sum", apply("pow", size, number(ord, size)))
    return rows.nest(out, apply("pow", total, number(1 / ord, total)))


def _softmax(log: bool, out: Tensor, x: Tensor, dim: int, half_to_float: bool) -> Nest:
    require(out.dtype.kind == "float")
    rows = Rows(x, dim)
    shifted = (value := rows.value(out.dtype)) - rows.reduce("amax", value)
    total = rows.reduce("sum", power := apply("exp", shifted))
    return rows.nest(
        out, shifted - apply("log", total) if log else power * (number(1, total) / total)
    )


def _softmax_backward(
    log: bool, out: Tensor, grad: Tensor, y: Tensor, dim: int, dtype: Any
) -> Nest:
    require(y.dtype.kind == "float")
    rows = Rows(grad, dim)
    g, result = rows.value(y.dtype), rows.value(y.dtype, y)
    if log:
        return rows.nest(out, g - apply("exp", result) * rows.reduce("sum", g))
    return rows.nest(out, result * (g - rows.reduce("sum", g * result)))


for _name, _log in (("_softmax", False), ("_log_softmax", True)):
    rule(_name)(partial(_softmax, _log))
    rule(f"{_name}_backward_data")(partial(_softmax_backward, _log))
