"""Rules for operators that work element by element, and for factories."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from irsched.dialects.dtypes import BOOL, F32, F64, I32, I64, DType
from irsched.dialects.index import ONE
from irsched.dialects.nest import Nest
from irsched.dialects.scalar import (
    ELEMENTWISE,
    Scalar,
    apply,
    cast,
    const,
    of_index,
    where,
)
from irsched.passes.lowering.rule import (
    RULES,
    Position,
    Rule,
    Tensor,
    element,
    filled,
    promoted,
    require,
    rule,
)

Formula = Callable[..., Scalar]
_FLOATS, _NUMBERS, _ANY = ("float",), ("int", "float"), ("bool", "int", "float")


def pointwise[Function: Formula](
    names: str, kinds: tuple[str, ...] = _NUMBERS, predicate: bool = False, rounded: bool = False
) -> Callable[[Function], Function]:
    """Registers a formula. It gets tensors and numbers as values of the type to compute in.

    Numbers from the host keep their precision, unless they are `rounded` to the operands' type.
    """

    def lower(formula: Formula, out: Tensor, *args: Any, **kwargs: Any) -> Nest:
        common = promoted(args)
        if not predicate and (common.kind != out.dtype.kind or common.bytes < out.dtype.bytes):
            common = out.dtype
        working = I32 if common is BOOL and "bool" not in kinds else common.arithmetic
        require(working.kind in kinds)

        def value(x: Any, position: Position) -> Any:
            if x is None or isinstance(x, str):
                return x
            on_device = isinstance(x, Tensor) and not x.layout.device
            rounds = on_device or rounded or predicate or common is BOOL
            return cast(element(x, position, common if rounds else working), working)

        return filled(
            out,
            lambda at: formula(
                *(value(x, at) for x in args), **{k: value(x, at) for k, x in kwargs.items()}
            ),
        )

    def register(formula: Function) -> Function:
        rule(names)(partial(lower, formula))
        return formula

    return register


def number(value: float, like: Scalar) -> Scalar:
    return const(value, like.dtype)


def is_number(value: Scalar | None, wanted: float) -> bool:
    return value is not None and value.op == "const" and value.number == wanted


def _operation(name: str, arity: int, *args: Scalar) -> Scalar:
    require(len(args) == arity)
    return apply(name, *args)


for _name, _op in ELEMENTWISE.items():
    _register = pointwise(_name, _op.kinds, _op.gives is BOOL, _name not in ("mul", "floor_divide"))
    _register(partial(_operation, _name, _op.arity))
RULES.update(__lshift__=RULES["bitwise_left_shift"], __rshift__=RULES["bitwise_right_shift"])


def _to_whole(name: str, x: Scalar) -> Scalar:
    return apply(name, x) if x.dtype.kind == "float" else x


for _name in ("floor", "ceil", "trunc", "round"):
    pointwise(_name)(partial(_to_whole, _name))


def _scaled(x: Scalar, factor: Scalar | None) -> Scalar:
    return x if factor is None or is_number(factor, 1) else x * factor


@pointwise("add")
def _add(a: Scalar, b: Scalar, alpha: Scalar | None = None) -> Scalar:
    return a + _scaled(b, alpha)


@pointwise("sub")
def _sub(a: Scalar, b: Scalar, alpha: Scalar | None = None) -> Scalar:
    return a - _scaled(b, alpha)


@pointwise("rsub")
def _rsub(a: Scalar, b: Scalar, alpha: Scalar | None = None) -> Scalar:
    return b - _scaled(a, alpha)


@pointwise("div")
def _div(a: Scalar, b: Scalar, *, rounding_mode: str | None = None) -> Scalar:
    if rounding_mode == "floor":
        return apply("floor_divide", a, b)
    if a.dtype.kind == "int":
        require(rounding_mode == "trunc")
        return apply("floor_divide", a - apply("fmod", a, b), b)
    return apply("trunc", a / b) if rounding_mode else a / b


def _unless_truncating_halves(divide: Rule, out: Tensor, *args: Any, **kwargs: Any) -> Nest:
    """Eager may round such a quotient to 16 bits first, and so get the next whole number."""
    require(kwargs.get("rounding_mode") != "trunc" or out.dtype.arithmetic is out.dtype)
    return divide(out, *args, **kwargs)


rule("div")(partial(_unless_truncating_halves, RULES["div"]))


@pointwise("pow", rounded=True)
def _pow(base: Scalar, exponent: Scalar) -> Scalar:
    # Eager has the same shortcuts, and they differ from pow at zeros and infinities.
    shortcuts: dict[float, Callable[[], Scalar]] = {
        1: lambda: base,
        2: lambda: base * base,
        3: lambda: base * base * base,
    }
    if base.dtype.kind == "float":
        shortcuts |= {
            0.5: lambda: apply("sqrt", base),
            -0.5: lambda: apply("rsqrt", base),
            -1: lambda: number(1, base) / base,
            -2: lambda: number(1, base) / (base * base),
        }
    known = shortcuts.get(exponent.number) if exponent.op == "const" else None
    return known() if known else apply("pow", base, exponent)


@pointwise("clamp clamp_min")
def _clamp(x: Scalar, min: Scalar | None = None, max: Scalar | None = None) -> Scalar:
    x = apply("maximum", x, min) if min else x
    return apply("minimum", x, max) if max else x


@pointwise("lerp", _FLOATS)
def _lerp(start: Scalar, end: Scalar, weight: Scalar) -> Scalar:
    low, high = start + weight * (end - start), end - (end - start) * (1 - weight)
    if weight.op == "const":
        return low if abs(weight.number) < 0.5 else high
    return where(apply("abs", weight) < 0.5, low, high)


@pointwise("addcmul")
def _addcmul(x: Scalar, a: Scalar, b: Scalar, value: Scalar | None = None) -> Scalar:
    return x + _scaled(a * b, value)


@pointwise("fma", _FLOATS)
def _fma(a: Scalar, b: Scalar, c: Scalar) -> Scalar:
    return a * b + c


@pointwise("addcdiv", _FLOATS)
def _addcdiv(x: Scalar, a: Scalar, b: Scalar, value: Scalar | None = None) -> Scalar:
    return x + _scaled(a / b, value)


@pointwise("leaky_relu", _FLOATS)
def _leaky_relu(x: Scalar, negative_slope: Scalar | None = None) -> Scalar:
    return where(x > 0, x, x * (negative_slope or 0.01))


_TANH_SCALE, _TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _gelu_tanh(x: Scalar) -> Scalar:
    return apply("tanh", (x + x * x * x * _TANH_CUBIC) * _TANH_SCALE)


@pointwise("gelu", _FLOATS)
def _gelu(x: Scalar, approximate: str = "none") -> Scalar:
    curve = _gelu_tanh(x) if approximate == "tanh" else apply("erf", x * math.sqrt(0.5))
    return x * 0.5 * (curve + 1)


@pointwise("gelu_backward", _FLOATS)
def _gelu_backward(grad: Scalar, x: Scalar, approximate: str = "none") -> Scalar:
    if approximate == "tanh":
        tanh = _gelu_tanh(x)
        slope = (x * x * (3 * _TANH_CUBIC) + 1) * _TANH_SCALE
        return grad * ((tanh + 1) * 0.5 + x * 0.5 * (1 - tanh * tanh) * slope)
    density = apply("exp", x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return grad * ((apply("erf", x * math.sqrt(0.5)) + 1) * 0.5 + x * density)


@pointwise("silu_backward", _FLOATS)
def _silu_backward(grad: Scalar, x: Scalar) -> Scalar:
    gate = apply("sigmoid", x)
    return grad * gate * (x * (1 - gate) + 1)


pointwise("clamp_max")(lambda x, max: _clamp(x, None, max))
pointwise("relu")(lambda x: _clamp(x, number(0, x)))
pointwise("square")(lambda x: x * x)
pointwise("sign sgn")(lambda x: cast(x > 0, x.dtype) - cast(x < 0, x.dtype))
pointwise("reciprocal", _FLOATS)(lambda x: number(1, x) / x)
pointwise("silu", _FLOATS)(lambda x: x * apply("sigmoid", x))
pointwise("sigmoid_backward", _FLOATS)(lambda grad, y: grad * (1 - y) * y)
pointwise("tanh_backward", _FLOATS)(lambda grad, y: grad * (1 - y * y))
pointwise("threshold_backward")(lambda g, x, limit: where(apply("le", x, limit), number(0, g), g))
pointwise("threshold")(lambda x, limit, value: where(apply("le", x, limit), value, x))
pointwise("native_dropout_backward")(lambda grad, mask, scale: grad * mask * scale)
pointwise("hardshrink_backward softshrink_backward", _FLOATS)(
    lambda grad, x, limit: where(apply("le", apply("abs", x), limit), number(0, grad), grad)
)
pointwise("frac", _FLOATS)(lambda x: x - apply("trunc", x))
pointwise("isnan", _ANY, predicate=True)(lambda x: apply("ne", x, x))


def _is(wanted: float, x: Scalar) -> Scalar:
    return apply("eq", x, number(wanted, x)) if x.dtype.kind == "float" else const(False, BOOL)


pointwise("isinf", predicate=True)(lambda x: _is(math.inf, apply("abs", x)))
pointwise("isposinf", predicate=True)(partial(_is, math.inf))
pointwise("isneginf", predicate=True)(partial(_is, -math.inf))


@pointwise("signbit", predicate=True)
def _signbit(x: Scalar) -> Scalar:
    return (apply("copysign", number(1, x), x) if x.dtype.kind == "float" else x) < 0


def _ignoring_nan(op: str, a: Scalar, b: Scalar) -> Scalar:
    return where(apply("ne", a, a), b, where(apply("ne", b, b), a, apply(op, a, b)))


pointwise("fmax")(partial(_ignoring_nan, "maximum"))
pointwise("fmin")(partial(_ignoring_nan, "minimum"))


def _logical(name: str, out: Tensor, *operands: Tensor) -> Nest:
    require(len(operands) == ELEMENTWISE[name].arity)
    return filled(out, lambda at: apply(name, *(element(x, at, BOOL) for x in operands)))


for _name in ("not", "and", "or", "xor"):
    rule(f"logical_{_name}")(partial(_logical, f"bitwise_{_name}"))


@rule("where")
def _where(out: Tensor, condition: Tensor, a: Any, b: Any) -> Nest:
    return filled(
        out,
        lambda at: where(
            element(condition, at, BOOL), *(element(x, at, out.dtype) for x in (a, b))
        ),
    )


@rule("masked_fill")
def _masked_fill(out: Tensor, x: Tensor, mask: Tensor, value: Any) -> Nest:
    return _where(out, mask, value, x)


def _shown_by_output(placement: dict[str, Any]) -> None:
    """A factory's keywords must say nothing that the layout of its output does not."""
    known = ("dtype", "layout", "device", "memory_format", "non_blocking")
    require(all(name in known or not value for name, value in placement.items()))


