"""Turns dropout into a kernel that draws the very numbers that torch's CUDA kernel would.

Torch deals groups of neighbouring elements to its threads in turn, and each thread has a Philox
stream of its own. So the numbers depend on how many threads the GPU holds.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

from irsched.dialects.arguments import Device
from irsched.dialects.dtypes import F32, F64, I64
from irsched.dialects.graph import GraphOp
from irsched.dialects.index import ONE, ZERO
from irsched.dialects.layout import Layout, loops_over
from irsched.dialects.nest import Nest
from irsched.dialects.ops import CallOp
from irsched.dialects.ranges import ceildiv, floordiv, mod
from irsched.dialects.scalar import apply, cast, const, of_index
from irsched.dialects.types import TensorType, layout_of
from irsched.passes.editor import Editor, GraphPass
from irsched.passes.expansion import Expansion
from irsched.passes.lowering.rule import Declined, require

WORDS = 4  # that Philox gives at a time
VECTOR_BYTES = 16


def _lower(expansion: Expansion, threads: int) -> None:
    call = expansion.step
    require(len(call.values) == 1 and len(call.fresh) == 2 and not call.written)
    (_, *rest), x = call.spelled()[0], expansion.tensor(call.values[0])
    require(
        len(rest) == 2 and isinstance(rest[0], float) and 0 < rest[0] < 1 and rest[1] is not False
    )
    out, mask = (expansion.new(layout_of(value)) for value in call.fresh)
    group, size, (loops, at) = VECTOR_BYTES // x.dtype.bytes, x.layout.numel, loops_over(x.shape)
    place = out.address(at)
    require(x.dtype.kind == "float" and x.dtype is not F64 and out.layout.is_dense)
    # Torch reads these with another kernel, which deals single elements.
    require(x.address(at) - x.layout.offset == place)
    require(mod(size, group) == mod(x.layout.offset, group) == ZERO)

    draw = CallOp.of(
        [ceildiv(size, threads * WORDS), Device(None), group // WORDS],
        target="irsched.philox_state",
        returns=TensorType(Layout.contiguous(I64, [2])),
        after=call.after,
        attributes=call.attributes,
        location=call.location,
    )
    draw.set_label("philox_state")
    expansion.add(draw)
    seed, first = (expansion.tensor(draw.fresh[0]).at([n]) for n in (ZERO, ONE))
    turn, thread = (op(floordiv(place, group), threads) for op in (floordiv, mod))
    counter = first + of_index(turn * (group // WORDS) + floordiv(mod(place, group), WORDS))
    chance = const(1 - rest[0], F32)
    kept = apply("philox", seed, counter, of_index(thread), of_index(mod(place, WORDS))) < chance
    scaled = cast(x.at(at), F32) * cast(kept, F32) * (const(1, F32) / chance)
    expansion.run(Nest(loops, (), [out.store(at, scaled), mask.store(at, kept)]), "dropout")
    expansion.finish(out, mask)


@dataclass(frozen=True)
class LowerDropout(GraphPass):
    """Turn dropout into a kernel, for a GPU that holds gpu_threads threads."""

    name = "lower-dropout"
    gpu_threads: int = 0

    def run(self, graph: GraphOp) -> None:
        if self.gpu_threads <= 0:
            return
        with Editor(graph) as editor:
            for step in editor.steps():
                if isinstance(step, CallOp) and step.target == "aten.native_dropout.default":
                    with suppress(Declined):
                        _lower(Expansion(editor, step), self.gpu_threads)
