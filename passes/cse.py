"""Merges calls that are sure to give equal results, where nobody can tell them apart."""

from __future__ import annotations

from dataclasses import dataclass

from irsched.dialects.graph import GraphOp, is_returned, overwriter_of
from irsched.dialects.ops import CallOp
from irsched.dialects.step import Step, version_of
from irsched.passes.editor import Editor, GraphPass, is_awaited

_KNOWN_PURE = ("aten.", "prims.", "python.")


def _is_mergeable(step: Step) -> bool:
    return (
        isinstance(step, CallOp)
        and step.target.startswith(_KNOWN_PURE)
        and step.target != "python.call"  # runs a function of the user's
        and not (step.effects or step.written or is_awaited(step))
        and not any(map(overwriter_of, step.fresh))
    )


def _identity(call: Step) -> object:
    operands = tuple((version_of(value), value.type) for value in call.values)
    # As text, since 1, 1.0 and True are equal, and so are 0.0 and -0.0.
    return call.target, repr(call.arguments), operands, call.result_types, frozenset(call.after)


@dataclass(frozen=True)
class MergeEqualCalls(GraphPass):
    """Compute equal calls once."""

    name = "irs-cse"

    def run(self, graph: GraphOp) -> None:
        seen: dict[object, Step] = {}
        with Editor(graph) as editor:
            for step in filter(_is_mergeable, editor.steps()):
                first = seen.setdefault(_identity(step), step)
                pairs = list(zip(step.fresh, first.fresh, strict=True))
                if first is not step and not any(all(map(is_returned, pair)) for pair in pairs):
                    for duplicate, original in pairs:
                        duplicate.replace_all_uses_with(original)
                    editor.remove(step, [first.token])
