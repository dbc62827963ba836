"""Ways to make one loop nest out of two. Both number their buffers alike.

`first` runs before `second`, so the loads of `second` see its stores. A result has the meaning of
the two together; whether it is free of races is a separate question.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, reduce
from operator import and_

from irsched.dialects.addresses import (
    Preimage,
    apart,
    count,
    flatten,
    invert,
    nesting,
    solve,
    unflatten,
)
from irsched.dialects.dtypes import BOOL
from irsched.dialects.index import ZERO, Index, Loop, Window
from irsched.dialects.nest import Access, Nest, Store, normalised
from irsched.dialects.ranges import CACHED
from irsched.dialects.scalar import (
    REDUCTIONS,
    Rewrite,
    Scalar,
    const,
    inside,
    looked_up,
    walk,
    where,
)
from irsched.passes.column_sums import fills

MAX_LINKS = 4  # shared accesses tried as a way to line two nests up


class _Unforwardable(Exception):
    pass


def _overlaps(a: Access, b: Access) -> bool:
    return a.buffer == b.buffer and not apart(a.address, a.dtype.bytes, b.address, b.dtype.bytes)


def _exists(found: Preimage) -> Scalar:
    return reduce(and_, (inside(*pair) for pair in found.conditions), const(True, BOOL))


def _value_at(store: Store, address: Index) -> tuple[Scalar, Scalar]:
    """Whether the store reaches an address, and what it puts there."""
    found, needed = invert(store.address, address), walk([store.value])
    if found is None or any(value.op in REDUCTIONS for value in needed):
        raise _Unforwardable
    value = Rewrite(found.loops)(store.value)
    lookups = {atom for x in walk([value]) for index in x.indices for atom in index.lookups}
    # The reader's own are checked in all its lanes anyway.
    indices = walk(looked_up([atom.index for atom in lookups.difference(address.lookups)]))
    # In lanes that are masked off, an index would be computed from nothing and fail its check.
    atoms = (atom for x in indices for index in x.indices for atom in index.nested_atoms)
    may_be_empty = any(at == ZERO for at, _ in found.conditions)
    if (indices and may_be_empty) or any(isinstance(atom, Window) for atom in atoms):
        raise _Unforwardable
    return _exists(found), value


def _forward(
    stores: Sequence[Store], second: Nest, blank: frozenset[int], aligned: bool
) -> list[Store]:
    """The stores of `second`, computed from memory as it was before `stores`.

    Buffers in `blank` held nothing then. With `aligned`, both run over the same loops.
    """

    def seen(load: Scalar) -> Scalar:
        value = None if load.buffer in blank else load
        for store in stores:
            if _overlaps(store, load):
                if not store.direct or store.dtype is not load.dtype:
                    raise _Unforwardable
                if aligned and store.address == load.address:
                    return store.value
                reached, stored = _value_at(store, load.address)
                value = stored if value is None else where(reached, stored, value)
        return value or load

    rewrite = Rewrite({}, seen)
    return [store.rewritten(rewrite) for store in second.stores]


def covers(later: Store, earlier: Store) -> bool:
    return (
        later.direct
        and (later.buffer, later.dtype.bytes) == (earlier.buffer, earlier.dtype.bytes)
        and solve(later.address, earlier.address) is not None
    )


@lru_cache(maxsize=CACHED)
def inlined(first: Nest, second: Nest, blank: frozenset[int]) -> Nest | None:
    """`second`, computing for itself what it needs of `first`. None of those stores is made."""
    try:
        return normalised(second.with_stores(_forward(first.stores, second, blank, aligned=False)))
    except _Unforwardable:
        return None


@lru_cache(maxsize=CACHED)
def patched(first: Nest, second: Nest, blank: frozenset[int]) -> Nest | None:
    """`first`, storing instead what `second` would overwrite a part of its stores with."""
    stores = list(first.stores)
    try:
        for patch in _forward(first.stores, second, blank, aligned=False):
            under = [n for n, store in enumerate(stores) if _overlaps(store, patch)]
            if len(under) != 1 or not patch.direct or not covers(store := stores[under[0]], patch):
                return None
            if store.dtype is not patch.dtype:
                return None
            reached, value = _value_at(patch, store.address)
            stores[under[0]] = replace(store, value=where(reached, value, store.value))
    except _Unforwardable:
        return None
    return normalised(first.with_stores(stores))


def _lined_up(host: Nest, guest: Nest, at_host: Index, at_guest: Index) -> list[Store] | None:
    """The guest's stores over the host's loops, such that the two addresses are equal."""
    if (at_host, host.loops) == (at_guest, guest.loops):
        return list(guest.stores)
    if padding := next((x for x in at_host.atoms if isinstance(x, Window)), None):
        return _padded(host, guest, padding, at_host, at_guest)
    if nesting(at_host) is None or (loops := solve(at_guest, at_host)) is None:
        return None
    host_rest = [loop for loop in host.loops if loop not in at_host.loops]
    guest_rest = [loop for loop in guest.loops if loop not in at_guest.loops]
    once_a_row = not guest_rest and not guest.columns and tuple(host_rest) == host.columns
    if count(guest.loops) != count(host.rows if once_a_row else host.loops):
        return None
    if not once_a_row and count(host_rest) != count(guest_rest):
        return None
    extents = [loop.extent for loop in guest_rest]
    mapping: dict[Loop, Index] = loops | dict(
        zip(guest_rest, unflatten(flatten(host_rest), extents), strict=True)
    )
    if guest.columns and (
        count(guest.columns) != count(host.columns)
        or any(x.inner != loop.inner for loop, index in mapping.items() for x in index.loops)
    ):
        return None
    rewrite = Rewrite(mapping)
    stores = [store.rewritten(rewrite) for store in guest.stores]
    for old, new in zip(guest.stores, stores, strict=True):
        if old.atomic and count(guest.loops_of(old)) != count(host.loops_of(new)):
            return None
    return stores


def _padded(
    host: Nest, guest: Nest, padding: Window, at_host: Index, at_guest: Index
) -> list[Store] | None:
    """For a host whose chunks run past the end. There, the guest's stores are masked too."""
    flat, total = padding.operands
    pair = sorted(flat.loops, key=lambda loop: loop.inner)
    if guest.columns or any(index.lookups for index in guest.indices):
        return None
    if [loop.inner for loop in pair] != [False, True]:
        return None
    if flat != flatten(pair) or not fills(pair[0].extent, pair[1].extent, total):
        return None
    whole = Loop(max(loop.axis for loop in host.loops) + 1, total, inner=True)
    rest = [loop for loop in host.loops if loop not in pair]
    at = at_host.expand(lambda atom: (whole if atom == padding else atom).index)
    if not at.loops.isdisjoint(pair):
        return None
    stores = _lined_up(Nest([*rest, whole], (), ()), guest, at, at_guest)
    masked = [store.rewritten(Rewrite({whole: padding.index})) for store in stores or ()]
    return masked if all(x.direct and padding in x.address.atoms for x in masked) else None


