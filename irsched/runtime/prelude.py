# mypy: allow-untyped-decorators
"""Triton functions with torch's semantics, for where Triton's own operators have C's."""

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def _promote(a: tl.tensor, b: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Gives both operands one dtype and shape. Either may be a Python number."""
    return tl.where(True, a, b), tl.where(False, a, b)


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    x, y = _promote(a, b)
    if x.dtype == tl.float32:  # one instruction
        return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)
    else:
        return tl.where((x > y) | (x != x), x, y)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    x, y = _promote(a, b)
    if x.dtype == tl.float32:
        return tl.minimum(x, y, propagate_nan=tl.PropagateNan.ALL)
    else:
        return tl.where((x < y) | (x != x), x, y)


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@triton.jit
def _widen(x: tl.tensor) -> tl.tensor:
    """libdevice has no 16-bit functions."""
    if x.dtype == tl.float64:
        return x
    else:
        return x.to(tl.float32)


@triton.jit
def _divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Correctly rounded, which `/` is not in float32."""
    if x.dtype == tl.float64:
        return x / y
    else:
        return tl.div_rn(x, y)


@triton.jit
def _floor_divide_floats(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    # Not floor(x / y), which is one too many where the division rounds up to an integer.
    rest = libdevice.fmod(x, y)
    quotient = _divide(x - rest, y)
    quotient = tl.where((rest != 0) & ((rest < 0) != (y < 0)), quotient - 1, quotient)
    floor = libdevice.floor(quotient)
    floor = tl.where(quotient - floor > 0.5, floor + 1, floor)
    ratio = _divide(x, y)
    floor = tl.where(quotient == 0, libdevice.copysign(floor, ratio), floor)
    return tl.where(y == 0, ratio, floor)


@triton.jit
def _floor_divide_signed(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    # Divides magnitudes, since Triton's analysis of `//` and `%` assumes that nothing is negative.
    unsigned: tl.constexpr = tl.core.get_int_dtype(x.dtype.primitive_bitwidth, False)
    quotient = (tl.abs(x).to(unsigned) // tl.abs(y).to(unsigned)).to(x.dtype)
    negated = -quotient
    return tl.where((x < 0) == (y < 0), quotient, negated - (negated * y != x).to(x.dtype))


@triton.jit
def floor_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    x, y = _promote(a, b)
    if x.dtype.is_floating():
        return _floor_divide_floats(_widen(x), _widen(y)).to(x.dtype)
    elif x.dtype.is_int_signed():
        return _floor_divide_signed(x, y)
    else:
        return x // y


@triton.jit
def remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Has the sign of `b`."""
    x, y = _promote(a, b)
    if x.dtype.is_floating():
        divisor = _widen(y)
        rest = libdevice.fmod(_widen(x), divisor)
        wrong_sign = (rest != 0) & ((rest < 0) != (divisor < 0))
        return tl.where(wrong_sign, rest + divisor, rest).to(x.dtype)
    else:
        return x - floor_divide(x, y) * y


@triton.jit
def fmod(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """For integers. Has the sign of `a`."""
    rest = remainder(a, b)
    return tl.where((rest != 0) & ((a < 0) != (b < 0)), rest - b, rest)


@triton.jit
def bitwise_left_shift(x: tl.tensor, by: tl.tensor) -> tl.tensor:
    """A count that is negative or too large shifts everything out."""
    return tl.where((by >= 0) & (by < x.dtype.primitive_bitwidth), x << by, 0)


@triton.jit
def bitwise_right_shift(x: tl.tensor, by: tl.tensor) -> tl.tensor:
    return tl.where((by >= 0) & (by < x.dtype.primitive_bitwidth), x >> by, -(x < 0).to(x.dtype))


@triton.jit
def power(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """For integers. A negative exponent gives 0, unless the base is 1 or -1."""
    square, bits = _promote(a, b)
    result = ((bits >= 0) | (tl.abs(square) == 1)).to(square.dtype)
    for _ in range(square.dtype.primitive_bitwidth):
        result = tl.where((bits & 1) != 0, result * square, result)
        square *= square
        bits >>= 1
    return result


@triton.jit
def divide_many(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """As `div_rn`, for many float32 dividends that share a divisor, by Markstein's correction."""
    # Scaling keeps the reciprocal a normal number.
    scale = tl.where(tl.abs(b) < 1e-20, 2.0**48, tl.where(tl.abs(b) > 1e20, 2.0**-48, 1.0))
    x, y = a * scale, b * scale
    reciprocal = tl.div_rn(1.0, y)
    estimate = x * reciprocal
    error = tl.fma(y * -1.0, estimate, x)
    exact = tl.fma(error, reciprocal, estimate)
    return tl.where((error == 0) | (exact != exact), estimate, exact)


@triton.jit
def softmax_step(top: tl.tensor, total: tl.tensor, x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Takes `x` into a maximum, which starts finite, and the sum of exponentials below it."""
    ratio = libdevice.exp(tl.abs(x - top) * -1.0)
    return maximum(top, x), tl.where(x > top, tl.fma(total, ratio, 1.0), total + ratio)


@triton.jit
def softmax_across(tops: tl.tensor, totals: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    top = tl.reduce(tops, 1, maximum)[:, None]
    total = tl.sum(totals * libdevice.exp(tops - top), 1)[:, None]
    return tl.where(total == 0, float("-inf"), top), tl.where(total == 0, float("nan"), total)


@triton.jit
def spread_step(
    count: tl.tensor, mean: tl.tensor, squares: tl.tensor, x: tl.tensor, live: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Welford's update of a mean and of the sum of squared distances from it."""
    count += live.to(count.dtype)
    distance = tl.where(live, x - mean, 0)
    move = distance * (1 / tl.maximum(count, 1))
    return count, mean + move, tl.fma(distance, distance - move, squares)


@triton.jit
def spread(counts: tl.tensor, means: tl.tensor, squares: tl.tensor, centre: tl.tensor) -> tl.tensor:
    """The sum of squared distances from `centre`, out of what `spread_step` kept for each lane."""
    distances = tl.where(counts > 0, means - centre, 0)
    return tl.sum(squares + counts * distances * distances, 1)[:, None]


@triton.jit
def philox(seed: tl.tensor, counter: tl.tensor, stream: tl.tensor, word: tl.tensor) -> tl.tensor:
    """One of the four numbers that curand_uniform4 gives. Neighbours in a thread share the work."""
    count, thread = _promote(counter, stream)
    low, high = count.to(tl.uint32), (count >> 32).to(tl.uint32)
    a, b, c, d = tl.philox(seed, low, high, thread.to(tl.uint32), (thread >> 32).to(tl.uint32))
    bits = tl.where(word < 2, tl.where(word == 0, a, b), tl.where(word == 2, c, d))
    return bits.to(tl.float32) * 2.0**-32 + 2.0**-33
