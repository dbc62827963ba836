"""Plays a graph on the simulator, and keeps when each step ran."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from irsched.dialects.collectives import Collective, WaitOp
from irsched.dialects.errors import place
from irsched.dialects.graph import GraphOp
from irsched.dialects.ops import CallOp, ItemOp, KernelOp
from irsched.dialects.step import Step
from irsched.explain.units import counted, located, size
from irsched.passes.combining import is_pure_copy
from irsched.passes.estimate_costs import transferred
from irsched.passes.memory import Footprint
from irsched.passes.report import copies_in
from irsched.passes.timeline import Timeline, tasks_of

Kind = Literal["compute", "copy", "wait", "transfer"]


@dataclass(frozen=True)
class Span:
    """A transfer is on the link, and all else on the GPU. Times are in nanoseconds."""

    kind: Kind
    name: str
    begin: float
    end: float
    source: str = ""
    detail: str = ""
    step: int | None = None  # its place in the explained graph; for a wait, that of its start


@dataclass(frozen=True)
class Track:
    """One run of a graph, as it is drawn."""

    title: str
    note: str
    spans: Sequence[Span]
    step_ns: float
    exposed_ns: float
    memory: Sequence[tuple[float, int]] = ()  # the bytes that are held from each time on
    peak_bytes: int = 0


def name_of(step: Step) -> str:
    if isinstance(step, CallOp):
        return step.target.removeprefix("aten.").removesuffix(".default")
    if isinstance(step, ItemOp):
        return "read to the host"
    return step.target if isinstance(step, KernelOp) else step.name.removeprefix("irs.")


def mention(step: Step) -> str:
    return located(name_of(step), place(step.location))


class Playback:
    """Lists go by the places of `steps`."""

    def __init__(self, graph: GraphOp, steps: Sequence[Step]) -> None:
        self.graph, self.steps, self.tasks = graph, steps, tasks_of(steps)
        self.places = {step: n for n, step in enumerate(steps)}
        self.footprint, self.clock = Footprint(graph, steps), Timeline()
        self.reached: list[float] = []  # when the GPU comes to each step
        self.begins: list[float] = []  # the same, except for a transfer that has to queue
        self.ends: list[float] = []
        for task in self.tasks:
            self.reached.append(now := self.clock.now)
            queued = max(now, self.clock.link_free)
            self.clock.run(task)
            self.begins.append(queued if task.role == "start" else now)
            self.ends.append(self.clock.ends[task])
        self.starts = [n for n, task in enumerate(self.tasks) if task.role == "start"]

    def length(self, n: int) -> float:
        return self.ends[n] - self.begins[n]

    def on_link(self, begin: float, end: float) -> dict[int, float]:
        """The transfers that run between two times, with how long each does."""
        found, first = {}, bisect_right(self.starts, begin, key=self.ends.__getitem__)
        for n in map(self.starts.__getitem__, range(first, len(self.starts))):
            if self.begins[n] >= end:
                break
            found[n] = min(end, self.ends[n]) - max(begin, self.begins[n])
        return {n: time for n, time in found.items() if time > 0}

    def has_copy(self, step: Step) -> bool:
        return bool(copies_in(step, self.footprint.storages))

    def is_copy(self, step: Step) -> bool:
        """Whether it does nothing else."""
        nests = step.nests if isinstance(step, KernelOp) else ()
        return self.has_copy(step) and all(map(is_pure_copy, nests))

    def payload(self, start: Collective) -> str:
        buffers = start.read or start.written
        more = f" and {len(buffers) - 1} more" if len(buffers) > 1 else ""
        named = f" of %{name}{more}" if (name := buffers[0].name_hint) else ""
        return size(transferred(self.graph, start)) + named

    def spans(self) -> Iterator[Span]:
        for n, step in enumerate(self.steps):
            subject = step.start if isinstance(step, WaitOp) else step
            kind: Kind = "wait" if self.tasks[n].role == "block" else "compute"
            name, detail = name_of(subject), ""
            if isinstance(step, Collective):
                kind = "transfer"
                detail = f"{self.payload(step)}, {counted(step.settings['ranks'], 'rank')}"
            elif isinstance(step, WaitOp):
                name = f"wait for {name}"
            elif self.is_copy(step):
                kind = "copy"
            if self.length(n) or kind == "transfer":
                times, source = (self.begins[n], self.ends[n]), place(subject.location)
                yield Span(kind, name, *times, source, detail, self.places[subject])

    def track(self, title: str, note: str) -> Track:
        clock, live = self.clock, self.footprint.live
        times = [*self.reached, clock.now]
        memory = [(times[n], held) for n, held in enumerate(live) if not n or held != live[n - 1]]
        spans = list(self.spans())
        return Track(title, note, spans, clock.now, clock.exposed, memory, self.footprint.peak)
