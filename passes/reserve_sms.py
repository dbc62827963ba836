"""Has each matmul that is planned beside a collective leave it the SMs that it needs."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.dialects.builtin import IntegerAttr

from irsched.dialects.collectives import Collective
from irsched.dialects.graph import GraphOp
from irsched.passes.editor import GraphPass
from irsched.passes.estimate_costs import sms_of
from irsched.passes.lower_to_kernels import operator_name
from irsched.passes.timeline import Timeline, tasks_of

_MATMULS = ("mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_", "_scaled_mm")
SHORTEST_NS = 10_000  # a shorter matmul holds nothing up for long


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
            elif operator_name(step) in _MATMULS and task.cost >= SHORTEST_NS:
                # Otherwise it is cheaper to let the transfer end first.
                if clock.link_free - clock.now > task.cost * (clock.slowdown - 1):
                    step.attributes["spare_sms"] = IntegerAttr(sms, 64)
            clock.run(task)
