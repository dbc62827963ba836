"""Looks for a fast order of a graph's steps within a cap on memory. Orders are lists of places.

A list scheduler that follows the simulated clock finds a good order, and a local search improves
it. Collectives keep their order, so ranks cannot disagree whatever each one finds.
"""

from __future__ import annotations

__lazy_modules__ = ["numpy"]  # a fifth of the time that a command takes to start

import heapq
import random
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

import numpy as np

from irsched.dialects.collectives import WaitOp
from irsched.dialects.graph import GraphOp
from irsched.passes.editor import Dependencies
from irsched.passes.memory import Footprint, base_peak
from irsched.passes.reserve_sms import spares_sms
from irsched.passes.timeline import Timeline, lower_bound, simulate, tasks_of

Order = list[int]
EFFORT = 100_000  # tasks that the local search may simulate
WORTHWHILE = 0.002  # of the step's time; estimates are no better than this
BACKLOG_NS, QUEUE_MUST_GAIN = 500_000, 0.03
COVERING_NS = 50_000  # a shorter matmul may be one of many small blocks, like any kernel
_DONE = -(1 << 60)


class _Budget:
    """Lets a step run early only if the rest, in their old order, would still keep to the cap."""

    def __init__(self, footprint: Footprint, cap: int) -> None:
        self.used_by, self.cap = footprint.used_by, cap
        self.live = np.array(footprint.live, dtype=np.int64)
        self.done = [False] * len(footprint.live)
        self.remaining = {buffer: list(buffer.users) for buffer in footprint.buffers}
        self.held = {buffer for buffer in footprint.buffers if buffer.is_input}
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


