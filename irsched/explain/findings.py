"""What each collective costs, and what the passes had to leave, grouped by source line."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from irsched.dialects.collectives import Collective
from irsched.dialects.errors import place
from irsched.dialects.graph import producer_of, users_of
from irsched.dialects.ops import ItemOp, MutateOp
from irsched.dialects.step import Step
from irsched.explain.causes import HOST, SLOWED, Cause, Causes, Reason
from irsched.explain.playback import Playback, mention, name_of
from irsched.explain.ties import origin_of
from irsched.explain.units import counted, duration
from irsched.passes.chain import rewrites_of
from irsched.passes.editor import remarks_on
from irsched.passes.estimate_costs import GPU_SMS, sms_of

_STAYS = "the copy stays: "


@dataclass(frozen=True)
class Wait:
    step: int  # the place of the collective
    ns: float
    context: str  # tells it from the others of its line
    reasons: Sequence[Reason]


@dataclass(frozen=True)
class Finding:
    """The collectives, or the reads to the host, of one origin."""

    name: str
    source: str
    detail: str
    steps: Sequence[int]
    cost_ns: float  # the waits, and what the work beside it loses
    exposed_ns: float
    reasons: Sequence[Reason]  # which add up to the cost
    waits: Sequence[Wait]


@dataclass(frozen=True)
class Remark:
    name: str
    source: str
    text: str
    steps: Sequence[int]
    ns: float  # that these steps take


def _context(played: Playback, step: Step) -> str:
    maker = next(filter(None, map(producer_of, reversed(step.values))), None)
    users = (user for result in step.finisher.results[:-1] for user in users_of(result))
    user = min(users, key=played.places.__getitem__, default=None)
    parts = [played.payload(step)] if isinstance(step, Collective) else []
    parts += [f"made by {mention(maker)}"] if maker else []
    parts += [f"needed by {mention(user)}"] if user else []
    return ", ".join(parts)


def merged(reasons: Iterable[Reason]) -> list[Reason]:
    """One for each cause, the largest first, with the evidence of its worst case."""
    by_cause: dict[Cause, list[Reason]] = defaultdict(list)
    for reason in reasons:
        by_cause[reason.cause].append(reason)
    sums = (
        replace(max(alike, key=lambda x: x.ns), ns=sum(x.ns for x in alike))
        for alike in by_cause.values()
    )
    return sorted(sums, key=lambda x: -x.ns)


def _waits(played: Playback, causes: Causes) -> Iterator[Wait]:
    steps = [x for x in played.steps if isinstance(x, Collective | ItemOp)]
    idle = {step: played.length(played.places[step.finisher]) for step in steps}
    for step in sorted(filter(idle.__getitem__, steps), key=lambda x: -idle[x]):
        n = played.places[step]
        reasons = [Reason(HOST, idle[step], "")] if isinstance(step, ItemOp) else causes.of(n)
        yield Wait(n, idle[step], _context(played, step), merged(reasons))


def _slowdowns(played: Playback) -> dict[int, float]:
    """What compute loses, shared among the transfers beside it by their time there."""
    lost: dict[int, float] = defaultdict(float)
    for n, task in enumerate(played.tasks):
        if task.role == "compute" and (extra := played.length(n) - task.cost) > 0:
            beside = played.on_link(played.begins[n], played.ends[n])
            total = sum(beside.values())
            for start, time in beside.items():
                lost[start] += extra * time / total
    return lost


def findings_of(played: Playback, causes: Causes) -> list[Finding]:
    """The costliest first."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for n, step in enumerate(played.steps):
        if isinstance(step, Collective | ItemOp):
            groups[origin_of(step)].append(n)
    waits, lost, findings = {x.step: x for x in _waits(played, causes)}, _slowdowns(played), []
    for places in groups.values():
        first, detail = played.steps[places[0]], counted(len(places), "read")
        own = sorted((waits[n] for n in places if n in waits), key=lambda x: -x.ns)
        reasons = [reason for wait in own for reason in wait.reasons]
        if isinstance(first, Collective):
            detail = (
                f"{counted(len(places), 'transfer')} among "
                f"{counted(first.settings['ranks'], 'rank')}, "
                f"{duration(sum(map(played.length, places)))} on the link"
            )
            if slowed := sum(lost.get(n, 0) for n in places):
                held = f"It holds {sms_of(first)} of the {GPU_SMS} multiprocessors."
                reasons.append(Reason(SLOWED, slowed, held))
        cost, exposed = sum(x.ns for x in reasons), sum(x.ns for x in own)
        name, source = name_of(first), place(first.location)
        findings.append(Finding(name, source, detail, places, cost, exposed, merged(reasons), own))
    return sorted(findings, key=lambda x: -x.cost_ns)


def _why_copied(played: Playback, step: Step) -> list[str]:
    reasons = [x.removeprefix(_STAYS) for x in remarks_on(step) if x.startswith(_STAYS)]
    if not reasons and played.has_copy(step):
        if step.label == "chunk" and rewrites_of(played.graph):
            reasons = ["a split collective works on chunks of a tensor that is also needed whole"]
        elif isinstance(step, MutateOp):
            reasons = ["elide-copies has not judged it"]
        else:
            reasons = ["it only moves data, as cat does, and no pass has recorded a reason"]
    part = "" if not reasons or played.is_copy(step) else " (a part of this kernel)"
    return [reason + part for reason in reasons]


def _grouped(played: Playback, texts: Sequence[Sequence[str]]) -> list[Remark]:
    groups: dict[tuple[str, str, str], list[int]] = defaultdict(list)
    for n, step in enumerate(played.steps):
        # Tokens and folders would only tell the layers of a model apart.
        plain = (re.sub(r" \(%[^ ]*\)|(?<= at )[^ ]*/|\birs\.", "", text) for text in texts[n])
        for text in dict.fromkeys(plain):
            groups[name_of(step), place(step.location), text].append(n)
    remarks = (Remark(*key, x, sum(map(played.length, x))) for key, x in groups.items())
    return sorted(remarks, key=lambda x: -x.ns)


def copies_of(played: Playback) -> list[Remark]:
    return _grouped(played, [_why_copied(played, step) for step in played.steps])


def refusals_of(played: Playback) -> list[Remark]:
    texts = [[x for x in remarks_on(step) if not x.startswith(_STAYS)] for step in played.steps]
    return _grouped(played, texts)
