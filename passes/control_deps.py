"""Adds an order of the user's choosing to a graph."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from io import StringIO
from itertools import pairwise

from xdsl.printer import Printer

from irsched.dialects.errors import IRError, place, suggestion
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


def _steps_by_name(graph: GraphOp) -> dict[str, Step]:
    """By the name of each result as it is printed: hints repeat, as in `%mm` and `%mm_1`."""
    printer, named = Printer(StringIO()), {}
    for value in (*graph.inputs, *(x for op in graph.block.ops for x in op.results)):
        name = printer.print_ssa_value(value)
        if isinstance(value.owner, Step):
            named[name] = value.owner
    return named


@dataclass(frozen=True)
class AddControlDeps(GraphPass):
    """Run the named steps in the given order. Name a step by a result, as the IR prints it."""

    name = "add-control-deps"
    order: tuple[str, ...] = ()

    def run(self, graph: GraphOp) -> None:
        named = _steps_by_name(graph)
        for name in self.order:
            if name not in named:
                nearest = suggestion(name, named)
                raise IRError(f"no step gives %{name}.{nearest}", place(graph.location))
        steps = [named[name] for name in self.order]
        follows: dict[Step, list[Step]] = {}
        for earlier, later in pairwise(steps):
            follows.setdefault(later, []).append(earlier)
        add_control_deps(graph, follows)
