"""Writers for programs that loop: over columns, over rows, or over the terms of a matmul."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

from irsched.backend import triton_scalars as scalars
from irsched.backend.tiling import STAGES, ChunkTiling, MatmulTiling, Tiling
from irsched.backend.triton_nest import NestWriter, Pointer
from irsched.dialects.addresses import count
from irsched.dialects.dtypes import F32
from irsched.dialects.nest import Store, column_totals
from irsched.dialects.ranges import mod
from irsched.dialects.reductions import Deviations, deviations, softmax_maximum
from irsched.dialects.scalar import REDUCTIONS, Scalar, const, identity, looked_up, walk


def _needed_by(stores: Sequence[Store]) -> list[Scalar]:
    return walk(x for store in stores for x in (*looked_up([store.address]), store.value))


class ColumnLoopWriter(NestWriter):
    """For rows that are too long to hold: one pass over them for each layer of reductions."""

    def place(self) -> None:
        self.place_rows("pid")

    def body(self) -> None:
        nest, depth = self.nest, dict[Scalar, int]()
        riders = set()  # sums that are found in the pass of the reduction that they follow
        for value in nest.values:
            depth[value] = max((depth[x] for x in value.inputs), default=0)
            if value.op in REDUCTIONS:
                found = deviations(value)
                early = (
                    found and max(depth[found.value], depth.get(found.live, 0)) + 1 == depth[value]
                )
                if early or softmax_maximum(value):
                    riders.add(value)
                else:
                    depth[value] += 1
        by_column = [store for store in nest.stores if store.per_column]
        # Columns are stored in the last pass, which comes after every other load.
        needed = [*_needed_by(by_column), *nest.loads]
        passes = max([*depth.values(), *(depth[x] + 1 for x in needed if by_column)])
        for layer in range(1, passes + 1):
            self.compute(x for x in nest.values if depth[x] < layer and not x.per_column)
            reductions = [x for x in nest.reductions if depth[x] == layer]
            self.one_pass(reductions, riders, by_column if layer == passes else ())
        self.compute(x for x in nest.values if not x.per_column)
        self.store([store for store in nest.stores if not store.per_column])

    @contextmanager
    def column_loop(self) -> Iterator[None]:
        columns = self.index(count(self.tiling.inner))
        with self.block(f"for start in range(0, {columns}, {self.tiling.width}):"):
            self.place_columns("start + ")
            yield

    def one_pass(
        self, reductions: Sequence[Scalar], riders: Collection[Scalar], stores: Sequence[Store]
    ) -> None:
        sums = {top: x for x in riders if (top := softmax_maximum(x))}
        spreads = {x: found for x in riders if (found := deviations(x))}
        totals = {}
        for x in reductions:
            if x in spreads:
                totals[x] = self.start_spread(spreads[x])
            elif x not in riders:
                starts = [scalars.LOWEST, const(0, F32)] if x in sums else [identity(x.op, x.dtype)]
                totals[x] = ", ".join(self.fresh(self.whole(self.value(y)), "a") for y in starts)
        with self.column_loop():
            for x, total in totals.items():
                if found := spreads.get(x):
                    self.compute([found.value, found.live])
                    live = " & ".join([self.value(found.live), *self.column_mask])
                    step = f"prelude.spread_step({total}, {self.value(found.value)}, {live})"
                else:
                    self.compute(x.args)
                    step = scalars.combination(
                        "softmax" if x in sums else x.op, total, self.term(x)
                    )
                self.line(f"{total} = {step}")
            self.store(stores)
        for x, total in totals.items():
            if x in sums:
                both = self.fresh(f"prelude.softmax_across({total})")
                self.names |= {x.key: f"{both}[0]", sums[x].key: f"{both}[1]"}
            elif x in spreads:
                self.compute([centre := spreads[x].centre])
                self.names[x.key] = self.fresh(f"prelude.spread({total}, {self.value(centre)})")
            else:
                self.names[x.key] = self.fresh(scalars.across_columns(x.op, total, x.dtype))

    def start_spread(self, found: Deviations) -> str:
        """Lanes that are live together share their count."""
        zero, tiling = self.value(const(0, found.value.dtype)), self.tiling
        rows, columns = self.axes(found.live.loops)
        shape = [tiling.block if rows else 1, tiling.width if columns or self.ragged else 1]
        starts = f"tl.broadcast_to({zero}, {shape})", self.whole(zero), self.whole(zero)
        return ", ".join(self.fresh(start, "a") for start in starts)


class RowLoopWriter(NestWriter):
    tiling: ChunkTiling

    def place(self) -> None:
        self.place_columns("")

    def body(self) -> None:
        nest, tiling = self.nest, self.tiling
        length, stores = self.index(tiling.length, True), column_totals(nest)
        self.compute(x for x in nest.values if x.loops.isdisjoint(nest.rows))
        starts = [self.whole(self.value(identity("sum", x.dtype))) for x in stores]
        totals = [self.fresh(start, "a") for start in starts]
        limits = []
        if self.rows or mod(count(nest.rows), tiling.length).value != 0:
            limits.append(f"(row < {self.rows or self.index(count(nest.rows))})")
        if mod(tiling.length, tiling.block).value != 0:
            limits.append(f"(row < (pid + 1) * {length})")
        with self.block(
            f"for start in tl.range(0, {length}, {tiling.block}, num_stages={tiling.stages}):"
        ):
            self.line(f"row = pid * {length} + start + tl.arange(0, {tiling.block})[:, None]")
            if limits:
                self.line(f"row_ok = {' & '.join(limits)}")
                self.row_mask = ["row_ok"]
            self.unflatten("row", nest.rows)
            self.compute(nest.values)
            for store, total in zip(stores, totals, strict=True):
                term = self.value(store.value)
                self.line(f"{total} += " + (f"tl.where(row_ok, {term}, 0)" if limits else term))
            self.store([store for store in nest.stores if store not in stores])
        self.line(f"row = pid * {length}")
        self.unflatten("row", nest.rows)
        for store, total in zip(stores, totals, strict=True):
            summed = f"tl.sum({total}, 0, dtype={scalars.triton_type(store.dtype)})[None, :]"
            pointer = self.pointer(store)
            self.line(
                self.stored(
                    store, pointer, summed, self.column_mask + self.address_mask(store.address)
                )
            )


class MatmulWriter(NestWriter):
    tiling: MatmulTiling

    def place(self) -> None:
        tiling, tile = self.tiling, "pid"
        if tiling.batch:
            batches = self.index(count(tiling.batch), True)
            self.line(f"batch = pid % {batches}")
            self.unflatten("batch", tiling.batch)
            tile = f"pid // {batches}"
        self.place_tile(tile, tiling.inner_blocks)

    def body(self) -> None:
        nest, tiling = self.nest, self.tiling
        zeros = f"tl.zeros([{tiling.block}, {tiling.width}], tl.float32)"
        self.names |= {x.key: self.fresh(zeros, "a") for x in nest.reductions}
        terms = self.index(count(nest.columns))
        with self.block(f"for start in tl.range(0, {terms}, {tiling.depth}, num_stages={STAGES}):"):
            small, streamed = self.operands(0), self.operands(1)
            for x in nest.reductions:
                (a, b), total = x.args[0].args, self.names[x.key]
                self.line(f"{total} = tl.dot({streamed[b]}, {small[a]}, {total})")
        self.compute(x for x in nest.values if not x.per_column)
        self.store(nest.stores)

    def operands(self, side: int) -> dict[Scalar, str]:
        """Tensor cores want the long side first, so the product is made transposed."""
        nest, tiling = self.nest, self.tiling
        along, shape, mask = (
            ("[:, None]", [tiling.depth, tiling.width], self.column_mask),
            ("[None, :]", [tiling.block, tiling.depth], self.row_mask),
        )[side]
        self.line(f"term = start + tl.arange(0, {tiling.depth}){along}")
        self.widened("term")
        if mod(count(nest.columns), tiling.depth).value != 0:
            self.line(f"term_ok = term < {self.index(count(nest.columns))}")
            mask = [*mask, "term_ok"]
        self.unflatten("term", nest.columns)
        return {
            x: self.fresh(
                self.loaded(
                    f"tl.broadcast_to({self.pointer(x)}, {shape})",
                    mask + self.address_mask(x.address),
                    x.dtype,
                )
            )
            for x in dict.fromkeys(y.args[0].args[side] for y in nest.reductions)
        }


def write_nest(
    tiling: Tiling,
    pointers: Mapping[Pointer, str],
    numbers: Mapping[int, str],
    wide: bool | None,
    rows: str | None = None,
) -> list[str]:
    looped = tiling.nest.columns and tiling.inner_blocks.value != 1
    special = {MatmulTiling: MatmulWriter, ChunkTiling: RowLoopWriter}
    writer = special.get(type(tiling), ColumnLoopWriter if looped else NestWriter)
    return writer(tiling, pointers, numbers, wide, rows).write()
