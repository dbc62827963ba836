"""What a graph will do when it runs, in numbers."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath

from irsched.dialects.collectives import Collective, WaitOp
from irsched.dialects.errors import place
from irsched.dialects.graph import GraphOp, Storages, is_lent
from irsched.dialects.ops import CallOp, ControlDepsOp, FreeOp, KernelOp, MutateOp
from irsched.dialects.step import Step
from irsched.passes.combining import is_pure_copy
from irsched.passes.editor import Dependencies, remarks_on
from irsched.passes.estimate_costs import LAUNCH_NS, cost_of
from irsched.passes.lower_to_kernels import operator_name
from irsched.passes.memory import Footprint
from irsched.passes.timeline import Timeline, lower_bound, simulate, tasks_of

NOTABLE_SHARE = 0.05  # of the predicted step
_ARITHMETIC = re.compile(r"(^|_)(add|badd)?b?m[mv](_|$)|attention|conv|linalg|fft|rnn")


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
    slow: tuple[str, ...]  # a warning for each of those that costs time which a kernel could save
    remarks: tuple[str, ...]  # why each copy stays and each fusion is refused

    def __str__(self) -> str:
        return "\n".join(
            [
                f"{self.kernels} kernels, {self.copies} copies, {self.collectives} collectives, "
                f"{self.peak_bytes:,} bytes at the peak",
                f"predicted: {self.step_us:.1f} us a step, {self.exposed_us:.1f} us exposed, "
                f"at least {self.lower_bound_us:.1f} us",
                f"library calls: {', '.join(self.calls) or 'none'}",
                *self.slow,
                *self.remarks,
            ]
        )


def copies_in(step: Step, storages: Storages) -> int:
    moves = [[0, 1]] if isinstance(step, MutateOp) else []
    if isinstance(step, KernelOp):
        moves = [[x.buffer for x in nest.accesses] for nest in step.nests if is_pure_copy(nest)]
    touched = ({storages[step.values[slot]] for slot in slots} for slots in moves)
    return sum(len(both) > 1 and not all(map(is_lent, both)) for both in touched)


def _slow_calls(steps: Sequence[Step], step_ns: float) -> Iterator[str]:
    """Only torch's own operators are judged, since what any other does is unknown."""
    unfused, flexible = defaultdict[str, list[Step]](list), list[Step]()
    for step in steps:
        if isinstance(step, CallOp) and (name := operator_name(step)):
            unfused[step.target] += [] if _ARITHMETIC.search(name) else [step]
        elif step.target == "python.call" and "flex_attention" in (step.values[0].name_hint or ""):
            flexible.append(step)

    def warning(step: Step, text: str) -> str:
        return f"{place(step.location) or step.describe()}: slow: {text}"

    # Its prediction leaves the scores out, so its share says nothing.
    for step in flexible[:1]:
        yield warning(step, "flex_attention runs unfused, and writes all its scores to memory")
    for target, calls in unfused.items():
        moving = sum(max(0, cost_of(call) - LAUNCH_NS) for call in calls)
        if moving > NOTABLE_SHARE * step_ns:
            text = f"{target} is not fused, and its memory traffic takes {moving / step_ns:.0%}"
            yield warning(max(calls, key=cost_of), f"{text} of the step")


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
        slow=tuple(_slow_calls(steps, timeline.now)),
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
