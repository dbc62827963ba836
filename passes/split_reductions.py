"""Cuts long rows into chunks where there are too few rows to fill a GPU.

Each reduction becomes a kernel over the chunks and a small one over their results. It runs before
fusion, which would otherwise give more work to the few programs that a row allows.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from irsched.dialects.addresses import count, flatten, unflatten
from irsched.dialects.dtypes import DType
from irsched.dialects.graph import GraphOp
from irsched.dialects.index import ZERO, Index, Loop
from irsched.dialects.layout import Layout
from irsched.dialects.nest import Nest, Store, runs_along_rows
from irsched.dialects.ops import KernelOp
from irsched.dialects.ranges import maximum, window
from irsched.dialects.reductions import deviations, softmax_maximum, softmax_sum
from irsched.dialects.scalar import (
    Rewrite,
    Scalar,
    apply,
    cast,
    const,
    identity,
    inside,
    load,
    of_index,
    where,
)
from irsched.dialects.step import EmptyOp
from irsched.passes.column_sums import chunk_size, crossing_length
from irsched.passes.editor import Editor, GraphPass
from irsched.passes.expansion import Expansion

ENOUGH_PROGRAMS, WANTED_PROGRAMS = 256, 1024
ROWS_PER_PROGRAM = 64  # where neighbouring rows are neighbours in memory


def _chunk_length(nest: Nest, estimate: Callable[[Index], int], crossed: bool) -> int | None:
    """`crossed` says that another kernel reduces the other way, and so may take this one in."""
    rows, columns = estimate(count(nest.rows)), estimate(count(nest.columns))
    side_by_side = min(rows, ROWS_PER_PROGRAM) if runs_along_rows(nest) else 1
    programs, shortest = -(-rows // max(1, side_by_side)), 8192 // max(1, side_by_side)
    if not programs or programs >= ENOUGH_PROGRAMS or columns < 4 * shortest:
        return None
    if crossed and side_by_side > 1 and (length := crossing_length(rows, columns)):
        return length
    return 1 << (max(shortest, columns * programs // WANTED_PROGRAMS) - 1).bit_length()


class _Chunks:
    """The chunks of a kernel's rows, and the kernels that reduce within and across them."""

    def __init__(self, editor: Editor, kernel: KernelOp, length: int) -> None:
        (self.nest,), self.expansion = kernel.nests, Expansion(editor, kernel, kernel.values)
        self.total = count(self.nest.columns)
        chunks = Index.of(-(-editor.graph.estimate(self.total) // length))
        # A fixed number of chunks keeps the second kernel small.
        self.size = Index.of(length) if self.total.value else chunk_size(self.total, chunks)
        self.chunk = Loop(max(loop.axis for loop in self.nest.loops) + 1, chunks)
        self.within, self.across = Loop(0, self.size, inner=True), Loop(0, chunks, inner=True)
        flat = self.chunk.index * self.size + self.within.index
        at = unflatten(window(flat, self.total), [loop.extent for loop in self.nest.columns])
        self.exists = inside(flat, self.total)
        self.chunked = Rewrite(dict(zip(self.nest.columns, at, strict=True)))
        self.finished, self.partials = Rewrite({}), dict[Scalar, Scalar]()

    def stored(self, rows: tuple[Loop, ...], column: Loop, value: Scalar) -> int:
        expansion = self.expansion
        buffer = expansion.new(Layout.contiguous(value.dtype, [count(rows)]), "partial").buffer
        nest = Nest(rows, [column], [Store(buffer, flatten(rows), value)])
        expansion.run(nest, expansion.step.target)
        return buffer

    def reduced(self, op: str, term: Scalar) -> Scalar:
        return apply(op, where(self.exists, term, identity(op, term.dtype)))

    def partial(self, value: Scalar) -> Scalar:
        """A value of each chunk, as the kernel across them reads it."""
        if value not in self.partials:
            rows = self.nest.rows
            buffer = self.stored((self.chunk, *rows), self.within, value)
            address = self.across.index * count(rows) + flatten(rows)
            self.partials[value] = load(buffer, value.dtype, address)
        return self.partials[value]

    def terms_in(self, chunk: Loop, dtype: DType) -> Scalar:
        left = maximum(ZERO, self.total - chunk.index * self.size)
        return cast(of_index(-maximum(-left, -self.size)), dtype)

    def term_across(self, reduction: Scalar) -> Scalar:
        """Variance and softmax are found about each chunk's own centre, so they read it once."""
        zero, one = const(0, reduction.dtype), const(1, reduction.dtype)
        if top := softmax_maximum(reduction):
            own = self.reduced("amax", self.chunked(top.args[0]))
            largest, total = self.partial(own), self.partial(softmax_sum(own.args[0]))
            blind = apply("eq", largest, identity("amax", own.dtype))
            return where(blind, zero, total) * apply("exp", largest - self.finished(top))
        found = deviations(reduction)
        if found and found.live.op == "const":
            total = self.reduced("sum", value := self.chunked(found.value))
            mine, each = (self.terms_in(x, value.dtype) for x in (self.chunk, self.across))
            distance = value - total / apply("maximum", mine, one)
            squares = self.partial(self.reduced("sum", distance * distance))
            offset = where(each > 0, self.partial(total) / each - self.finished(found.centre), zero)
            return squares + each * offset * offset
        return self.partial(self.reduced(reduction.op, self.chunked(reduction.args[0])))


def _split(editor: Editor, kernel: KernelOp, length: int) -> None:
    chunks = _Chunks(editor, kernel, length)
    nest, expansion, finished = chunks.nest, chunks.expansion, chunks.finished
    for reduction in nest.reductions:
        value = apply(reduction.op, chunks.term_across(reduction))
        buffer = chunks.stored(nest.rows, chunks.across, value)
        result = load(buffer, reduction.dtype, flatten(nest.rows))
        chunks.chunked.values[reduction.key] = finished.values[reduction.key] = result
    rest = nest.with_stores([store.rewritten(finished) for store in nest.stores])
    last = expansion.kernel(rest, kernel.target)
    for step in editor.successors(kernel):
        if kernel.token in step.after:
            step.follow(new.token for new in expansion.made)
    editor.replace([kernel], last, near=kernel)


def _can_split(kernel: KernelOp) -> bool:
    nest, *others = kernel.nests
    return (
        bool(nest.reductions)
        and not (others or nest.multiplies or count(nest.rows) == ZERO)
        and all(isinstance(version.owner, EmptyOp) for version in kernel.overwritten)
        and not any(index.lookups for index in nest.indices)
    )


@dataclass(frozen=True)
class SplitReductions(GraphPass):
    """Split reductions that have few rows and many columns."""

    name = "split-reductions"

    def run(self, graph: GraphOp) -> None:
        with Editor(graph) as editor:
            kernels = [x for x in editor.steps() if isinstance(x, KernelOp) and _can_split(x)]
            shapes = {(count(x.nests[0].rows), count(x.nests[0].columns)) for x in kernels}
            for kernel in kernels:
                (nest,) = kernel.nests
                crossed = (count(nest.columns), count(nest.rows)) in shapes
                if length := _chunk_length(nest, graph.estimate, crossed):
                    _split(editor, kernel, length)
