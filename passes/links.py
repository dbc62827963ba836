"""How long collectives take. Every rank reads the same tables, so nothing here is measured."""

from __future__ import annotations

import json
import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from irsched.dialects.errors import IRError, suggestion

FORMAT = 1  # of a profile
MAX_PROFILE_BYTES = 1 << 20
GB_PER_S_PER_SM = 22
KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")

Table = Sequence[Sequence[float]]  # bytes of the larger buffer, and microseconds; rising


def _share(kind: str, ranks: int) -> float:
    """How much of the larger buffer each rank sends."""
    ring = (ranks - 1) / ranks
    return 2 * ring if kind == "all_reduce" else ring if kind in KINDS else 1


@dataclass(frozen=True)
class Group:
    """Times on `ranks` ranks whose numbers are `stride` apart."""

    ranks: int
    stride: int
    tables: Mapping[str, Table]

    def microseconds(self, kind: str, full_bytes: int, ranks: int) -> float:
        """Other kinds and other numbers of ranks cost what sends as many bytes."""
        listed = kind if kind in KINDS else "all_gather"
        size, table = (
            full_bytes * _share(kind, ranks) / _share(listed, self.ranks),
            self.tables[listed],
        )
        if size <= table[0][0]:
            return table[0][1]
        at = min(bisect_left(table, size, key=lambda row: row[0]), len(table) - 1)
        (low, early), (high, late) = table[at - 1], table[at]
        return early + (late - early) * (size - low) / (high - low)

    @property
    def sms(self) -> int:
        """How many a collective holds. NCCL takes about as many as can feed the link."""
        (low, early), (high, late) = self.tables["all_gather"][-2:]
        gb_per_s = (high - low) * _share("all_gather", self.ranks) / max(1e-3, late - early) / 1e3
        return min(32, 4 * max(1, round(gb_per_s / GB_PER_S_PER_SM / 4)))


@dataclass(frozen=True)
class Link:
    groups: Sequence[Group]

    def group(self, ranks: int, stride: int) -> Group:
        """The smallest group that reaches as far, since reach decides which wires it needs."""

        def fit(group: Group) -> tuple[float, ...]:
            spare = math.log2(group.ranks * group.stride / (ranks * stride))
            return spare < 0, abs(spare), abs(math.log2(group.ranks / ranks))

        return min(self.groups, key=fit)


def straight(latency_us: float, bus_gb_per_s: float, ranks: int = 8) -> Group:
    """A fixed latency, and then a fixed rate."""
    if not (0 <= latency_us < 1e9 and 1e-6 < bus_gb_per_s < math.inf):
        raise IRError("a link needs a latency_us of 0 or more and a positive bus_gb_per_s")
    seconds = {kind: _share(kind, ranks) / bus_gb_per_s for kind in KINDS}
    tables = {x: [(0, latency_us), (1e9, latency_us + seconds[x] * 1e6)] for x in KINDS}
    return Group(ranks, 1, tables)


# NCCL on eight H100s with NVLink, from the tables of NVIDIA's aiconfigurator project.
_MIB = (0, 1, 4, 16, 64, 256, 512)
_NVLINK_US = {
    "all_reduce": (16.0, 25.4, 50.5, 121.9, 324.5, 1092, 2111),
    "all_gather": (10.6, 17.1, 33.4, 68.9, 208.1, 729, 1402),
    "reduce_scatter": (10.5, 14.6, 29.9, 69.7, 200.8, 722, 1399),
    "all_to_all": (8.1, 15.6, 26.2, 75.7, 221.3, 764, 1490),
}
_NVLINK = Group(
    8,
    1,
    {k: [(n << 20, us) for n, us in zip(_MIB, row, strict=True)] for k, row in _NVLINK_US.items()},
)
_IB = straight(latency_us=40, bus_gb_per_s=45, ranks=16)
LINKS = {
    "cluster": Link([_NVLINK, _IB]),  # NVLink among eight neighbours, InfiniBand beyond
    "nvlink": Link([_NVLINK]),
    "ib": Link([_IB]),
    "pcie": Link([straight(latency_us=20, bus_gb_per_s=20)]),
}


def profile_text(groups: Sequence[Group]) -> str:
    entries = [json.dumps({"ranks": x.ranks, "stride": x.stride, **x.tables}) for x in groups]
    return f'{{"format": {FORMAT}, "groups": [\n  ' + ",\n  ".join(entries) + "\n]}\n"


def _is_table(rows: Any) -> bool:
    def is_row(row: Any) -> bool:
        pair = isinstance(row, list) and len(row) == 2
        return pair and all(type(x) in (int, float) and 0 <= x < 1e15 for x in row)

    listed = isinstance(rows, list) and len(rows) > 1 and all(map(is_row, rows))
    return listed and all(a[0] + 1 <= b[0] and a[1] <= b[1] for a, b in pairwise(rows))


def _group(entry: Any, at: str) -> Group:
    for key, least in (("ranks", 2), ("stride", 1)):
        found = entry.get(key) if isinstance(entry, dict) else None
        if type(found) is not int or not least <= found < 2**31:
            raise IRError(f'"{key}" must be a whole number, at least {least}', at)
    for kind in KINDS:
        if not _is_table(entry.get(kind)):
            raise IRError(f'"{kind}" must be two or more rising [bytes, microseconds] pairs', at)
    return Group(entry["ranks"], entry["stride"], {kind: entry[kind] for kind in KINDS})


def _read_profile(path: str) -> Link:
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(MAX_PROFILE_BYTES + 1)
        if len(text) > MAX_PROFILE_BYTES:
            raise IRError(f"a profile has at most {MAX_PROFILE_BYTES >> 20} MiB", path)
        profile = json.loads(text)
    except json.JSONDecodeError as error:
        raise IRError(f"not JSON: {error.msg}", f"{path}:{error.lineno}:{error.colno}") from None
    except (OSError, ValueError, RecursionError) as error:
        raise IRError(f"cannot read this profile: {error}", path) from None
    version = profile.get("format") if isinstance(profile, dict) else None
    if version != FORMAT:
        found = json.dumps(version)[:20]
        raise IRError(f"this irsched reads profiles of format {FORMAT}, not {found}", path)
    if not isinstance(groups := profile.get("groups"), list) or not groups:
        raise IRError('"groups" must be a list with at least one entry', path)
    return Link([_group(entry, f"{path}: group {n}") for n, entry in enumerate(groups)])


def link_named(name: str) -> Link:
    """A built-in profile, or the file that irsched-calibrate wrote."""
    if name in LINKS:
        return LINKS[name]
    if not Path(name).suffix and not Path(name).exists():
        choices = f"The choices are a profile's path, or {', '.join(LINKS)}"
        raise IRError(f"unknown link {name}.{suggestion(name, LINKS)} {choices}")
    return _read_profile(name)
