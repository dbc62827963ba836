"""The race predicate: can a kernel keep its meaning while programs run in any order?

Fusion and the verifier ask whether it can, and the backend asks how. All a backend must promise is
that one program has all of a row, and stores only what it has finished loading.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations

from irsched.dialects.addresses import apart, count, flatten, injective, invert
from irsched.dialects.index import ZERO, Index, Loop
from irsched.dialects.nest import Access, Nest, Store, runs_along_rows
from irsched.dialects.ranges import CACHED, ceildiv, mod, substitute
from irsched.dialects.scalar import Rewrite, Scalar, apply, of_index

MAX_HELD = 16384  # columns that one program can keep in registers
MIN_RUN = 16  # rows that it needs too, where they are the neighbours in memory


@dataclass(frozen=True)
class Plan:
    """A form of a nest that is free of races."""

    nest: Nest
    hold: bool = False  # whole rows must be loaded before any column is stored
    guard: Scalar | None = None  # rows for which it is false must not run


@dataclass(frozen=True)
class Race:
    buffer: int
    reason: str


def conflict(a: Access, b: Access) -> bool:
    """Whether the order of two accesses to one buffer may matter."""
    stores = [access for access in (a, b) if isinstance(access, Store)]
    if len(stores) == 2 and stores[0].atomic and stores[0].atomic == stores[1].atomic:
        if a.dtype is b.dtype:
            return False
    return bool(stores) and not apart(a.address, a.dtype.bytes, b.address, b.dtype.bytes)


def _store_race(nest: Nest) -> Race | None:
    for store in nest.stores:
        # Where indices repeat, torch too leaves open which value stays.
        if store.direct and not injective(store.address, nest.loops_of(store)):
            return Race(store.buffer, "two iterations may store to one address")
    for a, b in combinations(nest.stores, 2):
        if a.buffer == b.buffer and conflict(a, b):
            return Race(a.buffer, "two stores may reach one address")
    return None


def _hazards(nest: Nest) -> Iterator[tuple[Scalar, Store]]:
    """Loads that may see what another iteration stores."""
    for store in nest.stores:
        for load in nest.loads:
            own = (load.address, load.dtype.bytes) == (store.address, store.dtype.bytes)
            if load.buffer == store.buffer and not (own and store.direct) and conflict(load, store):
                yield load, store


def _holding(nest: Nest, moved: set[Loop], whole_rows: bool) -> Plan | None:
    """Gives one program all the iterations that differ only in the loops `moved`."""
    if any(not loop.inner for loop in moved):
        if nest.columns or any(store.atomic for store in nest.stores):
            return None
        columns = [loop for loop in nest.rows if loop in moved]
        nest = nest.regrouped([loop for loop in nest.rows if loop not in moved], columns)
    elif not whole_rows:
        return Plan(nest)
    size, side_by_side = count(nest.columns).value, MIN_RUN if runs_along_rows(nest) else 1
    return Plan(nest, hold=True) if size is not None and size * side_by_side <= MAX_HELD else None


def _pairing(nest: Nest, partner: dict[Loop, Index]) -> Plan | None:
    """Where rows exchange values in pairs, one iteration does both."""
    moved = [loop for loop in nest.loops if partner.get(loop, loop.index) != loop.index]
    if any(loop.inner or partner[loop].lookups for loop in moved):
        return None
    if any(store.atomic for store in nest.stores):
        return None
    if any(not partner[loop].loops <= set(nest.rows) for loop in moved):
        return None
    if any(substitute(partner[loop], partner) != loop.index for loop in moved):
        return None
    mirror = Rewrite(partner)
    both = nest.with_stores([*nest.stores, *(store.rewritten(mirror) for store in nest.stores)])
    position = flatten(nest.rows)
    guard = apply("le", of_index(position), of_index(mirror.index(position)))
    first = moved[0]
    if partner[first] != first.extent - 1 - first.index:
        return Plan(both, guard=guard)
    half = Loop(first.axis, ceildiv(first.extent, 2))
    halved = both.replacing([first], [half], [half.index])
    if len(moved) == 1 or mod(first.extent, 2) == ZERO:
        return Plan(halved)
    return Plan(halved, guard=Rewrite({first: half.index})(guard))


@lru_cache(maxsize=CACHED)
def plan(nest: Nest) -> Plan | Race:
    if count(nest.rows) == ZERO:
        return Plan(nest)
    if race := _store_race(nest):
        return race
    hazards = list(_hazards(nest))
    if not hazards:
        return Plan(nest)
    storers = []  # for each hazard, the iteration that stores what this one loads
    for load, store in hazards:
        if not store.direct:
            return Race(store.buffer, "it loads what it scatters to, and indices may repeat")
        found = (
            invert(store.address, load.address) if load.dtype.bytes == store.dtype.bytes else None
        )
        if found is None:
            return Race(store.buffer, "it loads and stores one address in different widths")
        storers.append(found)
    moved = {loop for found in storers for loop, at in found.loops.items() if at != loop.index}
    whole_rows = any(load.per_column and store.per_column for load, store in hazards)
    safe = _holding(nest, moved, whole_rows)
    if not safe and all(found == storers[0] and not found.conditions for found in storers):
        safe = _pairing(nest, storers[0].loops)
    return safe or Race(hazards[0][1].buffer, "it loads what another iteration stores")


def race_between(nests: Sequence[Nest]) -> Race | None:
    """Nests run in different programs, so they may share nothing that one of them writes."""
    written = frozenset().union(*(nest.written for nest in nests))
    by_buffer: dict[int, list[tuple[int, Access]]] = defaultdict(list)
    for number, nest in enumerate(nests):
        for access in nest.accesses:
            if access.buffer in written:
                by_buffer[access.buffer].append((number, access))
    for buffer, accesses in by_buffer.items():
        for (m, a), (n, b) in combinations(accesses, 2):
            if m != n and conflict(a, b):
                return Race(buffer, "one loop nest stores where another loads or stores")
    return None


def find_race(nests: Sequence[Nest]) -> Race | None:
    for nest in nests:
        if isinstance(found := plan(nest), Race):
            return found
    return race_between(nests) if len(nests) > 1 else None
