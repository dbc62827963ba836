"""Cuts long rows into chunks where there are too few rows to fill a GPU.

Each reduction becomes a kernel over the chunks and a small one over their results. It runs before
fusion, which would otherwise give more work to the few programs that a row allows.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from xdsl.ir import SSAValue

from irsched.dialects.addresses import count, flatten, unflatten
from irsched.dialects.graph import GraphOp
from irsched.dialects.index import ZERO, Index, Loop
from irsched.dialects.layout import Layout
from irsched.dialects.nest import Nest, Store, normalised, runs_along_rows
from irsched.dialects.ops import KernelOp
from irsched.dialects.ranges import ceildiv, window
from irsched.dialects.scalar import Rewrite, Scalar, apply, identity, inside, load, where
from irsched.dialects.step import EmptyOp
from irsched.passes.editor import Editor, GraphPass

ENOUGH_PROGRAMS, WANTED_PROGRAMS = 256, 1024
ROWS_PER_PROGRAM = 64  # where neighbouring rows are neighbours in memory


def _chunk_length(nest: Nest, estimate: Callable[[Index], int]) -> int | None:
    rows, columns = estimate(count(nest.rows)), estimate(count(nest.columns))
    side_by_side = min(rows, ROWS_PER_PROGRAM) if runs_along_rows(nest) else 1
    programs, shortest = -(-rows // max(1, side_by_side)), 8192 // max(1, side_by_side)
    if not programs or programs >= ENOUGH_PROGRAMS or columns < 4 * shortest:
        return None
    return 1 << (max(shortest, columns * programs // WANTED_PROGRAMS) - 1).bit_length()


def _split(editor: Editor, kernel: KernelOp, length: int) -> None:
    (nest,), graph, buffers = kernel.nests, editor.graph, list(kernel.values)
    total, made = count(nest.columns), []
    chunks = ceildiv(total, length)
    if total.value is None:  # a fixed number of chunks keeps the second kernel small
        chunks = Index.of(-(-graph.estimate(total) // length))
        size = ceildiv(total, chunks * 16) * 16
    else:
        size = Index.of(length)

    def emit(part: Nest) -> KernelOp:
        new = KernelOp.running(
            [normalised(part)], buffers, kernel.target, kernel.after, kernel.location
        )
        new.set_label(kernel.label)
        made.append(new)
        return new

    def stored(rows: tuple[Loop, ...], column: Loop, value: Scalar) -> int:
        buffer: SSAValue = graph.empty(Layout.contiguous(value.dtype, [count(rows)]), "partial")
        buffers.append(buffer)
        new = emit(Nest(rows, [column], [Store(len(buffers) - 1, flatten(rows), value)]))
        editor.add(new, near=kernel)
        buffers[-1] = new.next_versions[buffer]
        return len(buffers) - 1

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
    last = emit(nest.with_stores([store.rewritten(finished) for store in nest.stores]))
    for step in editor.successors(kernel):
        if kernel.token in step.after:
            step.follow(new.token for new in made)
    editor.replace([kernel], last, near=kernel)


@dataclass(frozen=True)
class SplitReductions(GraphPass):
    """Split reductions that have few rows and many columns."""

    name = "split-reductions"

    def run(self, graph: GraphOp) -> None:
        with Editor(graph) as editor:
            for step in editor.steps():
                if isinstance(step, KernelOp) and len(step.nests) == 1:
                    (nest,) = step.nests
                    plain = all(isinstance(version.owner, EmptyOp) for version in step.overwritten)
                    plain &= not any(index.lookups for index in nest.indices)
                    if nest.reductions and plain and count(nest.rows) != ZERO:
                        if length := _chunk_length(nest, graph.estimate):
                            _split(editor, step, length)
