"""The explanation as a few lines for a terminal."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence, Sized

from irsched.explain.analysis import Analysis
from irsched.explain.causes import QUEUED, Reason
from irsched.explain.findings import Finding, merged
from irsched.explain.units import counted, duration, located, size

SHOWN = 5  # entries of each list


def verdict(graphs: Sequence[Analysis]) -> tuple[str, str]:
    """Which collective costs most over all graphs, and why."""
    lines: dict[tuple[str, str], list[Reason]] = defaultdict(list)
    for finding in (finding for graph in graphs for finding in graph.findings if finding.cost_ns):
        lines[finding.name, finding.source] += finding.reasons
    if not lines:
        return "No time is lost to communication.", ""
    costs = {line: sum(x.ns for x in reasons) for line, reasons in lines.items()}
    worst, step = max(costs, key=costs.__getitem__), sum(x.after.step_ns for x in graphs)
    reason, over = merged(lines[worst])[0], f", over {len(graphs)} graphs" * (len(graphs) > 1)
    # The fault may then lie with another collective, which the evidence names.
    worst_case = f" The worst case: {reason.evidence}" * (reason.cause is QUEUED)
    return (
        f"{located(*worst)} costs most: {duration(costs[worst])}, "
        f"or {costs[worst] / step:.1%} of a {duration(step)} step{over}.",
        f"{reason.cause.text} ({duration(reason.ns)} of that).{worst_case}",
    )


def _line(ns: float, text: str) -> str:
    return f"{duration(ns):>12}  {text}"


def _more(entries: Sized) -> list[str]:
    return [f"{'':14}and {len(entries) - SHOWN:,} more, on the page"] * (len(entries) > SHOWN)


def _finding(finding: Finding) -> Iterator[str]:
    yield _line(finding.cost_ns, f"{finding.name} {finding.source} ({finding.detail})")
    for reason in finding.reasons:
        yield f"{'':4}{_line(reason.ns, reason.cause.text)}."
        yield from [f"{'':18}{reason.evidence}"] * bool(reason.evidence)
    for wait in finding.waits[:1]:
        yield f"{'':14}The longest wait is {duration(wait.ns)}: {wait.context}."


def _lines(graph: Analysis) -> Iterator[str]:
    yield f"@{graph.name}: {graph.costs}"
    for track in (graph.before, graph.after):
        rest = f"{duration(track.exposed_ns)} exposed, peak {size(track.peak_bytes)}"
        yield _line(track.step_ns, f"{track.title}: {rest}")
        yield f"{'':14}{track.note}"
    yield _line(graph.lower_bound_ns, "Lower bound: no order of these steps is faster")
    if graph.cap:
        yield f"{size(graph.cap.bytes):>12}  {graph.cap.note}"
    if costly := [x for x in graph.findings if x.cost_ns]:
        yield from ("", "What communication costs:")
        yield from (line for finding in costly[:SHOWN] for line in _finding(finding))
        yield from _more(costly)
    for title, remarks in (("Copies that stay", graph.copies), ("Refused fusions", graph.refusals)):
        yield from ["", f"{title}:"] * bool(remarks)
        for x in remarks[:SHOWN]:
            yield _line(x.ns, f"{x.name} {x.source} ({counted(len(x.steps), 'step')}): {x.text}")
        yield from _more(remarks)
    if measured := graph.measured:
        track = measured.track
        yield from ("", f"Measured: {track.note}")
        yield _line(track.step_ns, f"a step, predicted {duration(graph.after.step_ns)}")
        yield _line(track.exposed_ns, f"exposed, predicted {duration(graph.after.exposed_ns)}")
        yield _line(measured.idle_ns, "with nothing running")
        for row in measured.rows[:SHOWN]:
            predicted = duration(row.predicted_ns)
            yield _line(row.measured_ns, f"{row.name} {row.source}, predicted {predicted}")
        yield from _more(measured.rows)


def render(graphs: Sequence[Analysis]) -> str:
    lines = [*filter(None, verdict(graphs)), *(x for graph in graphs for x in ("", *_lines(graph)))]
    # Names come from the IR, and must not steer the terminal or start a line.
    return "\n".join("".join(x if x.isprintable() else ascii(x)[1:-1] for x in y) for y in lines)
