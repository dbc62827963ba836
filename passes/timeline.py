"""Predicts when steps run, on two resources: the GPU and the link."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from irsched.dialects.collectives import Collective, WaitOp
from irsched.dialects.graph import producer_of
from irsched.dialects.ops import ItemOp
from irsched.dialects.step import Step
from irsched.passes.estimate_costs import GPU_SMS, cost_of, sms_of


def slowdown_beside(start: Collective) -> float:
    """Compute takes this many times as long without the SMs that a collective holds."""
    return GPU_SMS / (GPU_SMS - sms_of(start))


@dataclass(eq=False, slots=True)
class Task:
    """A step, as far as its timing goes. One that blocks ends `cost` after what it `awaits`."""

    role: Literal["compute", "start", "block"]
    cost: float
    awaits: Sequence[Task] = ()
    slowdown: float = 1  # that a transfer causes


def tasks_of(steps: Iterable[Step]) -> list[Task]:
    """A read to the host starts as soon as its operands exist."""
    tasks: dict[Step, Task] = {}
    for step in steps:
        if isinstance(step, WaitOp):
            tasks[step] = Task("block", 0, [tasks[step.start]])
        elif isinstance(step, ItemOp):
            sources = [tasks[x] for x in map(producer_of, step.values) if x]
            tasks[step] = Task("block", cost_of(step), sources)
        elif isinstance(step, Collective):
            tasks[step] = Task("start", cost_of(step), slowdown=slowdown_beside(step))
        else:
            tasks[step] = Task("compute", cost_of(step))
    return list(tasks.values())


@dataclass(slots=True)
class Timeline:
    """In nanoseconds. Collectives queue on the link in the order in which they start."""

    now: float = 0
    link_free: float = 0
    exposed: float = 0  # for how long the GPU has only waited
    slowdown: float = 1
    ends: dict[Task, float] = field(default_factory=dict)

    def due(self, task: Task) -> float:
        return max([0, *map(self.ends.__getitem__, task.awaits)]) + task.cost

    def run(self, task: Task) -> float:
        """Gives the time for which the GPU idles."""
        idle = 0.0
        if task.role == "start":
            self.ends[task] = self.link_free = max(self.now, self.link_free) + task.cost
            self.slowdown = task.slowdown
            return idle
        if task.role == "block":
            idle = max(0, self.due(task) - self.now)
            self.now += idle
            self.exposed += idle
        else:
            # A matmul does without those SMs to its end, or else waits for the transfer's end.
            if self.link_free > self.now:
                self.now += min(task.cost * (self.slowdown - 1), self.link_free - self.now)
            self.now += task.cost
        self.ends[task] = self.now
        return idle


def simulate(tasks: Iterable[Task]) -> Timeline:
    timeline = Timeline()
    for task in tasks:
        timeline.run(task)
    return timeline


def lower_bound(tasks: Sequence[Task], before: Sequence[Sequence[int]]) -> float:
    """A time that no order can beat. `before` has the predecessors of each task."""
    link, compute = (sum(x.cost for x in tasks if x.role == role) for role in ("start", "compute"))
    ready: list[float] = []  # when what follows a task may begin, with unlimited GPUs
    ideal = Timeline()
    for task, earlier in zip(tasks, before, strict=True):
        ideal.now = max((ready[n] for n in earlier), default=0)
        if task.role == "compute":
            ideal.now = ideal.ends[task] = ideal.now + task.cost
        else:
            ideal.run(task)
        ready.append(ideal.now)
    least = min((x.slowdown for x in tasks if x.role == "start"), default=1)
    return max([compute + link - min(compute, link / least), link, *ready])