@rule("_to_copy scalar_tensor")
def convert(out: Tensor, x: Any, **placement: Any) -> Nest:
    _shown_by_output(placement)
    return filled(out, lambda at: element(x, at, out.dtype))


def _constant(value: int, out: Tensor, *like: Any, **placement: Any) -> Nest:
    return convert(out, value, **placement)


rule("convert_element_type")(lambda out, x, dtype: convert(out, x))
rule("zero zeros zeros_like new_zeros")(partial(_constant, 0))
rule("ones ones_like new_ones")(partial(_constant, 1))
rule("fill full full_like")(lambda out, like, value, **kw: convert(out, value, **kw))
rule("new_full")(lambda out, like, size, value, **kw: convert(out, value, **kw))
rule("copy")(lambda out, like, source, non_blocking=False: convert(out, source))


@rule("eye")
def _eye(out: Tensor, n: Any, m: Any = None, **placement: Any) -> Nest:
    _shown_by_output(placement)
    return filled(out, lambda at: apply("eq", *map(of_index, at)))


def _steps(out: Tensor, start: Any, step: Any, **placement: Any) -> Nest:
    _shown_by_output(placement)
    floats = F64 if out.dtype is F64 else F32
    working: DType = I64 if out.dtype.kind == "int" else floats
    require(working is floats or float not in (type(start), type(step)))

    def value(at: Position) -> Scalar:
        if working is I64 and not isinstance(start, Tensor) and not isinstance(step, Tensor):
            return of_index(at[0] * step + start)
        count = cast(of_index(at[0]), working)
        return element(start, at, working) + count * element(step, at, working)

    return filled(out, value)


@rule("arange")
def _arange(out: Tensor, start: Any, end: Any = None, step: Any = 1, **placement: Any) -> Nest:
    return _steps(out, 0 if end is None else start, step, **placement)


rule("iota")(lambda out, length, start, step, **placement: _steps(out, start, step, **placement))


@rule("mm bmm")
def _outer_product(out: Tensor, x: Tensor, y: Tensor) -> Nest:
    require(x.shape[-1] == y.shape[-2] == ONE and x.dtype is y.dtype is out.dtype)
    require(out.dtype.kind == "float" and x.rank == y.rank == out.rank)
    working = out.dtype.arithmetic
    # A sum starts from zero, so it never gives a negative one.
    return filled(out, lambda at: element(x, at, working) * element(y, at, working) + 0.0)


def _triangle(keep: str, out: Tensor, x: Tensor, diagonal: Any = 0) -> Nest:
    def value(at: Position) -> Scalar:
        kept = apply(keep, of_index(at[-1] - at[-2]), element(diagonal, at, I64))
        return where(kept, x.at(at), element(0, at, x.dtype))

    return filled(out, value)


rule("tril")(partial(_triangle, "le"))
rule("triu")(partial(_triangle, "ge"))
