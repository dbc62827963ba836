"""Ranges of index expressions, and the simplifications that rest on them.

Every proof is one-sided: `False` means "not proved".
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache

from irsched.dialects.index import (
    ONE,
    ZERO,
    Atom,
    Bounded,
    FloorDiv,
    Index,
    Integer,
    Lookup,
    Loop,
    Max,
    Mod,
    Symbol,
    Window,
    product,
    total,
)

Positive = frozenset[Index]  # invariant expressions known to be at least 1
CACHED = 1 << 15


def _positive_in(index: Index) -> Positive:
    """An expression is only evaluated where its loops run, so their extents are positive."""
    atoms = (a for a in index.nested_atoms if isinstance(a, Bounded) or _divides_varying(a))
    return frozenset(a.operands[-1] for a in atoms if a.operands[-1].value is None)


def _divides_varying(atom: Atom) -> bool:
    return isinstance(atom, FloorDiv | Mod) and atom.varies


def _least(atom: Atom, positive: Positive) -> int | None:
    """A lower bound on an invariant atom, or None if it may be negative."""
    signs = (_invariant_nonnegative(operand, positive) for operand in atom.operands)
    if isinstance(atom, Symbol):
        known = not atom.signed
    else:
        known = any(signs) if isinstance(atom, Max) else isinstance(atom, Mod) or next(signs)
    bounds = [0] if known else []
    for fact in positive:
        match fact.terms:
            case [((only,), k), ((), c)] if only == atom and k > 0 and c < 1:
                bounds.append(-((c - 1) // k))
            case terms if known and terms and all(atom in monomial for monomial, _ in terms):
                bounds.append(1)
    if isinstance(atom, Max):
        bounds += [x.value for x in atom.operands if x.value is not None and x.value > 0]
    return max(bounds, default=None)


@lru_cache(maxsize=CACHED)
def _invariant_nonnegative(index: Index, positive: Positive) -> bool:
    if index.value is not None:
        return index.value >= 0
    if any((slack := (index - fact).value) is not None and slack >= -1 for fact in positive):
        return True
    least = {atom: _least(atom, positive) for atom in index.atoms}
    if None in least.values():
        return False
    shifted = index.expand(lambda atom: atom.index + (least[atom] or 0))
    return all(factor > 0 for _, factor in shifted.terms)


def _atom_bounds(atom: Atom) -> tuple[Index, Index] | None:
    if isinstance(atom, Bounded | Mod):
        return ZERO, atom.operands[-1] - 1
    ranges = [bounds(operand) for operand in atom.operands]
    if ranges[0] is None or ranges[1] is None:
        return None
    (low, high), (other_low, other_high) = ranges[0], ranges[1]
    combine = floordiv if isinstance(atom, FloorDiv) else maximum
    return combine(low, other_low), combine(high, other_high)


@lru_cache(maxsize=CACHED)
def bounds(index: Index) -> tuple[Index, Index] | None:
    """Invariant expressions for the least and the greatest value, if they can be found."""
    positive = _positive_in(index)
    lows, highs = [index.offset], [index.offset]
    for monomial, factor in index.linear.items():
        if not monomial:
            continue
        ranges = [found for atom in monomial if (found := _atom_bounds(atom))]
        if len(ranges) < len(monomial):
            return None
        if len(ranges) > 1 and not all(nonnegative(low) for low, _ in ranges):
            return None
        low, high = (factor * product(ends) for ends in zip(*ranges, strict=True))
        if not _invariant_nonnegative(factor, positive):
            if not _invariant_nonnegative(-factor, positive):
                return None
            low, high = high, low
        lows.append(low)
        highs.append(high)
    return total(lows), total(highs)


def nonnegative(index: Index, positive: Iterable[Index] = ()) -> bool:
    if index.value is not None:
        return index.value >= 0
    known = bounds(index)
    facts = _positive_in(index).union(fact for fact in positive if fact.value is None)
    return known is not None and _invariant_nonnegative(known[0], facts)


def less(a: Integer, b: Integer, positive: Iterable[Index] = ()) -> bool:
    return nonnegative(Index.of(b) - a - 1, positive)


def within(index: Index, extent: Index, positive: Iterable[Index] = ()) -> bool:
    return nonnegative(index, positive) and less(index, extent, positive)


def outside(index: Index, extent: Index) -> bool:
    return less(index, 0) or nonnegative(index - extent)


def _long_division(dividend: Index, divisor: Index) -> tuple[Index, Index]:
    """Some quotient and remainder of two invariant polynomials."""
    if dividend.value is not None and divisor.value is not None:
        return Index.of(dividend.value // divisor.value), Index.of(dividend.value % divisor.value)
    (lead, lead_factor), quotient = divisor.terms[0], ZERO
    while True:
        for monomial, factor in dividend.terms:
            if all(monomial.count(atom) >= lead.count(atom) for atom in lead) and (
                factor % lead_factor == 0 or not (monomial or 0 < factor < lead_factor)
            ):
                rest = list(monomial)
                for atom in lead:
                    rest.remove(atom)
                if step := factor // lead_factor:
                    break
        else:
            return quotient, dividend
        term = Index({tuple(rest): step})
        quotient, dividend = quotient + term, dividend - term * divisor


def exact_quotient(dividend: Index, divisor: Index) -> Index | None:
    if divisor == ZERO:
        return None
    quotient, remainder = _long_division(dividend, divisor)
    return quotient if remainder == ZERO else None


def split(index: Index, divisor: Index) -> tuple[Index, Index]:
    """`q` and `r` with `index == q*divisor + r`, where `q` has all that visibly divides."""
    parts = [_long_division(index.offset, divisor)[0]]
    for monomial, factor in index.linear.items():
        if monomial and (times := exact_quotient(factor, divisor)):
            parts.append(times * Index({monomial: 1}))
    quotient = total(parts)
    return quotient, index - quotient * divisor


def digit_splits(index: Index, base: Index) -> Iterator[tuple[Index, Index]]:
    """Ways to write `index` as `q*base + r`, with `r` near zero."""
    quotient, remainder = split(index, base)
    known = bounds(remainder)
    if known and known[0].value is not None and base.value is not None:
        carry = known[0].value // base.value
        yield quotient + carry, remainder - base * carry
    for carry in (0, -1, 1):
        yield quotient + carry, remainder - base * carry


def _proper_factors(index: Index, divisor: Index) -> Iterator[Index]:
    for monomial, factor in index.linear.items():
        if factor.value is not None and divisor.value is not None:
            factor = Index.of(math.gcd(factor.value, divisor.value))
        if monomial and factor not in (ONE, divisor) and nonnegative(factor, [divisor]):
            yield factor


@lru_cache(maxsize=CACHED)
def _divmod(index: Index, divisor: Index) -> tuple[Index, Index]:
    if divisor == ONE:
        return index, ZERO
    if divisor == ZERO:  # only in a loop that never runs
        return ZERO, ZERO
    for quotient, remainder in digit_splits(index, divisor):
        if within(remainder, divisor, [divisor]):
            return quotient, remainder
    quotient, remainder = split(index, divisor)
    for factor in _proper_factors(remainder, divisor):
        if rest := exact_quotient(divisor, factor):
            for high, low in digit_splits(remainder, factor):
                if within(low, factor, [factor]):
                    upper, middle = _divmod(high, rest)
                    return quotient + upper, middle * factor + low
    if isinstance(inner := remainder.atom, FloorDiv):
        quotient += floordiv(inner.operands[0], inner.operands[1] * divisor)
    else:
        quotient += FloorDiv(remainder, divisor).index
    if isinstance(inner, Mod) and exact_quotient(inner.operands[1], divisor):
        return quotient, mod(inner.operands[0], divisor)
    return quotient, Mod(remainder, divisor).index


def floordiv(index: Integer, divisor: Integer) -> Index:
    return _divmod(Index.of(index), Index.of(divisor))[0]


def mod(index: Integer, divisor: Integer) -> Index:
    return _divmod(Index.of(index), Index.of(divisor))[1]


def ceildiv(index: Index, divisor: Integer) -> Index:
    return floordiv(index + divisor - 1, divisor)


def maximum(a: Index, b: Index) -> Index:
    if nonnegative(a - b):
        return a
    return b if nonnegative(b - a) else Max(*sorted((a, b), key=repr)).index


def window(index: Index, extent: Index) -> Index:
    if within(index, extent):
        return index
    return ZERO if extent == ONE or outside(index, extent) else Window(index, extent).index


CONSTRUCTORS: dict[str, Callable[[Index, Index], Index]] = {
    FloorDiv.name: floordiv,
    Mod.name: mod,
    Max.name: maximum,
    Window.name: window,
}


def _recombine(index: Index) -> Index:
    """Folds `n*floordiv(x, n) + mod(x, n)` back into `x`."""
    for atom in index.atoms:
        if isinstance(atom, Mod) and (factor := index.stride(atom)) != ZERO:
            whole, divisor = atom.operands
            folded = index + factor * (whole - divisor * floordiv(whole, divisor) - atom.index)
            if len(folded.nested_atoms) < len(index.nested_atoms) - 1:
                return _recombine(folded)
    return index


def substitute(
    index: Index,
    values: Mapping[Loop, Index],
    lookup: Callable[[Lookup], Index] = lambda atom: atom.index,
) -> Index:
    """Replaces loops, all at once, and simplifies again."""

    def replace(atom: Atom) -> Index:
        if isinstance(atom, Loop):
            return values.get(atom, atom.index)
        if isinstance(atom, Lookup):
            return lookup(atom)
        if not atom.varies:
            return atom.index
        return CONSTRUCTORS[atom.name](*(substitute(x, values, lookup) for x in atom.operands))

    return _recombine(index.expand(replace))
