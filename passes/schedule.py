"""Orders the steps so that collectives run beside compute, within a cap on memory.

It is a list scheduler that follows a simulated clock. Work that the next collective needs goes
first, so other work is left to fill the time until that collective's wait. Collectives keep their
order, so ranks cannot disagree whatever each one decides.
"""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

import numpy as np
from xdsl.dialects.builtin import UnitAttr

from irsched.dialects.collectives import Collective, WaitOp
from irsched.dialects.errors import IRError
from irsched.dialects.graph import GraphOp
from irsched.dialects.ops import ControlDepsOp, ItemOp
from irsched.dialects.step import Step
from irsched.passes.editor import Dependencies, Editor, GraphPass, arrange
from irsched.passes.estimate_costs import cost_of
from irsched.passes.memory import Footprint, default_allowance
from irsched.passes.timeline import Timeline, simulate

_DONE = -(1 << 60)


class _Budget:
    """Lets a step run early only if the rest, in their old order, would still keep to the cap."""

    def __init__(self, footprint: Footprint, cap: int) -> None:
        self.used_by, self.cap = footprint.used_by, cap
        self.live = np.array(footprint.live, dtype=np.int64)
        self.done = [False] * len(footprint.live)
        self.remaining = {buffer: list(buffer.users) for buffer in footprint.buffers}
        self.held: set[object] = set()
        self.in_use = self.frontier = 0

    def take(self, place: int) -> bool:
        new = [buffer for buffer in self.used_by[place] if buffer not in self.held]
        if place != self.frontier and self.in_use + sum(x.size for x in new) > self.cap:
            return False
        changes = [(self.frontier, buffer.users[0], buffer.size) for buffer in new]
        freed = 0
        for buffer in self.used_by[place]:
            users = self.remaining[buffer]
            while self.done[users[-1]]:
                users.pop()
            if users[-1] == place:
                last = next((x for x in reversed(users) if x != place and not self.done[x]), -1)
                changes.append((max(last + 1, self.frontier), place, -buffer.size))
                freed += buffer.size * (last < 0)
        for start, end, size in changes:
            self.live[start:end] += size
        if new and place > self.frontier and self.live[self.frontier : place].max() > self.cap:
            for start, end, size in changes:
                self.live[start:end] -= size
            return False
        self.held.update(new)
        self.in_use += sum(buffer.size for buffer in new) - freed
        self.done[place], self.live[place] = True, _DONE
        while self.done[self.frontier]:
            self.frontier += 1
        return True


def _list_schedule(graph: GraphOp, steps: Sequence[Step], cap: int) -> list[Step]:
    before, after = Dependencies(graph).numbered(steps)
    needed_by = [len(steps)] * len(steps)  # the place of the first transfer that needs each step
    for n in reversed(range(len(steps))):
        own = n if isinstance(steps[n], Collective | ItemOp) else len(steps)
        needed_by[n] = min([own, *(needed_by[other] for other in after[n])])
    budget, clock, order = _Budget(Footprint(graph, steps), cap), Timeline(), list[Step]()
    missing = list(map(len, before))
    urgent: list[tuple[float, int]] = []
    oldest: list[tuple[float, int]] = []
    arriving: list[tuple[float, int]] = []

    def release(n: int) -> None:
        if isinstance(step := steps[n], WaitOp | ItemOp):
            heapq.heappush(arriving, (clock.due(step), n))
        else:
            heapq.heappush(urgent, (needed_by[n], n))
            heapq.heappush(oldest, (0, n))

    def take_from(queue: list[tuple[float, int]]) -> int | None:
        while queue and budget.done[queue[0][1]]:
            heapq.heappop(queue)
        return heapq.heappop(queue)[1] if queue and budget.take(queue[0][1]) else None

    for n in range(len(steps)):
        if not missing[n]:
            release(n)
    while len(order) < len(steps):
        queues = (
            [arriving] if arriving and arriving[0][0] <= clock.now else [urgent, oldest, arriving]
        )
        chosen = next(n for n in map(take_from, queues) if n is not None)
        order.append(steps[chosen])
        clock.run(steps[chosen])
        for n in after[chosen]:
            missing[n] -= 1
            if not missing[n]:
                release(n)
    return order


def _sink_waits(graph: GraphOp, steps: Sequence[Step], cap: int) -> list[Step]:
    """Estimates err, so a wait goes to where its collective would end at half the speed."""
    after, footprint = Dependencies(graph).numbered(steps)[1], Footprint(graph, steps)
    ends, live = simulate(steps).ends, footprint.live
    places: list[float] = list(range(len(steps)))
    for n, step in enumerate(steps):
        if isinstance(step, WaitOp):
            kept = [(x.users[-1], x.size) for x in footprint.used_by[n]]
            safe, limit, at = (
                ends[step.start] + cost_of(step.start),
                min(after[n], default=len(steps)),
                n + 1,
            )
            while at < limit:
                extra = sum(size for last, size in kept if last < at)
                computes = not isinstance(steps[at], Collective | WaitOp)
                if live[at] + extra > cap or (
                    computes and ends[steps[at]] - cost_of(steps[at]) > safe
                ):
                    break
                live[at] += extra
                at += 1
            places[n] = at - 0.5 if at > n + 1 else n
    moved = sorted(range(len(steps)), key=places.__getitem__)
    runs = groupby(moved, lambda n: isinstance(steps[n], WaitOp))
    return [steps[n] for _, run in runs for n in sorted(run)]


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
class Schedule(GraphPass):
    """Overlap collectives with compute, and write the plan as control_deps."""

    name = "schedule"
    extra_memory_bytes: int | None = None  # the most that the new order may add to the peak

    def run(self, graph: GraphOp) -> None:
        if (self.extra_memory_bytes or 0) < 0:
            raise IRError("extra_memory_bytes cannot be negative")
        if not any(isinstance(step, Collective | ItemOp) for step in graph.steps):
            return
        with Editor(graph) as editor:
            for step in editor.steps():
                if isinstance(step, ControlDepsOp) and "plan" in step.attributes:
                    editor.remove(step, [])
        steps, extra = graph.steps, self.extra_memory_bytes
        peak = Footprint(graph, steps).peak
        cap = min(peak + (default_allowance(peak) if extra is None else extra), -_DONE)
        orders = [_list_schedule(graph, steps, cap), steps]
        orders.insert(0, _sink_waits(graph, orders[0], cap))
        _record(graph, min(orders, key=lambda order: round(simulate(order).now)))
