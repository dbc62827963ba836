"""Reads what ran from a trace of torch's profiler, as `export_chrome_trace` writes it."""

from __future__ import annotations

import json
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from irsched.dialects.errors import IRError

_ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset")
_TRANSFER = re.compile(r"[nr]ccl\w*Kernel|^link_transfer$")  # the last is the benchmarks' link
_OPERATOR = re.compile(r"(?!c10d::)\w+::\w+")


@dataclass(frozen=True)
class Event:
    """In nanoseconds."""

    name: str
    begin: float
    end: float
    category: str
    process: str
    thread: str
    launcher: str  # an id that a kernel shares with the operator that launched it


@dataclass(frozen=True)
class Profile:
    """The kernels of one operator are one event, under its name."""

    file: str
    on_gpu: bool
    compute: Sequence[Event]
    transfers: Sequence[Event]


def _event(raw: Any) -> Event | None:
    match raw:
        case {"ph": "X", "name": str(name), "ts": int() | float() as at, "dur": int() | float()}:
            if abs(at) < 1e17 and 0 <= raw["dur"] < 1e17:
                args = raw["args"] if isinstance(raw.get("args"), dict) else {}
                where = (str(raw.get(key)) for key in ("cat", "pid", "tid"))
                category, process, thread = where
                times, launcher = (at * 1e3, (at + raw["dur"]) * 1e3), args.get("External id", "")
                return Event(name, *times, category, process, thread, str(launcher))
    return None


def _outermost(events: Sequence[Event]) -> dict[Event, Event]:
    """For each event on the host within an operator, the operator that Python called."""
    found, current = {}, dict[tuple[str, str], Event]()
    for event in (x for x in events if x.category == "cpu_op"):
        outer = current.get(thread := (event.process, event.thread))
        if outer and event.begin < outer.end:
            found[event] = outer
        elif _OPERATOR.fullmatch(event.name):
            found[event] = current[thread] = event
    return found


def read_profile(text: str, file: str) -> Profile:
    try:
        data = json.loads(text)
    except json.JSONDecodeError as error:
        at = f"{file}:{error.lineno}:{error.colno}"
        raise IRError(f"this is not JSON: {error.msg}", at) from None
    except (ValueError, RecursionError):
        raise IRError("this JSON has too long a number, or nests too deeply", file) from None
    listed = data.get("traceEvents") if isinstance(data, dict) else data
    if not isinstance(listed, list):
        raise IRError("this has no traceEvents: write it with export_chrome_trace", file)
    events = sorted(filter(None, map(_event, listed)), key=lambda x: (x.begin, -x.end))
    outermost = _outermost(events)
    devices = Counter(x.process for x in events if x.category in _ON_GPU)
    if not devices:
        transfers = [x for x in events if x.name.startswith("gloo:")]
        return Profile(file, False, list(dict.fromkeys(outermost.values())), transfers)

    operators = {x.launcher: outer for x, outer in outermost.items() if x.launcher}
    busiest, transfers = devices.most_common(1)[0][0], []
    launches: dict[Event, list[Event]] = defaultdict(list)
    for event in (x for x in events if x.category in _ON_GPU and x.process == busiest):
        if _TRANSFER.search(event.name):
            transfers.append(event)
        else:
            launches[operators.get(event.launcher, event)].append(event)
    compute = [replace(x[0], name=owner.name, end=x[-1].end) for owner, x in launches.items()]
    return Profile(file, True, compute, transfers)
