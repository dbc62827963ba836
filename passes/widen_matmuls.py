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
from irsched.dialects.step import Step, version_of
from irsched.dialects.types import TensorType, is_tensor, layout_of
from irsched.passes.editor import Editor, GraphPass, is_awaited
from irsched.passes.elide_copies import fills_storage

_WIDE = {"aten.mm.default": "aten.mm.dtype", "aten.bmm.default": "aten.bmm.dtype"}


def _is_only_summed(version: SSAValue) -> bool:
    """Whether all of it goes into one sum over the ranks, perhaps by copies, and nowhere else."""
    while len(uses := list(uses_of(version))) == 1:
        ((user, slot),) = uses
        value = user.values[slot]
        if not (fills_storage(value) and layout_of(value).dtype is F32):
            return False
        if isinstance(user, AllReduceOp | ReduceScatterOp):
            return user.settings["op"] in ("sum", "avg")
        if not (isinstance(user, MutateOp) and slot == 1):
            return False
        version = user.results[0]
    return False


def _widen(editor: Editor, cast: Step) -> None:
    (narrow,), (wide,) = cast.values, cast.fresh
    matmul, product = producer_of(narrow), version_of(narrow)
    if not isinstance(matmul, CallOp) or matmul.target not in _WIDE or matmul.effects:
        return
    if any(layout_of(x).dtype is not BF16 or layout_of(x).device for x in (narrow, product)):
        return
    alone = len(list(uses_of(product))) == 1 and not is_awaited(matmul)
    alike = replace(layout_of(narrow), dtype=F32) == layout_of(wide) and fills_storage(narrow)
    if not (alone and alike and _is_only_summed(wide)):
        return
    direct = CallOp.of(
        [*matmul.values, TorchName(F32.torch_name)],
        target=_WIDE[matmul.target],
        returns=TensorType(replace(layout_of(product), dtype=F32)),
        location=matmul.location,
    )
    direct.set_label(matmul.label)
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
            for step in editor.steps():
                operands = [*step.values, *step.fresh]
                if (
                    step.target == "aten._to_copy.default"
                    and len(step.values) == len(step.fresh) == 1
                ):
                    if all(map(is_tensor, operands)) and not (step.after or is_awaited(step)):
                        _widen(editor, step)