def _links(first: Nest, second: Nest) -> list[tuple[Index, Index]]:
    """Pairs of addresses in one buffer: what is stored first, then those over more loops."""
    pairs = [
        (a, b)
        for a in first.accesses
        for b in second.accesses
        if a.buffer == b.buffer and not (a.address.lookups or b.address.lookups)
        if (a.address.varies or isinstance(a, Store)) and _overlaps(a, b)
    ]
    pairs.sort(key=lambda pair: (not isinstance(pair[0], Store), -len(pair[0].address.loops)))
    return list(dict.fromkeys((a.address, b.address) for a, b in pairs))[:MAX_LINKS]


def _side_by_side(first: Nest, second: Nest) -> Iterator[Nest]:
    """Nests with the stores of both, unchanged in meaning and in order, over shared loops."""
    for at_first, at_second in _links(first, second):
        if second.columns and not first.columns:
            if stores := _lined_up(second, first, at_second, at_first):
                yield normalised(second.with_stores([*stores, *second.stores]))
        elif stores := _lined_up(first, second, at_first, at_second):
            yield normalised(first.with_stores([*first.stores, *stores]))


@lru_cache(maxsize=CACHED)
def joined(
    first: Nest, second: Nest, blank: frozenset[int], dead: frozenset[int]
) -> tuple[Nest, ...]:
    """The ways to do both in one pass. What `first` stores to the buffers `dead` is left out."""
    found = []
    for both in _side_by_side(first, second):
        earlier, rest = both.stores[: len(first.stores)], both.stores[len(first.stores) :]
        try:
            later = _forward(earlier, both.with_stores(rest), blank, aligned=True)
        except _Unforwardable:
            continue
        kept = [s for s in earlier if s.buffer not in dead and not any(covers(x, s) for x in later)]
        found.append(normalised(both.with_stores([*kept, *later])))
    return tuple(found)
