"""Has each matmul that is planned beside a collective leave it the SMs that it needs."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.dialects.builtin import IntegerAttr

from irsched.dialects.collectives import Collective
from irsched.dialects.graph import GraphOp
from irsched.dialects.step import Step
from irsched.passes.editor import GraphPass
from irsched.passes.estimate_costs import cost_of, sms_of
from irsched.passes.lower_to_kernels import operator_name
from irsched.passes.timeline import Timeline, tasks_of

_MATMULS = ("mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_", "_scaled_mm")
SHORTEST_NS = 10_000  # a shorter matmul holds nothing up for long


def spares_sms(step: Step, clock: Timeline) -> bool:
    """Whether it is a matmul for which that is cheaper, now, than letting the transfer end."""
    if operator_name(step) not in _MATMULS or (cost := cost_of(step)) < SHORTEST_NS:
        return False
    return clock.link_free - clock.now > cost * (clock.slowdown - 1)


@dataclass(frozen=True)
class ReserveSms(GraphPass):
    """Keep SMs free for collectives while matmuls run beside them."""

    name = "reserve-sms"

    def run(self, graph: GraphOp) -> None:
        clock, sms = Timeline(), 0
        for step, task in zip(steps := graph.steps, tasks_of(steps), strict=True):
            step.attributes.pop("spare_sms", None)
            if isinstance(step, Collective):
                sms = sms_of(step)
            elif spares_sms(step, clock):
                step.attributes["spare_sms"] = IntegerAttr(sms, 64)
            clock.run(task)
