"""Loop nests against brute force: rewrites keep their meaning, and plans are free of races.

IRSCHED_PROPERTY_ROUNDS multiplies the number of random cases.
"""

import itertools
import math
import operator
import os
import random
from collections import Counter

import pytest

from irsched.dialects.addresses import count, flatten, unflatten
from irsched.dialects.dtypes import I32, I64
from irsched.dialects.index import Index, Lookup, Loop, Window, evaluate, symbol, total
from irsched.dialects.nest import Nest, Store, normalised, unrolled
from irsched.dialects.races import MAX_HELD, Plan, Race, find_race, plan
from irsched.dialects.ranges import floordiv, mod, window
from irsched.dialects.scalar import apply, cast, const, inside, load, lookup, of_index, where

ROUNDS = int(os.environ.get("IRSCHED_PROPERTY_ROUNDS", "1"))
S = symbol("s0")
X, Y, INDICES = range(3)  # the buffers
ARITHMETIC = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "le", "lt")},
    **{"maximum": max, "minimum": min, "where": lambda c, a, b: a if c else b},
}
REDUCE = {
    "sum": sum,
    "prod": math.prod,
    "amax": lambda terms: max(terms, default=-(2**63)),
    "amin": lambda terms: min(terms, default=2**63 - 1),
}


def initial(buffer, address):
    noise = hash((buffer, address * 7919)) % 1009
    return noise % 3 if buffer == INDICES else noise


class Machine:
    """Runs nests on unbounded integers. `memory` has what has been stored."""

    def __init__(self, size):
        self.symbols, self.memory = {S.atom: size}, {}

    def over(self, loops, point):
        extents = (range(self.index(loop.extent, point)) for loop in loops)
        return [point | dict(zip(loops, x, strict=True)) for x in itertools.product(*extents)]

    def index(self, index, point):
        def value_of(atom):
            return self.value(atom.data, point) if isinstance(atom, Lookup) else point[atom]

        return evaluate(index, value_of)

    def read(self, buffer, address):
        return self.memory.get((buffer, address), initial(buffer, address))

    def inside(self, index, extent, point):
        return 0 <= self.index(index, point) < self.index(extent, point)

    def value(self, value, point):
        if value.key in point:
            return point[value.key]
        match value.op:
            case "const":
                return value.number
            case "index":
                return self.index(value.address, point)
            case "inside":
                return self.inside(*value.indices, point)
            case "load":
                windows = [x for x in value.address.nested_atoms if isinstance(x, Window)]
                live = all(self.inside(*x.operands, point) for x in windows)
                return self.read(value.buffer, self.index(value.address, point)) if live else 0
        return ARITHMETIC[value.op](*(self.value(arg, point) for arg in value.args))

    def begin(self, nest, row):
        """Computes what a row's columns share."""
        for value in nest.values:
            if value.op in REDUCE:
                terms = [self.value(value.args[0], at) for at in self.over(nest.columns, row)]
                row[value.key] = REDUCE[value.op](terms)
            elif not value.per_column:
                row[value.key] = self.value(value, row)

    def writes(self, stores, points):
        return [
            (store, self.index(store.address, point), self.value(store.value, point))
            for point in points
            for store in stores
        ]

    def commit(self, writes):
        for store, address, value in writes:
            old = [self.read(store.buffer, address)]
            combined = REDUCE[store.atomic]([*old, value]) if store.atomic else value
            self.memory[store.buffer, address] = combined

    def steps(self, nest, row):
        """A row's stores with their iterations: column by column, then those made once."""
        by_column = [store for store in nest.stores if store.per_column]
        once = [store for store in nest.stores if not store.per_column]
        return [(by_column, [at]) for at in self.over(nest.columns, row)], (once, [row])


def meaning(nests, size):
    """Memory after all loads and then all stores, or None if two plain stores disagree."""
    machine, writes = Machine(size), []
    for nest in nests:
        for row in machine.over(nest.rows, machine.symbols):
            machine.begin(nest, row)
            columns, last = machine.steps(nest, row)
            writes += [write for step in (*columns, last) for write in machine.writes(*step)]
    kinds = {(s.buffer, address, s.atomic or value) for s, address, value in writes}
    if len(kinds) > len({kind[:2] for kind in kinds}):
        return None
    machine.commit(writes)
    return machine.memory


