"""Removes steps, and stores of kernels, that nobody can observe."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.ir import SSAValue

from irsched.dialects.graph import GraphOp, Storages, is_lent, uses_of
from irsched.dialects.nest import normalised
from irsched.dialects.ops import CallOp, ItemOp, KernelOp, MutateOp
from irsched.dialects.races import find_race
from irsched.dialects.step import Step
from irsched.passes.editor import Editor, GraphPass, add_remarks, is_awaited, remarks_on


def _only_computes(step: Step) -> bool:
    if isinstance(step, CallOp):
        return not step.effects
    return isinstance(step, KernelOp | MutateOp | ItemOp)


def _drop_stores(editor: Editor, kernel: KernelOp, dead: set[SSAValue]) -> None:
    values = kernel.values
    kept = ([s for s in nest.stores if values[s.buffer] not in dead] for nest in kernel.nests)
    nests = [normalised(n.with_stores(s)) for n, s in zip(kernel.nests, kept, strict=True) if s]
    if nests and not find_race(nests):
        smaller = KernelOp.running(nests, values, kernel.target, location=kernel.location)
        smaller.set_label(kernel.label)
        add_remarks(smaller, remarks_on(kernel))
        editor.replace([kernel], smaller, near=kernel)


@dataclass(frozen=True)
class RemoveDeadCode(GraphPass):
    """Remove what nothing observes. Writes to inputs, collectives and effects stay."""

    name = "irs-dce"

    def run(self, graph: GraphOp) -> None:
        storages = Storages()

        def is_observed(value: SSAValue) -> bool:
            return next(uses_of(value), None) is not None or is_lent(storages[value])

        with Editor(graph) as editor:
            binding = {editor.binders.get(symbol) for symbol in graph.terminator.symbols}
            for step in reversed(editor.steps()):
                if _only_computes(step):
                    needed = step in binding or is_awaited(step)
                    if not needed and not any(map(is_observed, step.results[:-1])):
                        editor.remove(step, step.after)
                        continue
                binding.update(editor.binders_of(step))
                if isinstance(step, KernelOp):
                    versions = step.next_versions.items()
                    if dead := {old for old, new in versions if not is_observed(new)}:
                        _drop_stores(editor, step, dead)
