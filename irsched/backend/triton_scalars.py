"""Spells scalar operations in Triton, with torch's results."""

from __future__ import annotations

import math
from collections.abc import Callable

from irsched.dialects.dtypes import BF16, BOOL, F32, F64, U8, DType
from irsched.dialects.nest import Nest
from irsched.dialects.scalar import Scalar, const

LOWEST = const(-(2.0**128) + 2.0**104, F32)

_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*"},
    **{"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
}
_IN_PRELUDE = "maximum minimum floor_divide remainder bitwise_left_shift bitwise_right_shift"
# By the operation, or by it and the operands' kind or type. The rest are libdevice's, by name.
_FORMS: dict[str | tuple[str, object], str] = {
    **{op: f"prelude.{op}({{}}, {{}})" for op in _IN_PRELUDE.split()},
    "abs": "tl.abs({})",
    "bitwise_not": "~{}",
    "where": "tl.where({}, {}, {})",
    "round": "libdevice.nearbyint({})",
    "sigmoid": "1 / (1 + libdevice.exp(-{}))",
    "product": "{}.to(tl.float32) * {}.to(tl.float32)",
    ("neg", "int"): "-{}",
    ("neg", "float"): "{} * -1.0",  # Triton subtracts from zero, which loses the sign of zero
    ("pow", "int"): "prelude.power({}, {})",
    ("fmod", "int"): "prelude.fmod({}, {})",
    ("div", F64): "{} / {}",
    ("sqrt", F32): "tl.sqrt_rn({})",
}


def triton_type(dtype: DType) -> str:
    return "tl.int1" if dtype is BOOL else f"tl.{dtype.torch_name}"


def pointer_type(dtype: DType) -> str:
    """As a kernel's signature spells it. Booleans are bytes in memory."""
    name = U8.name if dtype is BOOL else dtype.name
    return f"*fp{name[1:]}" if name.startswith("f") else f"*{name}"


def constant(value: Scalar) -> str:
    number, dtype = value.number, value.dtype
    if dtype.kind == "float" and number == 0 and math.copysign(1, number) < 0:
        bits = f"tl.full([], {-(2**31)}, tl.int32)"  # tl.full would drop the sign
        return f"{bits}.to(tl.float32, bitcast=True).to({triton_type(dtype)})"
    if dtype is not F64 and dtype.kind == "float" and abs(number) >= 2.0**128 - 2.0**103:
        number = math.copysign(math.inf, number)
    spelled = repr(number) if math.isfinite(number) else f'float("{number}")'
    if dtype.arithmetic is not dtype:
        return f"tl.full([], {spelled}, tl.float32).to({triton_type(dtype)})"
    return f"tl.full([], {spelled}, {triton_type(dtype)})"


def _cast(text: str, source: DType, dtype: DType) -> str:
    """Through the types that C++ goes through."""
    if F32 not in (source, dtype) and F32 in (source.arithmetic, dtype.arithmetic):
        text, source = f"{text}.to(tl.float32)", F32
    if dtype is BOOL:
        return f"{text} != 0"
    if source.kind == "float" and dtype.kind == "int" and dtype.bytes < 4:
        text += ".to(tl.int64)"
    return f"{text}.to({triton_type(dtype)})"


def _is_plain_number(value: Scalar) -> bool:
    """Whether it means the same as a Python literal beside an operand of its type."""
    if value.op != "const" or value.dtype is BOOL:
        return False
    if value.dtype is F64:
        return False  # a comparison would round the literal to float32
    return 1e-30 < abs(value.number) < 2**31 or repr(value.number) in ("0", "0.0")


def only_rounded(nest: Nest) -> set[str]:
    """The values that are used only once they are rounded to bfloat16."""
    uses = [
        (x.key, value.op == "cast" and value.dtype is BF16)
        for value in nest.values
        for x in value.inputs
    ]
    uses += [(store.value.key, False) for store in nest.stores]
    return {key for key, _ in uses} - {key for key, rounds in uses if not rounds}


def _division(value: Scalar, a: str, b: str, rounded: bool) -> str:
    """All forms give the correctly rounded result. The general one is slow."""
    dividend, divisor = value.args
    if (
        divisor.op == "const"
        and math.frexp(divisor.number)[0] == 0.5
        and 1e-9 < divisor.number < 1e9
    ):
        return f"{a} * {1 / divisor.number!r}"
    if rounded and all(x.op == "cast" and x.args[0].dtype is BF16 for x in value.args):
        return f"{a} / {b}"  # its error is far below the distance of such a quotient from any tie
    if divisor.loops < dividend.loops and not divisor.per_column:
        return f"prelude.divide_many({a}, {b})"
    return f"tl.div_rn({a}, {b})"


def operation(value: Scalar, name: Callable[[Scalar], str], rounded: bool) -> str:
    if value.op == "cast":
        return _cast(name(value.args[0]), value.args[0].dtype, value.dtype)
    if value.op in _INFIX:
        mixed = any(arg.op != "const" for arg in value.args)
        a, b = (repr(x.number) if mixed and _is_plain_number(x) else name(x) for x in value.args)
        return f"{a} {_INFIX[value.op]} {b}"
    names, dtype = list(map(name, value.args)), value.args[-1].dtype
    if (value.op, dtype) == ("div", F32):
        return _division(value, names[0], names[1], rounded)
    for key in (value.op, (value.op, dtype.kind), (value.op, dtype)):
        if key in _FORMS:
            return _FORMS[key].format(*names)
    return f"libdevice.{value.op}({', '.join(names)})"


def combination(reduction: str, a: str, b: str) -> str:
    forms = {
        "sum": "{} + {}",
        "prod": "{} * {}",
        "amax": _FORMS["maximum"],
        "amin": _FORMS["minimum"],
        "softmax": "prelude.softmax_step({}, {})",
    }
    return forms[reduction].format(a, b)


def across_columns(reduction: str, tile: str, dtype: DType) -> str:
    if reduction == "sum":
        return f"tl.sum({tile}, 1, dtype={triton_type(dtype)})[:, None]"
    combine = {"prod": "multiply", "amax": "maximum", "amin": "minimum"}[reduction]
    return f"tl.reduce({tile}, 1, prelude.{combine})[:, None]"
