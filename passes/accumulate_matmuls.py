"""Adds a matmul's product straight onto another's, which saves a pass over three large tensors.

Such sums are the gradient of whatever feeds several linear layers. The sum is rounded once instead
of twice.
"""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.ir import SSAValue

from irsched.dialects.arguments import Mut
from irsched.dialects.graph import GraphOp, producer_of, uses_of
from irsched.dialects.ops import CallOp
from irsched.dialects.step import Step, version_of
from irsched.dialects.types import is_tensor, layout_of
from irsched.passes.editor import Editor, GraphPass, is_awaited
from irsched.passes.elide_copies import fills_storage


def _matmul_behind(value: SSAValue, add: Step, made: set[Step]) -> Step | None:
    """The matmul of whose result `value` is all, if only the addition uses it."""
    call, owner = producer_of(value), layout_of(version := version_of(value))
    if not isinstance(call, CallOp) or not (call in made or call.target == "aten.mm.default"):
        return None
    plain = not call.effects and (call in made or not call.arguments.keywords)
    if not plain or is_awaited(call) or len(list(uses_of(version))) > 1:
        return None
    alike = value.type == add.fresh[0].type and fills_storage(value)
    numbers = layout_of(value).dtype is owner.dtype and owner.dtype.kind == "float"
    return call if alike and numbers and owner.is_contiguous else None


def _accumulate(editor: Editor, add: Step, made: set[Step]) -> None:
    calls = editor.in_order(filter(None, (_matmul_behind(x, add, made) for x in add.values)))
    if len(calls) < 2 or len({version_of(value).type for value in add.values}) > 1:
        return
    first, second = calls
    if second in made:
        return
    total = first.results[0]
    onto = CallOp.of(
        [total, *second.values],
        {"out": Mut(total)},
        target="aten.addmm.out",
        after=second.after,
        location=second.location,
    )
    onto.set_label(add.label)
    editor.add(onto, near=second)
    add.fresh[0].replace_all_uses_with(editor.graph.view(onto.results[0], layout_of(add.fresh[0])))
    editor.remove(add, [onto.token])
    editor.remove(second, [onto.token])
    editor.settle([onto])
    made.add(onto)


@dataclass(frozen=True)
class AccumulateMatmuls(GraphPass):
    """Turn a sum of matmuls into matmuls that add onto one result."""

    name = "accumulate-matmuls"

    def run(self, graph: GraphOp) -> None:
        made: set[Step] = set()
        with Editor(graph) as editor:
            for step in editor.steps():
                plain = len(step.arguments.values) == len(step.values) == 2 and len(step.fresh) == 1
                if step.target == "aten.add.Tensor" and plain and all(map(is_tensor, step.values)):
                    if not step.after and not is_awaited(step):
                        _accumulate(editor, step, made)