def executed(plans, size, rng):
    """Memory after running rows in a random order, keeping no promise that a plan does not ask."""
    machine = Machine(size)
    rows = [(x, row) for x in plans for row in machine.over(x.nest.rows, machine.symbols)]
    rng.shuffle(rows)
    for chosen, row in rows:
        if chosen.guard and not machine.value(chosen.guard, row):
            continue
        machine.begin(chosen.nest, row)
        columns, last = machine.steps(chosen.nest, row)
        rng.shuffle(columns)
        for steps in [[*columns, last]] if chosen.hold else [[x] for x in (*columns, last)]:
            writes = [write for step in steps for write in machine.writes(*step)]
            machine.commit(rng.sample(writes, len(writes)))
    return machine.memory


def random_nest(rng):
    extents = [Index.of(rng.choice([2, 2, 3, 4, 5, S, S, S * 2])) for _ in range(rng.randint(1, 3))]
    inner = rng.choice([0, 0, 1, 1, 2]) if len(extents) > 1 else rng.random() < 0.2
    loops = [Loop(n, x, n >= len(extents) - inner) for n, x in enumerate(extents)]
    rows, columns = ([x for x in loops if x.inner == kind] for kind in (False, True))
    order, gap = rng.sample(loops, len(loops)), rng.choice([1, 1, 1, 2])
    strides = {loop: count(order[n + 1 :]) * gap for n, loop in enumerate(order)}

    def address(over, changes=None):
        position = {x: x.index for x in over} | (changes or {})
        return total(at * strides[loop] for loop, at in position.items())

    def moved(loop, over):
        i, n, other = loop.index, loop.extent, rng.choice(over)
        same_length = other.index if other.extent == n else i
        choices = [n - 1 - i] * 3 + [mod(i + 1, n), mod(i + floordiv(n, 2), n), same_length]
        return rng.choice([*choices, Index.of(0), floordiv(i, 2), i + 1, i + n, indirect(over)])

    def indirect(over):
        return lookup(load(INDICES, I64, flatten(over)), Index.of(3))

    def loaded(over):
        buffer, kind = rng.choice([X, X, X, Y]), rng.random()
        if not over or kind < 0.2:
            return load(buffer, I64, address(over) + rng.choice([0, 0, 1, count(loops) * gap]))
        a, b = rng.choice(over), rng.choice(over)
        if kind < 0.3:
            shifted = a.index + rng.choice([-1, 1])
            value = load(buffer, I64, address(over, {a: window(shifted, a.extent)}))
            return where(inside(shifted, a.extent), value, const(7, I64))
        if kind < 0.45 and a.extent == b.extent:
            return load(buffer, I64, address(over, {a: b.index, b: a.index}))
        if kind < 0.55:
            reshaped = unflatten(flatten(over), [x.extent for x in reversed(over)])
            return load(buffer, I64, address(over, dict(zip(over[::-1], reshaped, strict=True))))
        changed = rng.sample(over, rng.randint(1, len(over)))
        return load(buffer, I64, address(over, {x: moved(x, over) for x in changed}))

    def value(over, depth=1):
        kind = rng.random()
        if kind < 0.35 and columns and depth >= 0:
            reduced = apply(rng.choice(["sum", "sum", "amax", "amin"]), value(loops, depth - 1))
            return reduced + loaded(over)
        if kind < 0.5 and depth > 0:
            return value(over, depth - 1) * 3 - value(rng.choice([over, rows]), depth - 1)
        return loaded(over) + (of_index(flatten(over)) if kind > 0.8 else 1)

    def store(buffer):
        over, kind = rng.choice([loops, loops, rows]), rng.random()
        if kind < 0.1 and over:
            target = address(over, {rng.choice(over): indirect(over)})
            return Store(buffer, target, value(over), rng.choice(["sum", "amax", None]))
        if kind < 0.15 and over:
            loop = rng.choice(over)
            return Store(buffer, address(over, {loop: moved(loop, over)}), value(over))
        return Store(buffer, address(over) + rng.choice([0] * 5 + [1]), value(over))

    return Nest(rows, columns, [store(x) for x in [X, *rng.choice([[], [], [], [Y], [X]])]])


def cases(number):
    for seed in range(number * ROUNDS):
        rng = random.Random(seed)
        nest = random_nest(rng)
        yield rng, nest, (0, 1, 2, 3) if nest.symbols else (0,)


