"""Predicts when steps run, on two resources: the GPU and the link."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from irsched.dialects.collectives import Collective, WaitOp
from irsched.dialects.graph import producer_of
from irsched.dialects.ops import ItemOp
from irsched.dialects.step import Step
from irsched.passes.editor import Dependencies
from irsched.passes.estimate_costs import cost_of

# Compute takes this many times as long while the link is busy, since NCCL holds SMs.
SLOWDOWN = 1.2


@dataclass
class Timeline:
    """In nanoseconds. Collectives queue on the link in the order in which they start."""

    now: float = 0
    link_free: float = 0
    exposed: float = 0  # for how long the GPU has only waited
    ends: dict[Step, float] = field(default_factory=dict)

    def due(self, step: WaitOp | ItemOp) -> float:
        """When what a step blocks for is there. A read starts as soon as its operands exist."""
        if isinstance(step, WaitOp):
            return self.ends[step.start]
        ready = (self.ends[x] for x in map(producer_of, step.operands) if x)
        return max(ready, default=0) + cost_of(step)

    def run(self, step: Step) -> None:
        cost = cost_of(step)
        if isinstance(step, Collective):
            self.ends[step] = self.link_free = max(self.now, self.link_free) + cost
            return
        if isinstance(step, WaitOp | ItemOp):
            idle = max(0, self.due(step) - self.now)
            self.now, self.exposed = self.now + idle, self.exposed + idle
        else:
            slowed = min(cost, max(0, self.link_free - self.now) / SLOWDOWN)
            self.now += cost + slowed * (SLOWDOWN - 1)
        self.ends[step] = self.now


def simulate(steps: Iterable[Step]) -> Timeline:
    timeline = Timeline()
    for step in steps:
        timeline.run(step)
    return timeline


def lower_bound(dependencies: Dependencies, steps: Sequence[Step]) -> float:
    """A time that no order of these steps can beat."""
    link = sum(cost_of(step) for step in steps if isinstance(step, Collective))
    compute = sum(cost_of(step) for step in steps if not isinstance(step, ItemOp)) - link
    ready: dict[Step, float] = {}  # when what follows a step may begin, with unlimited GPUs
    arrivals: dict[Step, float] = {}
    link_free = 0.0
    for step in steps:
        ready[step] = max((ready[x] for x in dependencies.predecessors(step)), default=0)
        if isinstance(step, Collective):
            arrivals[step] = link_free = max(ready[step], link_free) + cost_of(step)
        elif isinstance(step, WaitOp):
            ready[step] = max(ready[step], arrivals[step.start])
        else:
            ready[step] += cost_of(step)
    return max([compute + link - min(compute, link / SLOWDOWN), *ready.values()])
