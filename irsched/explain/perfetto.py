"""The timelines in Chrome's trace format, which Perfetto opens."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

from irsched.explain.analysis import Analysis
from irsched.explain.playback import Track

_LANES = {"GPU": 1, "link": 2}


def _events(graph: Analysis, track: Track) -> Iterator[dict[str, Any]]:
    yield {"ph": "M", "name": "process_name", "args": {"name": f"{graph.name}: {track.title}"}}
    for name, lane in _LANES.items():
        yield {"ph": "M", "name": "thread_name", "tid": lane, "args": {"name": name}}
    explained = graph.findings if track is graph.after else ()
    reasons = {x.step: x.reasons for finding in explained for x in finding.waits}
    for span in track.spans:
        args = {"source": span.source, "detail": span.detail}
        if span.kind == "wait" and span.step in reasons:
            args["why"] = " ".join(f"{x.cause.text}. {x.evidence}" for x in reasons[span.step])
        # In whole nanoseconds, or rounding would make neighbours overlap.
        begin, end = round(span.begin), round(span.end)
        yield {
            "ph": "X",
            "name": span.name,
            "cat": span.kind,
            "tid": _LANES["link" if span.kind == "transfer" else "GPU"],
            "ts": begin / 1e3,
            "dur": (end - begin) / 1e3,
            "args": {key: text for key, text in args.items() if text},
        }
    cap = {"cap": graph.cap.bytes} if graph.cap and track is graph.after else {}
    for time, held in track.memory:
        yield {"ph": "C", "name": "bytes", "ts": round(time) / 1e3, "args": {"held": held, **cap}}


def render(graphs: Sequence[Analysis]) -> str:
    tracks = [
        (graph, track)
        for graph in graphs
        for track in (graph.before, graph.after, graph.measured and graph.measured.track)
        if track
    ]
    events = [{"pid": pid, **x} for pid, pair in enumerate(tracks, 1) for x in _events(*pair)]
    return json.dumps({"traceEvents": events}) + "\n"
