"""Decides how a loop nest is spread over Triton programs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from irsched.dialects.addresses import count
from irsched.dialects.dtypes import DType
from irsched.dialects.index import ONE, Index, Loop, Symbol
from irsched.dialects.nest import (
    Access,
    Nest,
    Store,
    column_totals,
    fastest_loop,
    is_plain_matmul,
    normalised,
    rows_per_total,
    runs_along_rows,
    unrolled,
)
from irsched.dialects.races import Plan, plan
from irsched.dialects.ranges import ceildiv, mod, window
from irsched.dialects.scalar import Rewrite, Scalar, apply, identity, inside, where

MAX_UNROLLED, MAX_UNROLLED_VALUES = 8, 600
MIN_PIECE = 128
LIGHT = 30  # values in a nest that leave registers for twice the elements in a thread
STAGES = 4  # of a matmul's operands that are on their way at once


@dataclass(frozen=True)
class Machine:
    programs: int  # that keep it busy
    smallest: int  # elements in a block
    largest: int
    held: int  # columns of a reduction that are loaded only once
    shared_bytes: int = 96 << 10  # for one program; every GPU since Ampere has that much
    turns: float = math.inf  # of a loop over a row, at most

    def block(self, elements: int) -> int:
        return min(self.largest, max(self.smallest, _at_least(elements / self.programs)))


GPU = Machine(programs=512, smallest=128, largest=1024, held=16384)


def interpreter_machine(seed: int) -> Machine:
    """A few programs whatever the size, so that races show. Odd seeds loop over short rows too."""
    held = 4 if seed % 2 else GPU.held
    return Machine(programs=4, smallest=1, largest=65536, held=held, turns=16)


@dataclass(frozen=True)
class Run:
    """Loads, or stores, of neighbouring elements, which one wide access makes together."""

    buffer: int
    dtype: DType
    start: Index
    lanes: tuple[Access | None, ...]


def _runs(nest: Nest) -> tuple[Run, ...]:
    found: dict[tuple[int, DType, Index, int], dict[tuple[type, int], Access]] = {}
    for access in nest.accesses:
        address = access.address
        step = address.stride(nest.rows[-1]).value
        plain = all(isinstance(atom, Loop | Symbol) for atom in address.atoms)
        if plain and step and step in (2, 4, 8) and not getattr(access, "atomic", None):
            if (lane := mod(address.offset, step).value) is not None:
                key = (access.buffer, access.dtype, address - lane, step)
                found.setdefault(key, {})[type(access), lane] = access
    runs = []
    for (buffer, dtype, start, step), members in found.items():
        loads, stores = (tuple(members.get((x, n)) for n in range(step)) for x in (Scalar, Store))
        # A lane that nothing loads may be read all the same, if it is known to exist.
        exists = all(stores) or (loads[0] and loads[-1])
        runs += [Run(buffer, dtype, start, loads)] if exists and any(loads) else []
        runs += [Run(buffer, dtype, start, stores)] if all(stores) else []
    return tuple(runs)


@dataclass(frozen=True)
class Tiling:
    """A program has `block` values of the loops `outer`, and `width` of the loops `inner`.

    Columns stay within a program, which loops over them if it has to. Other inner loops are spread
    over programs.
    """

    nest: Nest
    guard: Scalar | None
    outer: tuple[Loop, ...]
    inner: tuple[Loop, ...]
    block: int
    width: int = 1
    warps: int = 4
    interleaved: bool = False

    @property
    def runs(self) -> tuple[Run, ...]:
        return _runs(self.nest) if self.interleaved else ()

    @property
    def inner_blocks(self) -> Index:
        return ceildiv(count(self.inner), self.width)

    @property
    def programs(self) -> Index:
        blocks = ceildiv(count(self.outer), self.block)
        return blocks if self.nest.columns else blocks * self.inner_blocks


@dataclass(frozen=True)
class MatmulTiling(Tiling):
    """The streamed operand runs along `outer` and the small one along `inner`.

    A program has one value of the loops `batch`, which they share, and `depth` columns at a time.
    """

    batch: tuple[Loop, ...] = ()
    depth: int = 16

    @property
    def programs(self) -> Index:
        return count(self.batch) * ceildiv(count(self.outer), self.block) * self.inner_blocks


@dataclass(frozen=True)
class ChunkTiling(Tiling):
    """A program loops over `length` whole rows, a block at a time, and keeps their totals."""

    length: Index = ONE
    stages: int = 1

    @property
    def programs(self) -> Index:
        return ceildiv(count(self.outer), self.length)


def _at_least(n: float) -> int:
    """The next power of two."""
    return 1 << max(0, int(n) - 1).bit_length()


def _warps(elements: int, each: int, least: int = 4) -> int:
    return max(least, min(16, elements // each))


def _cuts(nest: Nest) -> Iterator[tuple[Loop, int]]:
    """Loops that a cat divides into a few equal pieces, with the length of a piece."""
    for value in nest.values:
        if value.op == "inside" and len(value.address.loops) == 1:
            (loop,), length = value.address.loops, value.indices[1].value
            whole, start = loop.extent.value, (value.address - loop.index).value
            if whole and length and start is not None and whole % length == start % length == 0:
                if 1 < whole // length <= 4:
                    yield loop, length


def _can_unroll(nest: Nest, times: int) -> bool:
    per_column_atomics = any(store.atomic and store.per_column for store in nest.stores)
    return len(nest.values) * times <= MAX_UNROLLED_VALUES and not per_column_atomics


def _simplest_plan(nest: Nest) -> Plan:
    chosen = plan(nest)
    assert isinstance(chosen, Plan), chosen
    if cut := next(_cuts(nest), None):
        # One iteration for all the pieces needs no masks, and shares what the pieces load.
        loop, length = cut
        pieces = (loop.extent.value or 0) // length
        if _can_unroll(nest, pieces):
            split = nest if length == 1 else nest.split(loop, Index.of(pieces), Index.of(length))
            outer = split.loops[nest.loops.index(loop)]
            if isinstance(better := plan(normalised(unrolled(split, outer))), Plan):
                chosen = better
    nest, columns = chosen.nest, count(chosen.nest.columns).value
    if nest.columns and columns and columns <= MAX_UNROLLED and _can_unroll(nest, columns):
        for loop in nest.columns:
            nest = unrolled(nest, loop)
        return replace(chosen, nest=nest if chosen.guard else normalised(nest))
    return chosen


def _pointwise(
    nest: Nest, guard: Scalar | None, machine: Machine, estimate: Callable[[Index], int]
) -> Tiling:
    block = machine.block(estimate(count(nest.rows)))
    if (most := max(map([s.buffer for s in nest.stores].count, nest.written))) > 2:
        block = max(min(block, machine.smallest), 2 * block // _at_least(most))
    interleaved = bool(nest.rows and not guard and _runs(nest))
    if len(nest.rows) < 2 or interleaved:
        return Tiling(nest, guard, nest.rows, (), block, interleaved=interleaved)
    *rest, last = nest.rows
    length = estimate(last.extent)
    large = (x.address for x in nest.accesses if last in x.address.loops)
    across = [loop for loop in map(fastest_loop, large) if loop and loop != last]
    if across and min(length, estimate(across[0].extent)) >= 8:
        # A transpose: a square tile is contiguous both ways.
        width = min(_at_least(length), 64)
        outer = (*(loop for loop in rest if loop != across[0]), across[0])
        return Tiling(nest, guard, outer, (last,), max(1, 4 * block // width), width)
    width = min(block, _at_least(length))
    while width > 32 and -length % width > length // 8:
        width //= 2
    if length < 16 or -length % width > length // 8:
        return Tiling(nest, guard, nest.rows, (), block)
    return Tiling(nest, guard, tuple(rest), (last,), block // width, width)


def _in_pieces(nest: Nest, length: int) -> Nest:
    """Triton's tiles are powers of two. A row of another length is held as several of them."""
    (loop,), whole = nest.columns, nest.columns[0].extent
    piece, within = Loop(1, ceildiv(whole, length), True), Loop(0, Index.of(length), True)
    flat = piece.index * length + within.index
    rewrite = Rewrite({loop: window(flat, whole)})
    for x in nest.reductions:
        term = where(inside(flat, whole), rewrite(x.args[0]), identity(x.op, x.dtype))
        rewrite.values[x.key] = apply(x.op, term)
    stores = [store.rewritten(rewrite) for store in nest.stores]
    return unrolled(Nest(nest.rows, [piece, within], stores), piece)


