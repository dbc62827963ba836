"""Turns matmuls with few rows, and attention with few queries, into kernels.

They are bound by reading the larger operand once. As kernels, they take in the work that follows,
and those that share an input are launched together, with no copy of their weights.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from xdsl.ir import SSAValue

from irsched.dialects.arguments import Tree
from irsched.dialects.dtypes import F32
from irsched.dialects.graph import GraphOp
from irsched.dialects.index import ONE, ZERO, Index, Loop
from irsched.dialects.layout import Layout, loops_over
from irsched.dialects.nest import MAX_MATMULS, Nest, unrolled
from irsched.dialects.ops import CallOp
from irsched.dialects.ranges import floordiv, window
from irsched.dialects.scalar import Scalar, apply, cast, const, inside, where
from irsched.dialects.step import version_of
from irsched.dialects.types import is_tensor, layout_of
from irsched.passes.editor import Editor, GraphPass
from irsched.passes.expansion import Expansion
from irsched.passes.lowering.reductions import Rows
from irsched.passes.lowering.rule import Declined, Position, Tensor, require

MAX_ROWS, MAX_QUERIES = 32, 16  # and twice as many rows, where a library leaves SMs idle
MIN_STREAMED = 1 << 16  # elements; less is not worth compiling
BLOCK, MIN_DEPTH = 64, 128  # the results, and at least the terms of each, that one program has
ENOUGH_PROGRAMS, ATTENTION_PROGRAMS = 112, 512
MAX_PARTS, MAX_ATTENTION_PARTS = 8, 32

_MATMULS = {"aten.mm.default": 2, "aten.bmm.default": 2, "aten.addmm.default": 3}
_WITH_BIAS = ("bias", "logsumexp", "dropout_p", "is_causal", "debug_mask")
# What follows q, k and v. Flash attention on a GPU splits its keys by itself.
_ATTENTION = {
    "aten._scaled_dot_product_efficient_attention.default": _WITH_BIAS,
    "aten._scaled_dot_product_cudnn_attention.default": _WITH_BIAS,
    "aten._scaled_dot_product_flash_attention_for_cpu.default": ("dropout_p", "is_causal"),
}

Factors = Callable[[Position, Index], tuple[Scalar, Scalar]]  # the small one, then the streamed
Finish = Callable[[Position, Scalar], Scalar]


def _sizes(x: Tensor) -> list[int]:
    """Only of 16-bit floats that can be loaded 16 bytes at a time."""
    layout = x.layout
    require(layout.dtype.arithmetic is not layout.dtype and not layout.symbols and x.rank >= 2)
    steps = [k.value or 0 for k, n in zip(layout.strides, x.shape, strict=True) if n != ONE]
    require(1 in steps and all(k % 8 == 0 for k in [layout.offset.value or 0, *steps] if k != 1))
    return [size.value or 0 for size in x.shape]


def _parts(depth: int, wanted: float) -> int:
    """Into how many equal parts a sum is cut, so that enough programs share it."""
    fitting = [
        n for n in range(2, MAX_PARTS + 1) if depth % (16 * n) == 0 and depth >= n * MIN_DEPTH
    ]
    return next((n for n in fitting if n >= wanted), max(fitting, default=1))


def _multiply(
    expansion: Expansion,
    out: Tensor,
    depth: int,
    parts: int,
    factors: Factors,
    finish: Finish,
    pitch: int = 0,
) -> None:
    """With one `pitch` for their partial sums, matmuls of different widths share code."""
    loops, at = loops_over(out.shape)
    term = Loop(0, Index.of(depth // parts), inner=True)
    if parts == 1:
        total = apply("sum", apply("product", *factors(at, term.index)))
        expansion.run(Nest(loops, [term], [out.store(at, finish(at, total))]), "matmul")
        return
    partial = expansion.new(
        Layout.contiguous(F32, [parts, *out.shape[:-1], pitch or out.shape[-1]]), "partial"
    )
    part, across = Loop(out.rank, Index.of(parts)), Loop(0, Index.of(parts), inner=True)
    total = apply("sum", apply("product", *factors(at, part.index * term.extent + term.index)))
    expansion.run(Nest([part, *loops], [term], [partial.store([part.index, *at], total)]), "matmul")
    total = apply("sum", partial.at([across.index, *at]))
    gathered = Nest(loops, [across], [out.store(at, finish(at, total))])
    expansion.run(unrolled(gathered, across) if parts <= MAX_PARTS else gathered, "sum")


def _blocks(out: Layout) -> int:
    *batch, _, columns = (size.value or 0 for size in out.shape)
    return math.prod(batch) * -(-columns // BLOCK)


def _matmul(expansion: Expansion, siblings: Sequence[Layout]) -> None:
    call = expansion.step
    *bias, x, weight = map(expansion.tensor, call.values)
    (*batch, rows, depth), streamed = _sizes(x), _sizes(weight)
    out = expansion.new(layout_of(call.fresh[0]))
    require(streamed[:-1] == [*batch, depth] and out.shape == (*x.shape[:-1], weight.shape[-1]))
    require(math.prod(streamed) >= MIN_STREAMED and min(depth, streamed[-1]) >= BLOCK)
    require(all(y.dtype is x.dtype and y.rank <= x.rank for y in (*bias, weight, out)))
    starved = _blocks(out.layout) < ENOUGH_PROGRAMS
    require(rows <= MAX_ROWS * (2 if starved else 1))
    for y in bias:
        y.at(loops_over(out.shape)[1])  # declines a shape that does not broadcast
    # It is cut even if it fills the GPU together with them, or fusion could part it from them.
    together = [y for y in siblings if _blocks(y) < ENOUGH_PROGRAMS][:MAX_MATMULS] or [out.layout]
    wanted = max(2, ENOUGH_PROGRAMS / sum(map(_blocks, together)))
    by_rows = rows == 1 and weight.layout.strides[-2] == ONE  # a program needs only one result
    _multiply(
        expansion,
        out,
        depth,
        _parts(depth, wanted) if starved and not by_rows else 1,
        lambda at, k: (x.at([*at[:-1], k]), weight.at([*at[:-2], k, at[-1]])),
        lambda at, total: total + cast(bias[0].at(at), F32) if bias else total,
        max(y.shape[-1].value or 0 for y in (out.layout, *together)),
    )
    expansion.finish(out)


def _attention(expansion: Expansion, names: Sequence[str]) -> None:
    call = expansion.step
    args, kwargs = call.spelled()
    given: dict[str, Tree] = dict(zip(names, args[3:], strict=False)) | kwargs
    require(
        not (
            given.get("dropout_p") or given.get("is_causal") or any(x.uses for x in call.fresh[1:])
        )
    )
    require(len(args) >= 3 and all(isinstance(x, SSAValue) for x in args[:3]))
    q, k, v = map(expansion.tensor, args[:3])
    require(q.rank == k.rank == v.rank == 4 and q.dtype is k.dtype is v.dtype)
    (batch, heads, queries, depth), (_, shared, keys, _), (*_, _width) = map(_sizes, (q, k, v))
    require(k.shape[:3] == v.shape[:3] and (k.shape[0], k.shape[3]) == (q.shape[0], q.shape[3]))
    require(queries <= MAX_QUERIES and heads % shared == 0 and keys >= MIN_DEPTH)
    masks = [x for x in (given.get("bias"), given.get("attn_mask")) if isinstance(x, SSAValue)]
    bias, scale = list(map(expansion.tensor, masks)), given.get("scale")
    scale = depth**-0.5 if scale is None else scale
    require(isinstance(scale, int | float) and all(x.dtype.kind == "float" for x in bias))
    out = expansion.new(layout_of(call.fresh[0]))
    require(out.shape == (*q.shape[:3], v.shape[3]))
    for mask in bias:
        mask.at(loops_over([*q.shape[:3], k.shape[2]])[1])  # declines a shape that does not fit
    parts = min(
        MAX_ATTENTION_PARTS, keys // MIN_DEPTH, -(-ATTENTION_PROGRAMS // _blocks(out.layout))
    )
    padded = -(-keys // (parts * 16)) * parts * 16
    scores, weights, totals = (
        expansion.new(Layout.contiguous(dtype, [batch, heads, queries, size]), name)
        for dtype, size, name in (
            (F32, padded, "scores"),
            (q.dtype, padded, "weights"),
            (F32, 1, "totals"),
        )
    )

    def of_head(x: Tensor, at: Position, key: Index, column: Index) -> Scalar:
        return x.at([at[0], floordiv(at[1], heads // shared), window(key, k.shape[2]), column])

    def scored(at: Position, total: Scalar) -> Scalar:
        score = total * scale
        for mask in bias:
            score += cast(mask.at([*at[:3], window(at[3], k.shape[2])]), F32)
        return where(inside(at[3], k.shape[2]), score, const(-math.inf, F32))

    _multiply(
        expansion,
        scores,
        depth,
        1,
        lambda at, d: (q.at([*at[:3], d]), of_head(k, at, at[3], d)),
        scored,
    )
    rows = Rows(scores, -1)
    top = rows.reduce("amax", score := rows.value(F32))
    # A query that may see no key gives zeros, as in torch.
    blind = apply("eq", top, const(-math.inf, F32))
    weight = apply("exp", score - where(blind, const(0, F32), top))
    total = where(blind, const(1, F32), rows.reduce("sum", weight))
    expansion.run(rows.nest((weights, totals), weight, total), "softmax")
    _multiply(
        expansion,
        out,
        padded,
        parts,
        lambda at, key: (weights.at([*at[:3], key]), of_head(v, at, key, at[3])),
        lambda at, total: total / totals.at([*at[:3], ZERO]),
    )
    expansion.finish(out)


def _is_matmul(call: CallOp) -> bool:
    plain = _MATMULS.get(call.target) == len(call.arguments.values) == len(call.values)
    return plain and not call.arguments.keywords and layout_of(call.fresh[0]).rank >= 2


@dataclass(frozen=True)
class StreamMatmuls(GraphPass):
    """Turn 16-bit matmuls with few rows, and attention with few queries, into kernels."""

    name = "stream-matmuls"

    def run(self, graph: GraphOp) -> None:
        with Editor(graph) as editor:
            binders = set(editor.binders.values())
            calls = [
                step
                for step in editor.steps()
                if isinstance(step, CallOp)
                and not (step.effects or step.written or step in binders)
                if step.fresh and is_tensor(step.fresh[0]) and not layout_of(step.fresh[0]).symbols
            ]
            by_input: dict[SSAValue, list[Layout]] = {}
            matmuls = {
                call: by_input.setdefault(version_of(call.values[-2]), [])
                for call in filter(_is_matmul, calls)
            }
            for call, siblings in matmuls.items():
                siblings.append(layout_of(call.fresh[0]))
            for call in calls:
                with suppress(Declined):
                    if call in matmuls:
                        _matmul(Expansion(editor, call), matmuls[call])
                    elif call.target in _ATTENTION:
                        _attention(Expansion(editor, call), _ATTENTION[call.target])
