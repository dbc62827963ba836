"""Adds an order of the user's choosing to a graph."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from irsched.dialects.errors import IRError, place
from irsched.dialects.graph import GraphOp
from irsched.dialects.ops import ControlDepsOp
from irsched.dialects.step import Step
from irsched.passes.editor import Editor, GraphPass


def add_control_deps(graph: GraphOp, follows: Mapping[Step, Iterable[Step]]) -> None:
    """Makes each key run after its steps. On a cycle, raises `IRError` and changes nothing."""
    wanted = {step: list(earlier) for step, earlier in follows.items()}
    with Editor(graph) as editor:
        for step in (x for later, earlier in wanted.items() for x in (later, *earlier)):
            if step not in editor:
                raise IRError(f"{step.name} is not a step of the graph @{graph.sym_name.data}")
        edges = {step: editor.predecessors(step) + wanted.get(step, []) for step in editor.steps()}
        try:
            TopologicalSorter(edges).prepare()
        except CycleError as error:
            cycle: list[Step] = error.args[1]
            lines = "\n  then ".join(step.describe_at() for step in cycle)
            raise IRError(f"this order is a cycle:\n  {lines}", place(cycle[0].location)) from None
        for step, earlier in wanted.items():
            if earlier:
                join = ControlDepsOp.of(after=[x.token for x in earlier], location=step.location)
                join.set_label("order")
                editor.add(join, near=editor.in_order(earlier)[-1])
                step.follow([join.token])
                editor.settle([join])


@dataclass(frozen=True)
class AddControlDeps(GraphPass):
    """Run the named steps in the given order. A step is named by one of its results."""

    name = "add-control-deps"
    order: tuple[str, ...] = ()

    def run(self, graph: GraphOp) -> None:
        named: dict[str, list[Step]] = {}
        for step in graph.steps:
            for name in {result.name_hint for result in step.results}:
                named.setdefault(name, []).append(step)
        for name in self.order:
            if len(found := named.get(name, [])) != 1:
                raise IRError(f"%{name} names {len(found)} steps, not one", place(graph.location))
        steps = [named[name][0] for name in self.order]
        follows: dict[Step, list[Step]] = {}
        for earlier, later in pairwise(steps):
            follows.setdefault(later, []).append(earlier)
        add_control_deps(graph, follows)