class Search:
    def __init__(self, graph: GraphOp, allowance: Callable[[int], int]) -> None:
        self.steps = graph.steps
        self.tasks, self.footprint = tasks_of(self.steps), Footprint(graph, self.steps)
        peak = base_peak(graph, self.footprint)
        self.cap = max(peak + allowance(peak), self.footprint.peak)
        self.before, self.after = Dependencies(graph).numbered(self.steps)
        self.given = list(range(len(self.steps)))
        self.waits = {n for n, step in enumerate(self.steps) if isinstance(step, WaitOp)}

    def time(self, order: Order) -> int:
        return round(simulate(map(self.tasks.__getitem__, order)).now)

    def listed(self, paced: bool) -> Order:
        """Work that the next transfer needs goes first, so other work is left to cover it.

        With `paced`, steps keep their old order while the link has enough to do.
        """
        tasks, end = self.tasks, len(self.tasks)
        needed_by = [end] * end  # the place of the first transfer that needs each step
        for n in reversed(self.given):
            own = end if tasks[n].role == "compute" or n in self.waits else n
            needed_by[n] = min([own, *(needed_by[other] for other in self.after[n])])
        budget, clock, order = _Budget(self.footprint, self.cap), Timeline(), Order()
        missing = list(map(len, self.before))
        urgent: list[tuple[float, int]] = []
        oldest: list[tuple[float, int]] = []
        arriving: list[tuple[float, int]] = []

        def release(n: int) -> None:
            if tasks[n].role == "block":
                heapq.heappush(arriving, (clock.due(tasks[n]), n))
            else:
                heapq.heappush(urgent, (needed_by[n], n))
                heapq.heappush(oldest, (0, n))

        def take_from(queue: list[tuple[float, int]]) -> int | None:
            while queue and budget.done[queue[0][1]]:
                heapq.heappop(queue)
            return heapq.heappop(queue)[1] if queue and budget.take(queue[0][1]) else None

        for n in self.given:
            if not missing[n]:
                release(n)
        while len(order) < end:
            arrived = bool(arriving) and arriving[0][0] <= clock.now
            queues = [arriving] * arrived + [urgent, oldest, arriving]
            backlog = clock.link_free - clock.now - tasks[budget.frontier].cost
            if paced and backlog > BACKLOG_NS:
                queues = [[(0, budget.frontier)]]
            chosen = next(n for n in map(take_from, queues) if n is not None)
            order.append(chosen)
            clock.run(tasks[chosen])
            for n in self.after[chosen]:
                missing[n] -= 1
                if not missing[n]:
                    release(n)
        return order

    def quick(self) -> Order:
        """A long queue of transfers keeps the host from launching compute, so it has to pay."""
        paced = min(self.listed(paced=True), self.given, key=self.time)
        eager = self.listed(paced=False)
        return eager if self.time(eager) < self.time(paced) * (1 - QUEUE_MUST_GAIN) else paced

    def moved(self, order: Order, source: int, target: int) -> Order:
        """Moves a step past others, and with it those of them that it is tied to."""
        earlier = target < source
        low, high = sorted((source, target))
        passed, edges = order[low : high + 1], self.before if earlier else self.after
        tied = {order[source]}
        for n in reversed(passed) if earlier else passed:
            if n in tied:
                tied.update(edges[n])
        return [
            *order[:low],
            *sorted(passed, key=lambda n: (n in tied) != earlier),
            *order[high + 1 :],
        ]

    def moves(self, chance: random.Random) -> Iterator[tuple[int, int]]:
        size = len(self.steps)
        for _ in range(min(EFFORT // size, 8 * size * size)):
            source = chance.randrange(size)
            reach = int(size ** chance.random()) + 1
            yield source, chance.randrange(max(0, source - reach), min(size, source + reach + 1))

    def improved(self, order: Order) -> Order:
        """Keeps each random move that is no slower, and gives the first order that was fastest."""
        best, least = order, self.time(order)
        time, bound = least, lower_bound(self.tasks, self.before)
        # A small graph can afford to wander among equal orders. A large one would be scrambled.
        wanders = len(order) ** 3 <= EFFORT
        for source, target in self.moves(random.Random(0)):
            if least * (1 - WORTHWHILE) <= bound:
                break
            if (trial := self.moved(order, source, target)) != order:
                took = self.time(trial)
                if took < time + wanders and max(self.footprint.live_in(trial)) <= self.cap:
                    order, time = trial, took
                    if time < least * (1 - WORTHWHILE):
                        best, least = order, time
        return best

    def with_late_waits(self, order: Order) -> Order:
        """Estimates err, so a wait goes to where its collective would end at half the speed."""
        tasks, live = [self.tasks[n] for n in order], self.footprint.live_in(order)
        ends, place = simulate(tasks).ends, {n: at for at, n in enumerate([*order, len(order)])}
        goals: dict[int, float] = dict(place)
        for n in filter(self.waits.__contains__, order):
            kept = [
                (max(place[user] for user in x.users), x.size) for x in self.footprint.used_by[n]
            ]
            (start,), at = self.tasks[n].awaits, place[n] + 1
            safe = ends[start] + start.cost
            limit = min((place[other] for other in self.after[n]), default=len(order))
            while at < limit:
                extra, task = sum(size for last, size in kept if last < at), tasks[at]
                computes = task.role != "start" and order[at] not in self.waits
                if live[at] + extra > self.cap or (computes and ends[task] - task.cost > safe):
                    break
                live[at] += extra
                at += 1
            goals[n] = at - 0.5 if at > place[n] + 1 else place[n]
        runs = groupby(sorted(order, key=goals.__getitem__), self.waits.__contains__)
        return [n for _, run in runs for n in sorted(run, key=place.__getitem__)]

    def with_matmuls_first(self, order: Order) -> Order:
        """A transfer that is due beside a kernel gets SMs only at its end, wherever they fall free.

        So the matmul that is to cover it, which leaves it SMs, passes the steps between the two.
        """
        trial, windows, clock, first = list(order), [], Timeline(), None
        for at, n in enumerate(order):
            if self.tasks[n].role == "start":
                first = at + 1
            elif first and self.tasks[n].cost >= COVERING_NS and spares_sms(self.steps[n], clock):
                if set(self.before[n]).isdisjoint(order[first:at]):
                    windows.append(window := slice(first, at + 1))
                    trial[window] = [n, *order[first:at]]
                first = None
            clock.run(self.tasks[n])
        live = self.footprint.live_in(trial)
        for window in windows:
            if max(live[window]) > self.cap:
                trial[window] = order[window]
        return trial

    def best(self) -> Order:
        order = self.improved(self.quick())
        for refined in (self.with_late_waits, self.with_matmuls_first):
            order = min(refined(order), order, key=self.time)
        return order

    def idle_times(self, order: Sequence[int]) -> list[float]:
        """For how long the GPU idles at each step, by its place in the graph."""
        clock = Timeline()
        idle = {n: clock.run(self.tasks[n]) for n in order}
        return [idle[n] for n in self.given]
