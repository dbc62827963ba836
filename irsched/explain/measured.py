"""Finds a run of a graph in a profile, and sets each step's time beside its prediction."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from irsched.backend.names import Names
from irsched.dialects.errors import IRError, place
from irsched.dialects.ops import CallOp, KernelOp
from irsched.dialects.step import Step
from irsched.explain.playback import Kind, Playback, Span, Track, name_of
from irsched.explain.profile import Event, Profile
from irsched.explain.units import counted, duration

SKEW_NS = 2000  # by which the clocks of two streams may disagree
_GENERATED = "a generated kernel"  # equal kernels share the first one's name, so all count alike


@dataclass(frozen=True)
class Row:
    name: str
    source: str
    steps: Sequence[int]
    predicted_ns: float
    measured_ns: float


@dataclass(frozen=True)
class Comparison:
    track: Track
    idle_ns: float  # in which nothing runs at all, as when the host is behind
    rows: Sequence[Row]  # the largest difference first


def _key(step: Step) -> str:
    if isinstance(step, CallOp):
        return "::".join(step.target.split(".")[:2])
    return _GENERATED if isinstance(step, KernelOp) else ""


def _match_compute(played: Playback, profile: Profile) -> dict[int, Event]:
    """The last stretch of the profile that has the graph's calls and kernels in their order."""
    targets = {step.target for step in played.steps if isinstance(step, KernelOp)}
    generated = {Names().fresh(f"{target}_kernel") for target in targets}
    keys = [
        _GENERATED if {x.name, re.sub(r"_\d+$", "", x.name)} & generated else x.name
        for x in profile.compute
    ]
    # With a letter for each key, this is a search for a substring.
    common = set(keys).intersection(filter(None, map(_key, played.steps)))
    letters = {key: chr(n) for n, key in enumerate(common)}
    wanted = {n: letters[_key(x)] for n, x in enumerate(played.steps) if _key(x) in letters}
    events = [x for x, key in zip(profile.compute, keys, strict=True) if key in letters]
    at = "".join(letters[key] for key in keys if key in letters).rfind("".join(wanted.values()))
    return dict(zip(wanted, events[at:], strict=False)) if at >= 0 else {}


def _match_transfers(
    played: Playback, profile: Profile, compute: dict[int, Event]
) -> dict[int, Event]:
    """Each begins after the work before its start, and ends before the work after its wait."""
    earliest, latest = [-math.inf], [math.inf]
    for n in range(len(played.steps)):
        earliest.append(compute[n].end - SKEW_NS if n in compute else earliest[-1])
    for n in reversed(range(len(played.steps))):
        latest.append(compute[n].begin + SKEW_NS if n in compute else latest[-1])
    latest.reverse()
    limits = [(earliest[n], latest[played.places[played.steps[n].finisher]]) for n in played.starts]
    transfers = profile.transfers
    fitting = [
        at
        for at in range(len(transfers) - len(limits) + 1)
        if all(
            low <= transfers[n].begin and transfers[n].end <= high
            for n, (low, high) in enumerate(limits, at)
        )
    ]
    if not fitting or not limits:
        return {}
    # If no work precedes any of them, those of earlier runs fit too.
    at = fitting[-1] if limits[-1][0] == -math.inf else fitting[0]
    return dict(zip(played.starts, transfers[at:], strict=False))


def _gaps(spans: Iterable[Span], end: float) -> Iterator[tuple[float, float]]:
    """The times up to `end` that no span covers."""
    until = 0.0
    for begin, finish in [*sorted((x.begin, x.end) for x in spans), (end, end)]:
        if begin > until:
            yield until, begin
        until = max(until, finish)


def _rows(played: Playback, matched: dict[int, Event]) -> list[Row]:
    groups: dict[tuple[str, str], list[int]] = defaultdict(list)
    for n in matched:
        groups[name_of(played.steps[n]), place(played.steps[n].location)].append(n)
    rows = (
        Row(*key, x, sum(map(played.length, x)), sum(matched[n].end - matched[n].begin for n in x))
        for key, x in groups.items()
    )
    return sorted(rows, key=lambda row: -abs(row.measured_ns - row.predicted_ns))


def compare(played: Playback, profile: Profile) -> Comparison:
    compute = _match_compute(played, profile)
    launched = [x for x in played.steps if _key(x) and (profile.on_gpu or isinstance(x, CallOp))]
    transfers = _match_transfers(played, profile, compute) if compute or not launched else {}
    if not (matched := compute | transfers):
        raise IRError(
            f"found no run of @{played.graph.sym_name.data} in this profile: "
            "give the final IR that ran, as IRSCHED_DUMP_DIR writes it",
            profile.file,
        )
    begin, end = min(x.begin for x in matched.values()), max(x.end for x in matched.values())
    places = {id(event): n for n, event in matched.items()}

    def span(kind: Kind, event: Event) -> Span:
        times = max(begin, event.begin) - begin, min(end, event.end) - begin
        if (n := places.get(id(event))) is None:
            return Span(kind, event.name, *times, detail="not matched to a step")
        step, detail = played.steps[n], f"predicted: {duration(played.length(n))}"
        kind = "copy" if played.is_copy(step) else kind
        return Span(kind, name_of(step), *times, place(step.location), detail, n)

    work = [span("compute", x) for x in profile.compute if x.end > begin and x.begin < end]
    link = [span("transfer", x) for x in profile.transfers if x.end > begin and x.begin < end]
    idle = [Span("wait", "idle", *gap) for gap in _gaps(work + link, end - begin)]
    waits = [Span("wait", "only the link runs", *gap) for gap in _gaps(work + idle, end - begin)]
    exposed, unused = (sum(x.end - x.begin for x in spans) for spans in (waits, idle))
    keyed = counted(sum(map(bool, map(_key, played.steps))), "step")
    note = (
        f"The last run in the profile, on the {'GPU' if profile.on_gpu else 'CPU'}. It matches "
        f"{len(compute):,} of {keyed} of compute "
        f"and {len(transfers):,} of {counted(len(played.starts), 'transfer')}."
    )
    spans = sorted(work + waits + link, key=lambda x: x.begin)
    return Comparison(
        Track("Measured", note, spans, end - begin, exposed), unused, _rows(played, matched)
    )
