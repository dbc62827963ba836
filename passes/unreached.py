"""Specialises a backward graph for results of the forward graph that get no gradient.

Autograd skips what lies behind such a result. A compiled graph is given zeros instead, and zero
times infinity would spoil the gradients that are real.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import cast

from xdsl.ir import SSAValue

from irsched.dialects.dtypes import BOOL
from irsched.dialects.graph import GraphOp, ReturnOp, Storages, is_lent, producer_of
from irsched.dialects.ops import CallOp
from irsched.dialects.step import Step, version_of
from irsched.dialects.types import TensorType, is_tensor, layout_of
from irsched.passes.editor import Editor, GraphPass, order_readers

# These may take in a gradient that follows from no tangent, such as an auxiliary loss's.
_JOINS = ("aten.add.Tensor", "aten.cat.default")


def _zeroed(editor: Editor, version: SSAValue, near: Step) -> SSAValue:
    """Only NaN is taken for zero, since a custom gradient need not be linear."""

    def call(target: str, kind: TensorType, *rest: SSAValue | int) -> SSAValue:
        step = CallOp.of([version, *rest], target=target, returns=kind, location=near.location)
        step.set_label("unreached")
        editor.add(step, near)
        editor.settle([step])
        return step.fresh[0]

    kind = TensorType(layout := layout_of(version))
    mask = call("aten.isnan.default", TensorType(replace(layout, dtype=BOOL)))
    return call("aten.masked_fill.Scalar", kind, mask, 0)


def _shield(editor: Editor, step: Step, versions: list[SSAValue]) -> None:
    zeros = {version: _zeroed(editor, version, step) for version in versions}
    step.set_operands(
        [
            editor.graph.view(zeros[version_of(x)], layout_of(x)) if version_of(x) in zeros else x
            for x in step.operands
        ]
    )
    editor.settle([step, *filter(None, map(order_readers, versions))])


@dataclass(frozen=True)
class ZeroUnreached(GraphPass):
    name = "irs-zero-unreached"

    missing: tuple[int, ...]  # the inputs that are tangents, but stand for none
    present: tuple[int, ...]  # the other tangents
    # Among the outputs. None for one of them would reach hooks that eager never calls.
    gradients: tuple[int, ...]

    def run(self, graph: GraphOp) -> None:
        # For each version that follows from tangents, whether one of them is present.
        reached: dict[SSAValue, bool] = {graph.inputs[n]: True for n in self.present}
        reached.update((graph.inputs[n], False) for n in self.missing)
        storages = Storages()

        def needs_shield(x: SSAValue) -> bool:
            if reached.get(x, True) or not is_tensor(x) or is_lent(storages[x]):
                return False
            return layout_of(x).dtype.kind == "float" and layout_of(x).is_dense

        with Editor(graph) as editor:
            for step in editor.steps():
                versions = list(dict.fromkeys(map(version_of, step.values)))
                if not (known := [reached[x] for x in versions if x in reached]):
                    continue
                real = any(known) or (step.target in _JOINS and len(known) < len(versions))
                if real and (spoiled := list(filter(needs_shield, versions))):
                    _shield(editor, step, spoiled)
                reached.update(dict.fromkeys(step.results[:-1], real))
            outputs = list(graph.terminator.spelled()[0])
            for n in self.gradients:
                if isinstance(x := outputs[n], SSAValue) and needs_shield(version_of(x)):
                    zeros = _zeroed(editor, version_of(x), cast(Step, producer_of(x)))
                    outputs[n] = graph.view(zeros, layout_of(x))
            graph.block.erase_op(graph.terminator)
            graph.add(ReturnOp.of(outputs))
