"""The index algebra against brute force: every rewrite keeps the value and every proof is sound.

IRSCHED_PROPERTY_ROUNDS multiplies the number of random cases.
"""

import itertools
import operator
import os
import random

import pytest

from irsched.dialects import ranges
from irsched.dialects.addresses import (
    apart,
    disjoint,
    flatten,
    injective,
    invert,
    rescale,
    solve,
    unflatten,
)
from irsched.dialects.dtypes import DTYPES, F32
from irsched.dialects.index import ONE, ZERO, Index, Loop, Symbol, evaluate, symbol, total
from irsched.dialects.layout import Layout
from irsched.dialects.ranges import bounds, floordiv, less, mod, nonnegative, substitute, within

ROUNDS = int(os.environ.get("IRSCHED_PROPERTY_ROUNDS", "1"))
S, T, Z = symbol("s0"), symbol("s1"), symbol("z0")
SIZES = [*map(Index.of, (1, 2, 2, 3, 4, 6)), S, S, T, T, S * 2, S + 1, S - 1, S * T, floordiv(S, 2)]


def seeds(count):
    return map(random.Random, range(count * ROUNDS))


def sizes():
    for s, t in itertools.product(range(4), repeat=2):
        yield {S.atom: s, T.atom: t, Z.atom: (3 * s + t) % 7 - 4}


def at(index, point):
    return evaluate(index, point.__getitem__)


def iterations(loops, point):
    for values in itertools.product(*(range(at(loop.extent, point)) for loop in loops)):
        yield point | dict(zip(loops, values, strict=True))


def points(loops):
    return (point for symbols in sizes() for point in iterations(loops, symbols))


def random_loops(rng, first=0, most=3):
    return [Loop(first + n, rng.choice(SIZES)) for n in range(rng.randint(1, most))]


class Undefined(Exception):
    """A divisor is not positive, or a window is missed, so the value does not matter."""


def _defined(condition, value):
    if not condition:
        raise Undefined
    return value()


