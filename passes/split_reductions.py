"""Cuts long rows into chunks where there are too few rows to fill a GPU.

Each reduction becomes a kernel over the chunks and a small one over their results. It runs before
fusion, which would otherwise give more work to the few programs that a row allows.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from irsched.dialects.addresses import count, flatten, unflatten
from irsched.dialects.graph import GraphOp
from irsched.dialects.index import ZERO, Index, Loop
from irsched.dialects.layout import Layout
from irsched.dialects.nest import Nest, Store, runs_along_rows
from irsched.dialects.ops import KernelOp
from irsched.dialects.ranges import window
from irsched.dialects.scalar import Rewrite, Scalar, apply, identity, inside, load, where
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


def _split(editor: Editor, kernel: KernelOp, length: int) -> None:
    (nest,), expansion = kernel.nests, Expansion(editor, kernel, kernel.values)
    total = count(nest.columns)
    chunks = Index.of(-(-editor.graph.estimate(total) // length))
    # A fixed number of chunks keeps the second kernel small.
    size = Index.of(length) if total.value else chunk_size(total, chunks)

    def stored(rows: tuple[Loop, ...], column: Loop, value: Scalar) -> int:
        buffer = expansion.new(Layout.contiguous(value.dtype, [count(rows)]), "partial").buffer
        expansion.run(Nest(rows, [column], [Store(buffer, flatten(rows), value)]), kernel.target)
        return buffer

    chunk = Loop(max(loop.axis for loop in nest.loops) + 1, chunks)
    within, across = Loop(0, size, inner=True), Loop(0, chunks, inner=True)
    flat = chunk.index * size + within.index
    at = unflatten(window(flat, total), [loop.extent for loop in nest.columns])
    chunked, finished = Rewrite(dict(zip(nest.columns, at, strict=True))), Rewrite({})
    row = flatten(nest.rows)
    for reduction in nest.reductions:
        op, dtype = reduction.op, reduction.dtype
        term = where(inside(flat, total), chunked(reduction.args[0]), identity(op, dtype))
        partials = stored((chunk, *nest.rows), within, apply(op, term))
        partial = load(partials, dtype, across.index * count(nest.rows) + row)
        result = load(stored(nest.rows, across, apply(op, partial)), dtype, row)
        chunked.values[reduction.key] = finished.values[reduction.key] = result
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
