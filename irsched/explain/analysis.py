"""Runs passes on a graph, and gathers all that is said about it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from irsched.dialects.collectives import Collective, WaitOp
from irsched.dialects.graph import GraphOp
from irsched.dialects.ops import ControlDepsOp, FreeOp
from irsched.dialects.step import Step
from irsched.dialects.verifier import verify
from irsched.explain.causes import Causes
from irsched.explain.findings import Finding, Remark, copies_of, findings_of, refusals_of
from irsched.explain.measured import Comparison, compare
from irsched.explain.playback import Playback, Track
from irsched.explain.profile import Profile
from irsched.explain.units import size
from irsched.passes.editor import Editor, GraphPass
from irsched.passes.estimate_costs import CostedPass, cost_of
from irsched.passes.memory import CappedPass, base_peak
from irsched.passes.pipeline import OVERLAP, collector_paused
from irsched.passes.schedule import Schedule
from irsched.passes.search import Search
from irsched.passes.timeline import lower_bound


@dataclass(frozen=True)
class Cap:
    bytes: int
    exact: bool
    note: str


@dataclass(frozen=True)
class Analysis:
    name: str
    costs: str  # where the times come from
    before: Track
    after: Track
    compute_ns: float  # with the findings' costs, it adds up to the step
    lower_bound_ns: float
    cap: Cap | None
    findings: Sequence[Finding]
    copies: Sequence[Remark]
    refusals: Sequence[Remark]
    measured: Comparison | None


def _is_plan(step: Step) -> bool:
    return isinstance(step, ControlDepsOp) and "plan" in step.attributes


def _played(graph: GraphOp, hardware: CostedPass) -> Playback:
    """Plays a copy without the plan and the frees, whose edges only restate the order."""
    with Editor(copy := graph.clone()) as editor:
        for step in editor.steps():
            if _is_plan(step) or isinstance(step, FreeOp):
                editor.remove(step, [])
    hardware.model().annotate(copy)
    return Playback(copy, copy.steps)


def _without_overlap(played: Playback) -> Track:
    steps: list[Step] = []
    for step in played.steps:
        if not isinstance(step, WaitOp):
            steps += [step, step.finisher] if isinstance(step, Collective) else [step]
    return Playback(played.graph, steps).track(
        "Without overlap",
        "A baseline, not an earlier order: the same steps, waiting at once for each collective.",
    )


def _costs(hardware: CostedPass, given: bool, estimated: bool) -> str:
    """Costs that the IR came with stay, whatever hardware the passes are told."""
    link = f"the link {hardware.link}"
    if hardware.latency_us is not None:
        link = f"a link of {hardware.latency_us:g} us and {hardware.bus_gb_per_s:g} GB/s"
    model = f"predicted for an {hardware.gpu.upper()} and {link}"
    if not given:
        return f"Times are {model}."
    return "Times are the predictions in the IR." + f" Steps without one are {model}." * estimated


def _costed(steps: Sequence[Step]) -> int:
    return sum(bool(cost_of(step)) for step in steps)


def _cap(capped: CappedPass | None, base: int | None, before: Track, after: Track) -> Cap:
    unknown = ["the peak before scheduling"] * (base is None) + ["the allowance"] * (not capped)
    peak, capped = before.peak_bytes if base is None else base, capped or CappedPass()
    extra = capped.allowance(peak) + capped.spare
    note = f"The cap is a peak of {size(peak)} plus an allowance of {size(extra)}."
    if unknown:
        note += f" That is assumed, since the IR does not record {' or '.join(unknown)}."
    return Cap(max(peak + extra, after.peak_bytes), not unknown, note)


@collector_paused()
def analyse(
    graph: GraphOp,
    passes: Sequence[GraphPass] = (),
    compiled_with: Sequence[GraphPass] = (),
    profile: Profile | None = None,
) -> Analysis:
    """`passes` change the graph. `compiled_with` are those that it has been through."""
    stages = [*passes, *compiled_with]
    named = next((x for x in stages if isinstance(x, CostedPass)), None)
    hardware = named or CostedPass()
    given = named not in compiled_with and bool(_costed(graph.steps))
    capped = next((x for x in stages if isinstance(x, CappedPass)), None)
    base = base_peak(graph) if "base_peak_bytes" in graph.attributes else None
    planned, before = base is not None or any(map(_is_plan, graph.steps)), None
    for stage in passes:
        if before is None and isinstance(stage, OVERLAP):
            title = "Before scheduling again" if planned else "Before scheduling"
            note = "The graph as it is before any of the passes that overlap communication."
            before = _played(graph, hardware).track(title, note)
        if stage is capped and base is None:
            base = base_peak(graph)
        stage.run(graph)
    if passes:
        verify(graph)

    played = _played(graph, hardware)
    if any(isinstance(stage, Schedule) for stage in stages):
        blind = " It knew no costs: run estimate-costs first." * (not _costed(graph.steps))
        after = played.track("After scheduling", f"The order that the scheduler chose.{blind}")
    elif planned and not passes:
        after = played.track("As compiled", "The order that the scheduler left in the IR.")
    else:
        title = "After the passes" if passes else "As given"
        after = played.track(
            title, "The order in the IR. The schedule pass was not run on it here."
        )
    before = before or _without_overlap(played)
    cap = _cap(capped, base, before, after) if capped or planned else None
    search = Search(played.graph, lambda peak: 0)
    limit = math.inf if cap is None else cap.bytes if cap.exact else None
    return Analysis(
        name=graph.sym_name.data,
        costs=_costs(hardware, given, bool(named) or _costed(played.steps) > _costed(graph.steps)),
        before=before,
        after=after,
        compute_ns=sum(task.cost for task in played.tasks if task.role == "compute"),
        lower_bound_ns=lower_bound(played.tasks, search.before),
        cap=cap,
        findings=findings_of(played, Causes(played, search, limit)),
        copies=copies_of(played),
        refusals=refusals_of(played),
        measured=compare(played, profile) if profile else None,
    )