# Each operation as the algebra has it, and on plain integers.
BINARY = [(f, f) for f in (operator.add, operator.add, operator.sub)] + [(ranges.maximum, max)]
BY_SIZE = [
    (operator.mul, operator.mul),
    *[(floordiv, lambda a, n: _defined(n > 0, lambda: a // n))] * 2,
    *[(mod, lambda a, n: _defined(n > 0, lambda: a % n))] * 2,
    (ranges.ceildiv, lambda a, n: _defined(n > 0, lambda: -(-a // n))),
    (ranges.window, lambda a, n: _defined(0 <= a < n, lambda: a)),
]


def random_expression(rng, loops, depth=3):
    """An index, and a function that computes it with no simplification."""
    if depth == 0 or rng.random() < 0.15:
        leaves = [Index.of(rng.randint(-5, 7)), rng.choice([*SIZES, Z]), flatten(loops)]
        leaves += [loop.index for loop in loops] + [x.extent - 1 - x.index for x in loops]
        leaf = rng.choice(leaves)
        return leaf, lambda point: at(leaf, point)
    a, a_value = random_expression(rng, loops, depth - 1)
    if rng.random() < 0.45:
        b, b_value = random_expression(rng, loops, depth - 1)
        build, compute = rng.choice([*BINARY, (operator.mul, operator.mul)])
        return build(a, b), lambda point: compute(a_value(point), b_value(point))
    size = rng.choice(SIZES + [loop.extent for loop in loops] * 3)
    build, compute = rng.choice(BY_SIZE)
    return build(a, size), lambda point: compute(a_value(point), at(size, point))


def values_of(compute, where):
    for point in where:
        try:
            yield point, compute(point)
        except Undefined:
            continue


def random_address(rng, loops):
    """Mostly a view that strides could give, with gaps and flips; sometimes not injective."""
    step, terms = Index.of(rng.choice([1, 1, 1, 2, 3])), []
    for loop in rng.sample(loops, len(loops)):
        terms.append(step * rng.choice([loop.index] * 3 + [loop.extent - 1 - loop.index]))
        step *= rng.choice([loop.extent] * 5 + [loop.extent + 1, loop.extent * 2, *SIZES[:7:3]])
    return total(terms) + rng.choice([0, 0, 0, 1, 2, 5, S, T, S * T, step])


def test_simplification_keeps_values_and_bounds_hold():
    for rng in seeds(500):
        loops = random_loops(rng, most=2)
        index, compute = random_expression(rng, loops)
        known, size = bounds(index), rng.choice(SIZES)
        claims = [
            (nonnegative(index), lambda x, n: x >= 0),
            (nonnegative(index, [size]), lambda x, n: x >= 0 or n < 1),
            (less(index, size), lambda x, n: x < n),
            (within(index, size), lambda x, n: 0 <= x < n),
            (ranges.outside(index, size), lambda x, n: not 0 <= x < n),
        ]
        for point, value in values_of(compute, points(loops)):
            assert at(index, point) == value, (index, point)
            assert not known or at(known[0], point) <= value <= at(known[1], point), (index, point)
            for number, (proved, holds) in enumerate(claims):
                assert not proved or holds(value, at(size, point)), (number, index, size, point)


def test_substitution_keeps_values():
    for rng in seeds(300):
        old, new = random_loops(rng, most=2), random_loops(rng, rng.choice([0, 5]), most=2)
        index, compute = random_expression(rng, old)
        parts = {loop: random_expression(rng, new, depth=1) for loop in old}
        result = substitute(index, {loop: part for loop, (part, _) in parts.items()})

        def composed(point, parts=parts, compute=compute):
            values = {loop: value(point) for loop, (_, value) in parts.items()}
            in_range = all(0 <= x < at(loop.extent, point) for loop, x in values.items())
            return _defined(in_range, lambda: compute(point | values))

        for point, value in values_of(composed, points(new)):
            assert at(result, point) == value, (index, parts, point)


def test_division_of_polynomials_is_exact():
    for rng in seeds(300):
        a, b, c = (rng.choice(SIZES) * rng.randint(-3, 3) + rng.choice(SIZES) for _ in range(3))
        assert b == ZERO or ranges.exact_quotient(a * b, b) == a
        assert (found := ranges.exact_quotient(a * b + c, b)) is None or found * b == a * b + c
        address, (old, new) = random_address(rng, random_loops(rng)), rng.sample([1, 2, 4, 8], 2)
        assert (found := rescale(address, old, new)) is None or found * new == address * old


def test_disjoint_and_apart_are_sound():
    proved = 0
    for rng in seeds(900):
        loops = random_loops(rng, most=2)
        others = rng.choice([loops, random_loops(rng, most=2)])
        a, b = random_address(rng, loops), random_address(rng, others)
        if rng.random() < 0.4:
            others, b = loops, a + rng.choice(SIZES)
        compute = lambda point, b=b: at(b, point)  # noqa: E731
        if rng.random() < 0.3:
            b, compute = random_expression(rng, others)
        a_bytes, b_bytes = rng.choice([(1, 1)] * 4 + [(2, 1), (1, 4), (4, 2)])
        if apart(a, a_bytes, b, b_bytes):
            proved += 1
            for symbols in sizes():
                first = {at(a, point) for point in iterations(loops, symbols)}
                second = {x for _, x in values_of(compute, iterations(others, symbols))}
                assert not byte_set(first, a_bytes) & byte_set(second, b_bytes), (a, b, symbols)
    assert proved > 100


def byte_set(addresses, size):
    return {address * size + n for address in addresses for n in range(size)}


def test_injective_is_sound():
    proved = 0
    for rng in seeds(400):
        loops = random_loops(rng)
        address = random_address(rng, loops)
        if rng.random() < 0.3:
            address += random_expression(rng, loops, depth=1)[0]
        if injective(address, loops):
            proved += 1
            for symbols in sizes():
                found = [at(address, point) for point in iterations(loops, symbols)]
                assert len(set(found)) == len(found), (address, symbols)
    assert proved > 100


def test_invert_finds_the_iteration_exactly_where_there_is_one():
    solved = 0
    for rng in seeds(500):
        loops = random_loops(rng)
        others = rng.choice([loops, random_loops(rng, most=2)])
        address, target = random_address(rng, loops), random_address(rng, others)
        if rng.random() < 0.2:  # unrelated addresses are seldom solved
            flipped = rng.choice(others := loops)
            target = substitute(address, {flipped: flipped.extent - 1 - flipped.index})
        compute = lambda point, target=target: at(target, point)  # noqa: E731
        if rng.random() < 0.3:
            target, compute = random_expression(rng, others, depth=2)
        if address.loops != set(loops) or (found := invert(address, target)) is None:
            continue
        solved += solve(address, target) is not None
        for symbols in sizes():
            table = {at(address, point): point for point in iterations(loops, symbols)}
            for point, wanted in values_of(compute, iterations(others, symbols)):
                exists = all(0 <= at(x, point) < at(n, point) for x, n in found.conditions)
                assert exists == (wanted in table), (address, target, point)
                for loop in loops if exists else ():
                    assert at(found.loops[loop], point) == table[wanted][loop], (address, target)
    assert solved > 20


def random_layout(rng):
    loops = [Loop(n, rng.choice([*SIZES[:11], ZERO])) for n in range(rng.randint(1, 3))]
    step, strides = Index.of(rng.choice([1, 1, 2])), {}
    for loop in rng.sample(loops, len(loops)):
        strides[loop] = rng.choice([step] * 6 + [ZERO, ONE, T])
        step *= loop.extent + rng.choice([0, 0, 0, 1])
    shape, offset = tuple(loop.extent for loop in loops), Index.of(rng.choice([0, 0, 1, 8, S]))
    dtype = rng.choice([F32, F32, DTYPES["f16"]])
    return Layout(dtype, shape, tuple(strides[loop] for loop in loops), offset)


def elements(layout, symbols):
    steps, start = [at(k, symbols) for k in layout.strides], at(layout.offset, symbols)
    positions = itertools.product(*(range(at(n, symbols)) for n in layout.shape))
    return [start + sum(map(operator.mul, position, steps)) for position in positions]


def test_layout_properties_are_sound():
    for rng in seeds(400):
        layout, other = random_layout(rng), random_layout(rng)
        for symbols in sizes():
            own, start = elements(layout, symbols), at(layout.offset, symbols)
            dense, case = list(range(start, start + len(own))), (str(layout), str(other), symbols)
            assert not own or at(layout.span, symbols) == max(own) + 1, case
            assert not layout.is_contiguous or own == dense, case
            assert not layout.is_injective or len(set(own)) == len(own), case
            assert not layout.is_dense or sorted(own) == dense, case
            assert sorted(elements(layout.packed(), symbols)) == list(range(len(own))), case
            if layout.repeats and not layout.symbols:
                assert len(set(own)) < len(own), case
            if layout.apart_from(other):
                theirs = byte_set(elements(other, symbols), other.dtype.bytes)
                assert not byte_set(own, layout.dtype.bytes) & theirs, case


@pytest.mark.parametrize(("m", "n"), [(Index.of(6), Index.of(8)), (S, Index.of(8)), (S, T)])
def test_common_cases_are_proved(m, n):
    row, column, flat = Loop(0, m), Loop(1, n), Loop(2, m * n)
    i, j, loops = row.index, column.index, [row, column]
    assert unflatten(i * n + j, [m, n]) == [i, j]
    coordinates = dict(zip(loops, unflatten(flat.index, [m, n]), strict=True))
    assert substitute(i * n + j, coordinates) == flat.index
    assert all(within(x, loop.extent) for loop, x in coordinates.items())

    assert injective(i * n + j, loops) and injective(j * m + i, loops)
    assert injective(i * (n + 3) + n - 1 - j, loops)
    assert not injective(i + j, loops) and not injective(j, loops)

    assert disjoint(i * n + j, m * n + i * n + j)  # two blocks of rows
    assert disjoint(i * 2 * n + j, i * 2 * n + n + j)  # two halves of each row
    assert disjoint(2 * (i * n + j), 2 * (i * n + j) + 1)  # even and odd elements
    assert apart(2 * j, 4, 4 * j + 2, 2)
    assert not disjoint(j, j + 1)

    assert solve(i * n + j, i * n + n - 1 - j) == {row: i, column: n - 1 - j}
    assert solve(flat.index, j * m + i) == {flat: j * m + i}
    assert solve(i * n + j, flat.index) == coordinates
    assert solve(i * n + j, i * n + mod(j + 1, n)) == {row: i, column: mod(j + 1, n)}
    assert solve(j, j + 1) is None

    transposed = Layout(F32, (m, n), (ONE, m))
    assert transposed.is_dense and not transposed.is_contiguous
    assert Layout(F32, (m, n), (ONE * 2, m * 2), n).packed() == transposed


def test_a_store_that_may_be_empty_is_not_taken_to_reach_an_address():
    rows, columns, target = Loop(0, Index.of(3)), Loop(1, S), Loop(0, Index.of(2))
    found = invert(rows.index * S + columns.index, target.index)
    point = {Symbol("s0"): 0, target: 1}
    assert not all(0 <= at(x, point) < at(n, point) for x, n in found.conditions)
