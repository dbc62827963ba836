"""Proves that the programs of several ranks match, and that no order of theirs can deadlock.

It takes each transfer to hold up all later ones of its rank until every member has reached it,
which is the worst that NCCL may do. Only the chains of collectives matter then: if those can be
merged into one order, no placing of waits and compute can block.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from itertools import combinations, pairwise

from irsched.dialects.collectives import AllToAllOp, Collective, PointToPoint, SendOp
from irsched.dialects.errors import IRError, place
from irsched.dialects.graph import GraphOp
from irsched.dialects.index import Index, product
from irsched.dialects.ranges import floordiv
from irsched.dialects.types import layout_of


@dataclass(eq=False)
class _Meeting:
    """One transfer, as each of its members starts it."""

    members: tuple[int, ...]
    starts: dict[int, Collective] = field(default_factory=dict)


@dataclass(frozen=True)
class Agreement:
    transfers: int
    unknown_sizes: int  # transfers with sizes that exist only at run time, and were not compared


def _at(rank: int, start: Collective) -> str:
    return f"rank {rank}'s {start.describe_at()}"


def _error(start: Collective, problem: str) -> IRError:
    return IRError(problem, place(start.location))


def group_members(chains: Sequence[Sequence[Collective]]) -> dict[str, tuple[int, ...]]:
    """A group has the ranks that name it, or all of them if it is that large."""
    users: dict[str, dict[int, Collective]] = defaultdict(dict)
    for rank, chain in enumerate(chains):
        for start in chain:
            first_rank, first = next(iter(users[start.settings["group"]].items()), (rank, start))
            if start.settings["ranks"] != first.settings["ranks"]:
                both = f"{_at(first_rank, first)} and {_at(rank, start)}"
                raise _error(start, f"{both} differ on the size of their group")
            users[start.settings["group"]].setdefault(rank, start)
    members = {}
    for name, found in users.items():
        rank, start = next(iter(found.items()))
        size = start.settings["ranks"]
        members[name] = tuple(range(size) if size == len(chains) else found)
        if len(members[name]) != size:
            using = ", ".join(map(str, found))
            problem = f'is on the group "{name}" of {size} ranks, which ranks [{using}] use'
            raise _error(start, f"{_at(rank, start)} {problem}")
    return members


def _meetings(chains: Sequence[Sequence[Collective]]) -> list[list[_Meeting]]:
    groups, meetings, result = group_members(chains), dict[object, _Meeting](), []
    for rank, chain in enumerate(chains):
        seen: dict[object, int] = defaultdict(int)
        result.append(list[_Meeting]())
        for start in chain:
            name, members = start.settings["group"], groups[start.settings["group"]]
            channel: object = name
            if isinstance(start, PointToPoint):
                # NCCL ignores tags, so it is the order that pairs a send with its recv.
                peer = members[start.settings["peer"]]
                members = (rank, peer) if isinstance(start, SendOp) else (peer, rank)
                channel = (name, members)
                if peer == rank:
                    raise _error(start, f"{_at(rank, start)} has its own rank as the peer")
            seen[channel] += 1
            result[-1].append(meetings.setdefault((channel, seen[channel]), _Meeting(members)))
            result[-1][-1].starts[rank] = start
    return result


def _share(start: Collective, side: str, member: int) -> Index:
    """The elements that an all_to_all sends to a member, or receives from it."""
    rows, *row = layout_of((start.read if side == "input" else start.written)[0]).shape
    splits = start.settings.get(f"{side}_splits")
    return product([splits[member] if splits else floordiv(rows, start.settings["ranks"]), *row])


def _facts(meeting: _Meeting, a: int, b: int) -> Iterator[tuple[str, object, object]]:
    """What two members must agree on."""
    one, other = meeting.starts[a], meeting.starts[b]
    if not isinstance(one, PointToPoint):
        yield "kind", one.name, other.name
    for key in ("op", "tag" if isinstance(one, PointToPoint) else "peer"):
        yield key, one.settings.get(key) or 0, other.settings.get(key) or 0
    yield "number of buffers", len(one.values), len(other.values)
    yield "dtype", layout_of(one.values[0]).dtype, layout_of(other.values[0]).dtype
    if isinstance(one, AllToAllOp):
        m, n = meeting.members.index(a), meeting.members.index(b)
        yield f"elements from {a} to {b}", _share(one, "input", n), _share(other, "output", m)
        yield f"elements from {b} to {a}", _share(one, "output", n), _share(other, "input", m)
    else:
        for x, y in zip(one.values, other.values, strict=True):
            yield "number of elements", layout_of(x).numel, layout_of(y).numel


def _compare(meeting: _Meeting) -> bool:
    """Raises if the members differ. Says whether all sizes were known."""
    rank, start = next(iter(meeting.starts.items()))
    for member in meeting.members:
        if member not in meeting.starts:
            raise _error(start, f"{_at(rank, start)} has no counterpart on rank {member}")
    known, ranks = True, list(meeting.starts)
    for a, b in combinations(ranks, 2) if isinstance(start, AllToAllOp) else pairwise(ranks):
        for what, x, y in _facts(meeting, a, b):
            if any(isinstance(size, Index) and size.value is None for size in (x, y)):
                known = False
            elif x != y:
                both = f"{_at(a, meeting.starts[a])} and {_at(b, meeting.starts[b])}"
                raise _error(meeting.starts[b], f"{both} differ in their {what}: {x} and {y}")
    return known


def chains_of(programs: Sequence[Sequence[GraphOp]]) -> list[list[Collective]]:
    return [
        [step for graph in graphs for step in graph.steps if isinstance(step, Collective)]
        for graphs in programs
    ]


def check_agreement(programs: Sequence[Sequence[GraphOp]]) -> Agreement:
    """`programs` has the graphs that each rank runs, in order. Raises `IRError`."""
    sequences = _meetings(chains_of(programs))
    turns = sorted((n, rank) for rank, x in enumerate(sequences) for n in range(len(x)))
    meetings = list(dict.fromkeys(sequences[rank][n] for n, rank in turns))
    unknown = sum(not _compare(meeting) for meeting in meetings)
    earlier: dict[_Meeting, dict[_Meeting, int]] = {meeting: {} for meeting in meetings}
    for rank, sequence in enumerate(sequences):
        for first, second in pairwise(sequence):
            earlier[second].setdefault(first, rank)
    try:
        TopologicalSorter(earlier).prepare()
    except CycleError as error:
        steps = [(earlier[b][a], a, b) for a, b in pairwise(error.args[1])]
        lines = [
            f"\n  {_at(rank, b.starts[rank])} waits behind its {a.starts[rank].describe_at()}"
            for rank, a, b in reversed(steps)
        ]
        rank, first, _ = steps[0]
        raise _error(first.starts[rank], f"the ranks can deadlock:{''.join(lines)}") from None
    return Agreement(len(meetings), unknown)