def test_normalising_and_unrolling_keep_the_meaning():
    for _, nest, sizes in cases(250):
        # Unrolling a column would make an atomic store happen once a row, so the backend does not.
        repeats = any(store.atomic and store.per_column for store in nest.stores)
        fixed = [x for x in nest.loops if x.extent.value and not (x.inner and repeats)]
        forms = [normalised(nest), *(unrolled(nest, loop) for loop in fixed)]
        for size in sizes:
            if (wanted := meaning([nest], size)) is not None:
                for number, form in enumerate(forms):
                    assert meaning([form], size) == wanted, (number, nest, size)


def test_planned_nests_give_the_same_result_in_any_order():
    kinds = Counter()
    for rng, original, sizes in cases(700):
        nest = rng.choice([original, normalised(original)])
        if isinstance(chosen := plan(nest), Race):
            continue
        paired = len(chosen.nest.stores) > len(nest.stores)
        kinds["guarded" if chosen.guard else "paired" if paired else chosen.hold] += 1
        for size in sizes:
            wanted = meaning([nest], size)
            assert wanted is not None or any(s.address.lookups for s in nest.stores), nest
            for _ in range(2 * (wanted is not None)):
                assert executed([chosen], size, rng) == wanted, (nest, size)
    assert len(kinds) == 4, kinds


def test_nests_of_one_kernel_may_interleave():
    accepted = 0
    for rng, first, _ in cases(700):
        second = random_nest(rng)
        if rng.random() < 0.5:
            second = second.with_stores([Store(Y, s.address, s.value) for s in second.stores[:1]])
        if rng.random() < 0.5:
            first = first.with_stores([Store(X, first.stores[0].address - 500, const(1, I64))])
        if not find_race([first, second]):
            accepted += 1
            for size in (0, 1, 3):
                if (wanted := meaning([first, second], size)) is not None:
                    assert executed([plan(first), plan(second)], size, rng) == wanted
    assert accepted > 20


def _known(n):
    """Nests over `n` by `n` elements, each with whether it has a form that is free of races."""
    row, other, column = Loop(0, n), Loop(1, n), Loop(0, n, inner=True)
    i, j, r = row.index, other.index, column.index
    found = lookup(load(INDICES, I64, i), n)

    def x(address):
        return load(X, I64, address)

    def nest(loops, *stores):
        rows, columns = ([x for x in loops if x.inner == kind] for kind in (False, True))
        return Nest(rows, columns, [Store(X, *store) for store in stores])

    total = apply("sum", x(i * n + r))
    return {
        "in place": (True, nest([row], (i, x(i) + 1))),
        "another slice": (True, nest([row], (i, x(i + n)))),
        "the other parity": (True, nest([row], (2 * i, x(2 * i + 1)))),
        "flip": (True, nest([row], (i, x(n - 1 - i)))),
        "transpose": (True, nest([row, other], (i * n + j, x(j * n + i)))),
        "softmax": (True, nest([row, column], (i * n + r, x(i * n + r) - total))),
        "scatter add": (True, nest([row], (found, load(Y, I64, i), "sum"))),
        "shift": (False, nest([row], (i, x(i + 1)))),
        "roll": (False, nest([row], (i, x(mod(i + 1, n))))),
        "broadcast of the first": (False, nest([row], (i, x(i) - x(Index.of(0))))),
        "sum of loops": (False, nest([row, other], (i + j, of_index(i)))),
        "overlapping stores": (False, nest([row], (i, of_index(i)), (i + 1, of_index(i)))),
        "gather from itself": (False, nest([row], (i, x(found)))),
        "scatter of itself": (False, nest([row], (found, x(found) + 1))),
        "atomic and plain": (False, nest([row], (found, of_index(i), "sum"), (i, of_index(i)))),
        "column sums into a row": (False, nest([row, column], (i, total))),
        "another width": (False, nest([row], (i, cast(load(X, I32, i), I64)))),
    }  # fmt: skip


@pytest.mark.parametrize("size", [Index.of(2 * MAX_HELD), S], ids=["large", "symbolic"])
@pytest.mark.parametrize("name", _known(S))
def test_known_nests(name, size):
    safe, nest = _known(size)[name]
    assert isinstance(plan(nest), Plan if safe else Race)
