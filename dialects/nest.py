"""Loop nests, the bodies of kernels.

A nest's meaning needs no order: every load sees memory as it was before the kernel, and then all
stores happen. `races` decides whether a GPU can keep that promise.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial, reduce
from itertools import pairwise

from irsched.dialects.addresses import count, flatten, nesting
from irsched.dialects.dtypes import DType
from irsched.dialects.index import (
    ONE,
    ZERO,
    Atom,
    FloorDiv,
    Index,
    Keyed,
    Loop,
    Mod,
    Symbol,
    Window,
)
from irsched.dialects.ranges import CACHED, exact_quotient, within
from irsched.dialects.scalar import REDUCTIONS, Rewrite, Scalar, apply, load, looked_up, walk

ATOMICS = ("sum", "amax", "amin")
MAX_MATMULS = 4  # in one nest, which shares a program's shared memory among them
COMBINERS = {"sum": "add", "prod": "mul", "amax": "maximum", "amin": "minimum"}


@dataclass(frozen=True)
class Store:
    buffer: int
    address: Index
    value: Scalar
    atomic: str | None = None  # combines with what is there, by one of ATOMICS

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def per_column(self) -> bool:
        """Whether it happens for each column, or once for each row."""
        return self.value.per_column or any(loop.inner for loop in self.address.loops)

    @property
    def direct(self) -> bool:
        """Whether the address and the value say what is in memory afterwards."""
        return not self.atomic and not self.address.lookups

    def rewritten(self, rewrite: Rewrite) -> Store:
        def kept(atom: Atom) -> Index:
            """A load may drop a window that is never open, but a store must stay masked."""
            if not isinstance(atom, Window):
                return rewrite.index(atom.index)
            at, extent = map(rewrite.index, atom.operands)
            return at if within(at, extent) else Window(at, extent).index

        masked = any(isinstance(atom, Window) for atom in self.address.atoms)
        address = self.address.expand(kept) if masked else rewrite.index(self.address)
        return Store(self.buffer, address, rewrite(self.value), self.atomic)


Access = Scalar | Store  # a load or a store


class Nest(Keyed):
    """Stores made for every row. Reductions among their values run over all the columns."""

    def __init__(
        self, rows: Sequence[Loop], columns: Sequence[Loop], stores: Sequence[Store]
    ) -> None:
        self.rows, self.columns, self.stores = tuple(rows), tuple(columns), tuple(stores)
        spelled = [f"{s.buffer} {s.address.key} {s.value.key} {s.atomic}" for s in stores]
        self.key = f"{self.rows} {self.columns} {spelled}"

    @property
    def loops(self) -> tuple[Loop, ...]:
        return self.rows + self.columns

    @cached_property
    def values(self) -> list[Scalar]:
        return walk(x for s in self.stores for x in (*looked_up([s.address]), s.value))

    @cached_property
    def loads(self) -> list[Scalar]:
        return [value for value in self.values if value.op == "load"]

    @cached_property
    def reductions(self) -> list[Scalar]:
        return [value for value in self.values if value.op in REDUCTIONS]

    @cached_property
    def multiplies(self) -> bool:
        """Whether it has a matmul in it."""
        return any(x.args[0].op == "product" for x in self.reductions)

    @cached_property
    def accesses(self) -> list[Access]:
        return [*self.loads, *self.stores]

    @cached_property
    def indices(self) -> list[Index]:
        """Every index expression, and every operand inside one."""
        outer = [x for value in self.values for x in value.indices]
        outer += [store.address for store in self.stores]
        inner = [x for index in outer for atom in index.nested_atoms for x in atom.operands]
        return [index for index in dict.fromkeys(outer + inner) if index.varies]

    @cached_property
    def written(self) -> frozenset[int]:
        return frozenset(store.buffer for store in self.stores)

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        parts = [x.symbols for s in self.stores for x in (s.address, s.value)]
        return frozenset().union(*parts, *(loop.symbols for loop in self.loops))

    def loops_of(self, access: Access) -> tuple[Loop, ...]:
        return self.loops if access.per_column else self.rows

    def traffic(self, access: Access) -> Index:
        """The bytes that an access moves, counting each address once."""
        loops = [loop for loop in self.loops if loop in access.address.loops]
        return count(loops) * access.dtype.bytes

    def with_stores(self, stores: Sequence[Store]) -> Nest:
        return Nest(self.rows, self.columns, stores)

    def substituted(
        self, rows: Sequence[Loop], columns: Sequence[Loop], loops: Mapping[Loop, Index]
    ) -> Nest:
        rewrite = Rewrite(loops)
        return Nest(rows, columns, [store.rewritten(rewrite) for store in self.stores])

    def regrouped(self, rows: Sequence[Loop], columns: Sequence[Loop]) -> Nest:
        """The same loops in another order or role, numbered afresh."""
        new_rows = [Loop(n, loop.extent) for n, loop in enumerate(rows)]
        new_columns = [Loop(n, loop.extent, inner=True) for n, loop in enumerate(columns)]
        if (tuple(new_rows), tuple(new_columns)) == (tuple(rows), tuple(columns)):
            return Nest(rows, columns, self.stores)
        renamed = zip([*rows, *columns], new_rows + new_columns, strict=True)
        return self.substituted(new_rows, new_columns, {old: new.index for old, new in renamed})

    def replacing(self, old: Sequence[Loop], new: Sequence[Loop], by: Sequence[Index]) -> Nest:
        """Puts the loops `new` in the place of the neighbours `old`, whose values are `by`."""
        at = self.loops.index(old[0])
        loops = [*self.loops[:at], *new, *self.loops[at + len(old) :]]
        rows, columns = [x for x in loops if not x.inner], [x for x in loops if x.inner]
        return self.substituted(rows, columns, dict(zip(old, by, strict=True)))

    def split(self, loop: Loop, outer: Index, inner: Index) -> Nest:
        axis = max(x.axis for x in self.loops) + 1
        high, low = Loop(axis, outer, loop.inner), Loop(axis + 1, inner, loop.inner)
        return self.replacing([loop], [high, low], [high.index * inner + low.index])


@lru_cache(maxsize=CACHED)
def renumbered(nest: Nest, buffers: tuple[tuple[int, int], ...]) -> Nest:
    """`buffers` pairs each old number with the new one."""
    new = dict(buffers)
    if all(old == number for old, number in buffers):
        return nest
    rewrite = Rewrite({}, lambda x: load(new[x.buffer], x.dtype, x.address))
    stores = [replace(s.rewritten(rewrite), buffer=new[s.buffer]) for s in nest.stores]
    return nest.with_stores(stores)


def renumber(nest: Nest, number: Callable[[int], int]) -> Nest:
    used = dict.fromkeys(access.buffer for access in nest.accesses)
    return renumbered(nest, tuple((old, number(old)) for old in used))


def fastest_loop(address: Index) -> Loop | None:
    """The loop along which an address is contiguous, if there is one."""
    for atom in address.atoms:
        if atom.varies and address.stride(atom).value in (1, -1):
            if isinstance(atom, Window | Mod):
                return fastest_loop(atom.operands[0])
            if isinstance(atom, Loop):
                return atom
    return None


def runs_along_rows(nest: Nest) -> bool:
    """Whether neighbouring rows, and not columns, are the neighbours in memory."""
    along = [fastest_loop(x.address) for x in nest.accesses if x.address.loops >= set(nest.loops)]
    return sum(1 if not loop.inner else -1 for loop in along if loop) > 0


def is_plain_matmul(nest: Nest) -> bool:
    """Whether its columns serve only a few sums of products of loads, which can be streamed."""
    terms = [x.args[0] for x in nest.reductions]
    return (
        0 < len(terms) <= MAX_MATMULS
        and all(x.op == "sum" and x.args[0].op == "product" for x in nest.reductions)
        and all(x.op == "load" and x.per_column and not x.inputs for y in terms for x in y.args)
        and not any(store.per_column for store in nest.stores)
    )


def column_totals(nest: Nest) -> list[Store]:
    """The stores with which many rows add to one number for each column."""
    sums = (x for x in nest.stores if x.atomic == "sum" and x.per_column and not x.address.lookups)
    return [
        x for x in sums if x.address.loops >= set(nest.columns) and x.dtype is x.dtype.arithmetic
    ]


def rows_per_total(nest: Nest) -> Index | None:
    """How many rows in a row add to the same addresses in all of `column_totals`."""
    found = {
        atom
        for store in column_totals(nest)
        for atom in store.address.atoms
        if not atom.loops.isdisjoint(nest.rows)
    }
    for n in range(1, len(nest.rows) + 1):
        outer, rest = nest.rows[:n], count(nest.rows[n:])
        if found == set(outer):
            return None if rest == ONE else rest
        match list(found):
            case [FloorDiv(operands=(whole, divisor))] if whole == flatten(outer):
                return divisor * rest
    return None


def unrolled(nest: Nest, loop: Loop) -> Nest:
    """Writes out every iteration of a loop whose extent is fixed."""
    rewrites = [Rewrite({loop: Index.of(at)}) for at in range(loop.extent.value or 0)]
    rows, columns = ([x for x in loops if x != loop] for loops in (nest.rows, nest.columns))
    for reduction in nest.reductions if loop.inner else ():
        terms = (rewrite(reduction.args[0]) for rewrite in rewrites)
        combined = reduce(partial(apply, COMBINERS[reduction.op]), terms)
        for rewrite in rewrites:
            rewrite.values[reduction.key] = apply(reduction.op, combined) if columns else combined
    repeats = [rewrites if s.per_column or not loop.inner else rewrites[:1] for s in nest.stores]
    stores = [s.rewritten(x) for s, each in zip(nest.stores, repeats, strict=True) for x in each]
    return Nest(rows, columns, stores)


def _splits(nest: Nest) -> Iterator[tuple[Loop, Index, Index]]:
    """Loops that are divided by a factor of their extent: as two loops, they need no division."""
    for index in nest.indices:
        for atom in index.atoms:
            if isinstance(atom, FloorDiv | Mod):
                dividend, divisor = atom.operands
                for loop in dividend.atoms:
                    if isinstance(loop, Loop) and (step := dividend.stride(loop)) != ZERO:
                        inner = exact_quotient(divisor, step if step.terms[0][1] > 0 else -step)
                        outer = inner and exact_quotient(loop.extent, inner)
                        if inner and outer and ONE not in (inner, outer):
                            yield loop, outer, inner


def _in_memory_order(nest: Nest, loops: tuple[Loop, ...]) -> Sequence[Loop]:
    """Outermost first, going by the first access that spans them all."""
    accesses: list[Access] = [*nest.stores, *nest.loads]
    spanning = [x for x in accesses if x.address.loops >= set(loops)]
    orders = (nesting(x.address) for x in spanning)
    order = next((order for order in orders if order), loops)
    return [loop for loop in order if loop in loops]


def _joinable(nest: Nest, outer: Loop, inner: Loop) -> bool:
    return outer.inner == inner.inner and all(
        index.stride(outer) == index.stride(inner) * inner.extent
        and not any(len(m) > 1 and (outer in m or inner in m) for m in index.linear)
        for index in nest.indices
    )


@lru_cache(maxsize=CACHED)
def normalised(nest: Nest) -> Nest:
    """The same work with the fewest loops and divisions, in the order of memory."""
    if nest.columns and not nest.reductions and all(s.per_column for s in nest.stores):
        nest = nest.regrouped(nest.loops, ())
    elif not nest.reductions and not any(store.per_column for store in nest.stores):
        nest = Nest(nest.rows, (), nest.stores)
    while found := next(_splits(nest), None):
        nest = nest.split(*found)
    if len(nest.loops) > 1:
        rows, columns = (_in_memory_order(nest, loops) for loops in (nest.rows, nest.columns))
        nest = Nest(rows, columns, nest.stores)
    while pair := next((p for p in pairwise(nest.loops) if _joinable(nest, *p)), None):
        joined = Loop(max(x.axis for x in nest.loops) + 1, count(pair), pair[0].inner)
        nest = nest.replacing(pair, [joined], [ZERO, joined.index])
    return nest.regrouped(nest.rows, nest.columns)
