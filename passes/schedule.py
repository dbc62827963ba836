"""Orders the steps so that collectives run beside compute, and records that order as edges."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from xdsl.dialects.builtin import UnitAttr

from irsched.dialects.collectives import Collective, WaitOp
from irsched.dialects.graph import GraphOp
from irsched.dialects.ops import ControlDepsOp, ItemOp
from irsched.dialects.step import Step
from irsched.passes.editor import Dependencies, Editor, arrange
from irsched.passes.memory import CappedPass
from irsched.passes.search import Search


def _record(graph: GraphOp, steps: Sequence[Step]) -> None:
    """Pins each start and wait between its neighbours."""
    dependencies, order = Dependencies(graph), list(steps[:1])
    for earlier, later in pairwise(steps):
        communicates = any(isinstance(step, Collective | WaitOp) for step in (earlier, later))
        if communicates and earlier not in dependencies.predecessors(later):
            edge = graph.add(
                ControlDepsOp.of(after=[earlier.token], attributes={"plan": UnitAttr()})
            )
            edge.set_label("plan")
            later.follow([edge.token])
            order.append(edge)
        order.append(later)
    arrange(graph, order)


@dataclass(frozen=True)
class Schedule(CappedPass):
    """Overlap collectives with compute, and write the plan as control_deps."""

    name = "schedule"

    def run(self, graph: GraphOp) -> None:
        self.allowance()  # refuses a bad one
        if not any(isinstance(step, Collective | ItemOp) for step in graph.steps):
            return
        with Editor(graph) as editor:
            for step in editor.steps():
                if isinstance(step, ControlDepsOp) and "plan" in step.attributes:
                    editor.remove(step, [])
        search = Search(graph, self.allowance)
        _record(graph, [search.steps[n] for n in search.best()])
