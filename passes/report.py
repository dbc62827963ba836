"""What a graph will do when it runs, in numbers."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import PurePath

from irsched.dialects.collectives import Collective, WaitOp
from irsched.dialects.errors import place
from irsched.dialects.graph import GraphOp, Storages, is_lent
from irsched.dialects.ops import CallOp, ControlDepsOp, FreeOp, KernelOp, MutateOp
from irsched.dialects.step import Step
from irsched.passes.combining import is_pure_copy
from irsched.passes.editor import Dependencies, remarks_on
from irsched.passes.memory import Footprint
from irsched.passes.timeline import Timeline, lower_bound, simulate, tasks_of


@dataclass(frozen=True)
class Report:
    kernels: int  # launches of generated kernels
    copies: int  # plain copies into or out of a buffer that the program allocates
    collectives: int
    peak_bytes: int  # beyond the inputs
    step_us: float  # the three times are predicted
    exposed_us: float  # in which only the link is busy
    lower_bound_us: float  # that no order of the same steps can beat
    calls: tuple[str, ...]  # the operators that stay library calls
    remarks: tuple[str, ...]  # why each copy stays and each fusion is refused

    def __str__(self) -> str:
        return "\n".join(
            [
                f"{self.kernels} kernels, {self.copies} copies, {self.collectives} collectives, "
                f"{self.peak_bytes:,} bytes at the peak",
                f"predicted: {self.step_us:.1f} us a step, {self.exposed_us:.1f} us exposed, "
                f"at least {self.lower_bound_us:.1f} us",
                f"library calls: {', '.join(self.calls) or 'none'}",
                *self.remarks,
            ]
        )


def copies_in(step: Step, storages: Storages) -> int:
    moves = [[0, 1]] if isinstance(step, MutateOp) else []
    if isinstance(step, KernelOp):
        moves = [[x.buffer for x in nest.accesses] for nest in step.nests if is_pure_copy(nest)]
    touched = ({storages[step.values[slot]] for slot in slots} for slots in moves)
    return sum(len(both) > 1 and not all(map(is_lent, both)) for both in touched)


def report_on(graph: GraphOp) -> Report:
    steps = graph.steps
    footprint, timeline = Footprint(graph, steps), simulate(tasks := tasks_of(steps))
    return Report(
        kernels=sum(isinstance(step, KernelOp) for step in steps),
        copies=sum(copies_in(step, footprint.storages) for step in steps),
        collectives=sum(isinstance(step, Collective) for step in steps),
        peak_bytes=footprint.peak,
        step_us=timeline.now / 1e3,
        exposed_us=timeline.exposed / 1e3,
        lower_bound_us=lower_bound(tasks, Dependencies(graph).numbered(steps)[0]) / 1e3,
        calls=tuple(sorted({step.target for step in steps if isinstance(step, CallOp)})),
        remarks=tuple(
            f"{place(step.location) or step.describe()}: {remark}"
            for step in steps
            for remark in remarks_on(step)
        ),
    )


def schedule_of(graph: GraphOp) -> str:
    """A line for each step that does something, with the time at which it should begin."""
    timeline, lines = Timeline(), [f"{'us':>9}  {'step':<44}  source"]
    for step, task in zip(steps := graph.steps, tasks_of(steps), strict=True):
        began, idle = timeline.now, timeline.run(task)
        what = f"{step.name.removeprefix('irs.')} {step.target}".strip()
        if isinstance(step, Collective):
            what = f"start {what}, due at {timeline.ends[task] / 1e3:.1f}"
        elif isinstance(step, WaitOp):
            kind = step.start.name.removeprefix("irs.")
            what = f"wait for {kind}, {f'{idle / 1e3:.1f} us exposed' if idle else 'hidden'}"
        if not isinstance(step, ControlDepsOp | FreeOp):
            lines.append(f"{began / 1e3:9.1f}  {what:<44}  {PurePath(place(step.location)).name}")
    return "\n".join(lines)
