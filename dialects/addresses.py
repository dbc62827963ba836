"""Questions about the addresses that a loop nest touches. `False` means "not proved"."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from irsched.dialects.index import ONE, ZERO, Atom, Bounded, Index, Loop, Window, product, total
from irsched.dialects.ranges import (
    CACHED,
    bounds,
    digit_splits,
    floordiv,
    less,
    mod,
    nonnegative,
    split,
    window,
    within,
)


def count(loops: Sequence[Loop]) -> Index:
    return product(loop.extent for loop in loops)


def flatten(loops: Sequence[Loop]) -> Index:
    """The number of the iteration, counting with the last loop fastest."""
    return total(loop.index * count(loops[n + 1 :]) for n, loop in enumerate(loops))


def unflatten(flat: Index, extents: Sequence[Index]) -> list[Index]:
    """The coordinates of element number `flat`, which must be in range."""
    digits = [floordiv(flat, product(extents[n + 1 :])) for n in range(len(extents))]
    return digits[:1] + [mod(x, extent) for x, extent in zip(digits[1:], extents[1:], strict=True)]


def _magnitude(index: Index, positive: Sequence[Index]) -> Index | None:
    return next((x for x in (index, -index) if nonnegative(x, positive)), None)


def _independent(index: Index, first_axis: int) -> Index | None:
    """The same range of values, with every varying atom made a loop of its own."""
    loops: dict[Atom, Index] = {}
    for axis, atom in enumerate(index.atoms, first_axis):
        if atom.varies:
            if (known := bounds(atom.index)) is None:
                return None
            loops[atom] = Loop(axis, known[1] - known[0] + 1).index + known[0]
    return index.expand(lambda atom: loops.get(atom, atom.index))


def _never_zero(index: Index) -> bool:
    if less(index, 0) or less(0, index):
        return True
    positive = [atom.extent for atom in index.atoms if isinstance(atom, Bounded)]
    strides = [_magnitude(k, positive) for monomial, k in index.linear.items() if monomial]
    bases = [stride for stride in strides if stride and stride != ONE]
    if bases and all(stride and stride.value for stride in strides):
        bases.append(Index.of(math.gcd(*(stride.value or 0 for stride in strides if stride))))
    for base in dict.fromkeys(bases):
        for high, low in digit_splits(index, base):
            # A sum of a multiple of the base and something smaller is zero only if both are.
            if base != ONE and less(low, base, positive) and less(-base, low, positive):
                if _never_zero(low) or _never_zero(high):
                    return True
                if low.varies:
                    return False
    return False


@lru_cache(maxsize=CACHED)
def disjoint(a: Index, b: Index) -> bool:
    """Whether no iteration of `a` meets any iteration of `b`."""
    match bounds(a), bounds(b):
        case (
            (Index(value=int(low)), Index(value=int(high))),
            (Index(value=int(other_low)), Index(value=int(other_high))),
        ) if high < other_low or other_high < low:
            return True
    left, right = _independent(a, 0), _independent(b, len(a.atoms))
    return left is not None and right is not None and _never_zero(left - right)


def apart(a: Index, a_bytes: int, b: Index, b_bytes: int) -> bool:
    """`disjoint`, for elements whose sizes may differ."""
    if a_bytes < b_bytes:
        a, a_bytes, b, b_bytes = b, b_bytes, a, a_bytes
    parts = a_bytes // b_bytes
    return disjoint(a if parts == 1 else a * parts + Loop(-1, Index.of(parts)).index, b)


@lru_cache(maxsize=CACHED)
def nesting(address: Index) -> tuple[Loop, ...] | None:
    """The loops of an affine address, outermost first, if each steps over all that follow it."""
    loops = [atom for atom in address.atoms if isinstance(atom, Loop)]
    if len(loops) != len(address.linear) - (() in address.linear):
        return None
    positive = [loop.extent for loop in loops]
    steps = {loop: _magnitude(address.stride(loop), positive) or ZERO for loop in loops}
    order: list[Loop] = []
    while loops:
        spans = {loop: steps[loop] * (loop.extent - 1) for loop in loops}
        whole = total(spans.values())
        outer = next((x for x in loops if less(whole - spans[x], steps[x], positive)), None)
        if outer is None:
            return None
        order.append(outer)
        loops.remove(outer)
    return tuple(order)


def injective(address: Index, loops: Sequence[Loop]) -> bool:
    """Whether different iterations of `loops` always have different addresses, unless masked."""
    order = nesting(address.expand(lambda x: x.operands[0] if isinstance(x, Window) else x.index))
    return order is not None and set(order) == set(loops)


@dataclass(frozen=True)
class Preimage:
    """The iteration that has some address. There is one only where every condition holds."""

    loops: dict[Loop, Index]
    conditions: tuple[tuple[Index, Index], ...]  # each `(x, n)` asks that `0 <= x < n`


def _digits(address: Index, steps: Sequence[Index]) -> list[Index]:
    """One digit for each step, then what is left over."""
    digits = []
    for step in steps:
        digits.append(floordiv(address, step))
        address = mod(address, step)
    return [*digits, address]


@lru_cache(maxsize=CACHED)
def invert(address: Index, target: Index) -> Preimage | None:
    """Solves `address == target` for the loops of `address`."""
    if (order := nesting(address)) is None:
        return None
    positive = [loop.extent for loop in order]
    backward = [loop for loop in order if not nonnegative(address.stride(loop), positive)]
    steps = [-address.stride(x) if x in backward else address.stride(x) for x in order]
    start = address.offset + total(address.stride(x) * (x.extent - 1) for x in backward)
    extents = [*positive, ONE]
    digits = _digits(target - start, steps)
    if not all(within(digit, n) for digit, n in zip(digits, extents, strict=True)):
        # Subtracting digit by digit keeps the conditions simple, but only if nothing carries.
        firsts = _digits(start, steps)
        lasts = [k * (x + n - 1) for k, x, n in zip([*steps, ONE], firsts, extents, strict=True)]
        if all(less(total(lasts[n + 1 :]), step, positive) for n, step in enumerate(steps)):
            digits = [x - first for x, first in zip(_digits(target, steps), firsts, strict=True)]
    pairs = list(zip(digits, extents, strict=True))
    loops = {
        loop: extent - 1 - window(digit, extent) if loop in backward else window(digit, extent)
        for loop, (digit, extent) in zip(order, pairs, strict=False)
    }
    conditions = [pair for pair in pairs if not within(*pair)]
    # Those proofs take each divisor to be positive, but a loop of `address` may be empty.
    running = [atom.extent for atom in target.nested_atoms if isinstance(atom, Bounded)]
    running += [extent for _, extent in conditions]
    conditions += [(ZERO, n) for n in dict.fromkeys(positive) if not less(0, n, running)]
    return Preimage(loops, tuple(conditions))


def solve(address: Index, target: Index) -> dict[Loop, Index] | None:
    """The iteration at which `address == target`, if there provably always is one."""
    found = invert(address, target)
    return found.loops if found and not found.conditions else None


def rescale(address: Index, from_bytes: int, to_bytes: int) -> Index | None:
    """The address in elements of another size, if it is a whole number of them."""
    quotient, remainder = split(address * from_bytes, Index.of(to_bytes))
    return quotient if remainder == ZERO else None
