"""Has a bfloat16 matmul write float32 itself where the ranks add up its product in float32.

Such products are the weight gradients of mixed precision. The cast would read and write each once
more, only to round away digits that the sum was meant to keep.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from xdsl.ir import SSAValue

from irsched.dialects.arguments import TorchName
from irsched.dialects.collectives import AllReduceOp, ReduceScatterOp
from irsched.dialects.dtypes import BF16, F32
from irsched.dialects.graph import GraphOp, producer_of, uses_of
from irsched.dialects.ops import CallOp, MutateOp
from irsched.dialects.step import Consumer, EmptyOp, Step, version_of
from irsched.dialects.types import TensorType, is_tensor, layout_of
from irsched.passes.cuts import operands_of
from irsched.passes.editor import Editor, GraphPass, is_awaited
from irsched.passes.elide_copies import fills_storage

_WIDE = {"aten.mm.default": "aten.mm.dtype", "aten.bmm.default": "aten.bmm.dtype"}


def _is_clone(step: Consumer) -> bool:
    """Such a copy is elided. Any other would take the cast in for free."""
    if not isinstance(step, MutateOp):
        return False
    fresh = isinstance(version_of(step.destination).owner, EmptyOp)
    return fresh and layout_of(step.destination).addresses == layout_of(step.source).addresses


def _is_only_summed(version: SSAValue) -> bool:
    """Whether all of it goes into one sum over the ranks, and nowhere else."""
    while len(uses := list(uses_of(version))) == 1:
        ((user, slot),) = uses
        if not (fills_storage(value := user.values[slot]) and layout_of(value).dtype is F32):
            return False
        if isinstance(user, AllReduceOp | ReduceScatterOp):
            return user.settings["op"] in ("sum", "avg")
        if not _is_clone(user):
            return False
        version = user.results[0]
    return False


def _matmul_before(cast: Step) -> Step | None:
    """If the cast is one that it can do without."""
    if cast.target != "aten._to_copy.default" or cast.after or is_awaited(cast):
        return None
    if not (len(cast.values) == len(cast.fresh) == 1 and all(map(is_tensor, operands_of(cast)))):
        return None
    (narrow,), (wide,) = cast.values, cast.fresh
    matmul, product = producer_of(narrow), version_of(narrow)
    if not isinstance(matmul, CallOp) or matmul.target not in _WIDE:
        return None
    if any(layout_of(x).dtype is not BF16 or layout_of(x).device for x in (narrow, product)):
        return None
    plain = not (matmul.effects or matmul.arguments.keywords or is_awaited(matmul))
    alike = replace(layout_of(narrow), dtype=F32) == layout_of(wide) and fills_storage(narrow)
    alone = len(list(uses_of(product))) == 1
    return matmul if plain and alike and alone and _is_only_summed(wide) else None


def _widen(editor: Editor, matmul: Step, cast: Step) -> None:
    direct = CallOp.of(
        [*matmul.values, TorchName(F32.torch_name)],
        target=_WIDE[matmul.target],
        returns=TensorType(replace(layout_of(matmul.fresh[0]), dtype=F32)),
        location=matmul.location,
    )
    direct.set_label(matmul.label)
    (wide,) = cast.fresh
    wide.replace_all_uses_with(editor.graph.view(direct.results[0], layout_of(wide)))
    editor.remove(cast, [matmul.token])
    editor.replace([matmul], direct, near=matmul)


@dataclass(frozen=True)
class WidenMatmuls(GraphPass):
    """Drop the cast between a bfloat16 matmul and a float32 sum over the ranks."""

    name = "widen-matmuls"
    wide_products: bool = False  # whether the device's library can write them

    def run(self, graph: GraphOp) -> None:
        if not self.wide_products:
            return
        with Editor(graph) as editor:
            places, last = dict(editor.position), -1
            for cast in editor.steps():
                # A product is now twice as large while it waits, so only one may wait at a time.
                if (matmul := _matmul_before(cast)) and places[matmul] > last:
                    _widen(editor, matmul, cast)
                    last = places[cast]