def _held(tiling: Tiling) -> Tiling:
    """Of a tiling that has whole rows in registers, a form that wastes fewer of them."""
    nest, columns = tiling.nest, count(tiling.inner).value or 0
    length = tiling.width // (8 if 8 * columns <= 5 * tiling.width else 4)
    wasteful = length >= MIN_PIECE and tiling.width < 2 * columns <= 3 * tiling.width // 2
    plain = len(nest.columns) == 1 and not any(index.lookups for index in nest.indices)
    spread = all(x.direct or x in column_totals(nest) for x in nest.stores if x.per_column)
    if not (wasteful and plain and spread) or tiling.guard or runs_along_rows(nest):
        return tiling
    if len(nest.values) * columns > MAX_UNROLLED_VALUES * length:
        return tiling
    nest = _in_pieces(nest, length)
    warps = _warps(tiling.block * length, 256, least=min(2, length // MIN_PIECE))
    return replace(tiling, nest=nest, inner=nest.columns, width=length, warps=warps)


def _by_rows(chosen: Plan, machine: Machine, estimate: Callable[[Index], int]) -> Tiling:
    nest = chosen.nest
    rows, columns = estimate(count(nest.rows)), count(nest.columns)
    width = _at_least(estimate(columns))
    passes = len(nest.reductions) > 1 or any(store.per_column for store in nest.stores)
    held = machine.held if passes else machine.held // 2
    narrowest = _at_least(width / machine.turns)
    if runs_along_rows(nest):
        block = min(_at_least(rows / 16), 64 if rows >= 64 * machine.programs // 2 else 32)
        if chosen.hold:
            block = max(1, min(block, GPU.held // width))
        else:
            width = min(width, max(2, narrowest, held // 8 // block))
        warps = _warps(block * width, 256, least=2)
    else:
        looped = not chosen.hold and (columns.value is None or width > held)
        if looped:
            width = max(min(32, held), narrowest, min(width, held // 4))
        wanted = max(rows / machine.programs, machine.smallest * 4 / width)
        block = max(1, min(_at_least(wanted), _at_least(rows), 2 * machine.largest // width))
        # The fewer warps share a row, the less they have to exchange.
        light = len(nest.values) <= LIGHT and rows >= machine.programs
        if light and not (looped or nest.multiplies):
            warps = _warps(block * width, 1024, least=2)
        else:
            warps = _warps(block * width, 512)
    return Tiling(nest, chosen.guard, nest.rows, nest.columns, block, width, warps)


def _matmul(nest: Nest, machine: Machine, estimate: Callable[[Index], int]) -> Tiling | None:
    small, streamed = ({x.args[0].args[n] for x in nest.reductions} for n in (0, 1))
    few, many = (frozenset().union(*(x.loops for x in side)) for side in (small, streamed))
    outer = tuple(loop for loop in nest.rows if loop not in few)
    inner = tuple(loop for loop in nest.rows if loop in few - many)
    batch = tuple(loop for loop in nest.rows if loop in few & many)
    if not outer or not (inner or any(fastest_loop(x.address) in outer for x in streamed)):
        return None  # an ordinary reduction of rows reads as fast
    block, width = 64, max(16, min(64, _at_least(estimate(count(inner)))))
    fits = machine.shared_bytes // (STAGES * 2 * (block * len(streamed) + width * len(small)))
    depth = max(16, min(_at_least(fits + 1) // 2, _at_least(estimate(count(nest.columns)))))
    inner = inner or (Loop(len(nest.loops), ONE),)
    return MatmulTiling(nest, None, outer, inner, block, width, batch=batch, depth=depth)


def _by_chunks(
    nest: Nest, length: Index, machine: Machine, estimate: Callable[[Index], int]
) -> Tiling:
    width = _at_least(estimate(count(nest.columns)))
    block = max(1, min(2048 // width, _at_least(estimate(length))))
    warps = _warps(block * width, 512)
    tiling = _held(
        ChunkTiling(nest, None, nest.rows, nest.columns, block, width, warps, length=length)
    )
    # Rows that are fetched ahead wait in shared memory.
    fetched = [x for x in tiling.nest.loads if not x.loops.isdisjoint(tiling.outer)]
    each = block * sum(x.dtype.bytes * (tiling.width if x.per_column else 1) for x in fetched)
    assert isinstance(tiling, ChunkTiling)
    return replace(tiling, stages=1 + min(2, machine.shared_bytes // max(1, each)))


def tile(nest: Nest, machine: Machine, estimate: Callable[[Index], int]) -> Tiling:
    chosen = _simplest_plan(nest)
    nest = chosen.nest
    if not nest.columns:
        return _pointwise(nest, chosen.guard, machine, estimate)
    if not chosen.guard:
        if is_plain_matmul(nest) and (tiling := _matmul(nest, machine, estimate)):
            return tiling
        held = 0 < (count(nest.columns).value or 0) <= GPU.held
        if held and (length := rows_per_total(nest)):
            return _by_chunks(nest, length, machine, estimate)
    return _held(_by_rows(chosen, machine, estimate))
