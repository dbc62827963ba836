"""Recognises sums that follow another reduction, and yet need no pass of their own."""

from __future__ import annotations

from dataclasses import dataclass

from irsched.dialects.dtypes import BOOL, F32
from irsched.dialects.scalar import REDUCTIONS, Scalar, apply, const, walk, where


@dataclass(frozen=True)
class Deviations:
    """The sum, wherever `live` holds, of the squared distances of `value` from its mean."""

    value: Scalar
    centre: Scalar  # one for each row
    live: Scalar


def reduces(value: Scalar) -> bool:
    return any(x.op in REDUCTIONS for x in walk([value]))


def deviations(reduction: Scalar) -> Deviations | None:
    term, live = reduction.args[0], const(True, BOOL)
    if term.op == "where" and term.args[2] == const(0, term.dtype):
        live, term, _ = term.args
    if reduction.op != "sum" or term.op != "mul" or term.args[0] != term.args[1]:
        return None
    if (distance := term.args[0]).op != "sub" or term.dtype.kind != "float":
        return None
    value, centre = distance.args
    # About any other centre an infinity must give infinity, which one pass would turn into NaN.
    totals = (apply("sum", x) for x in (value, where(live, value, const(0, value.dtype))))
    is_mean = centre.op == "div" and not centre.per_column and centre.args[0] in totals
    return Deviations(value, centre, live) if value.per_column and is_mean else None


def softmax_sum(value: Scalar) -> Scalar:
    return apply("sum", apply("exp", value - apply("amax", value)))


def softmax_maximum(reduction: Scalar) -> Scalar | None:
    """If it is a `softmax_sum`, the maximum in it."""
    term = reduction.args[0]
    if term.op != "exp" or term.args[0].op != "sub" or term.dtype is not F32:
        return None
    value, top = term.args[0].args
    return top if reduction == softmax_sum(value) else None
