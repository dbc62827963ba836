"""Which steps cannot run beside a transfer in any order, and which edges say so.

A set of steps is an integer with a bit for each place, so one sweep answers for all transfers.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from irsched.dialects.collectives import Collective
from irsched.dialects.errors import place
from irsched.dialects.ops import ControlDepsOp
from irsched.dialects.step import Step
from irsched.explain.playback import Playback

Mask = NDArray[np.bool_]


def origin_of(step: Step) -> Hashable:
    """Equal for the chunks and buckets of a collective, and for each time that its line runs."""
    group = step.settings["group"] if isinstance(step, Collective) else None
    return step.name, place(step.location) or step.label, group


def _reach(edges: Sequence[Iterable[int]], order: Iterable[int]) -> list[int]:
    reached = [1 << n for n in range(len(edges))]
    for n in order:
        for other in edges[n]:
            reached[n] |= reached[other]
    return reached


class Ties:
    """Follows the edges that `counts` accepts. Transfers of one `queue` end in their order."""

    def __init__(
        self,
        played: Playback,
        before: Sequence[Sequence[int]],
        counts: Callable[[Step, Step], bool],
        queue: Callable[[Step], Hashable] = lambda step: None,
    ) -> None:
        self.steps = steps = played.steps
        earlier = [[x for x in xs if counts(steps[x], steps[n])] for n, xs in enumerate(before)]
        later: list[list[int]] = [[] for _ in steps]
        for n, others in enumerate(earlier):
            for other in others:
                later[other].append(n)
        places = range(len(steps))
        ancestors, descendants = _reach(earlier, places), _reach(later, reversed(places))

        def accumulated(starts: Iterable[int], own: Callable[[int], int]) -> dict[int, int]:
            found, total = {}, dict[Hashable, int]()
            for n in starts:
                key = queue(steps[n])
                found[n] = total[key] = total.get(key, 0) | own(n)
            return found

        self.early = accumulated(played.starts, ancestors.__getitem__)
        self.late = accumulated(
            reversed(played.starts), lambda n: descendants[played.places[steps[n].finisher]]
        )
        self.joins = {
            n: (ancestors[n], descendants[n]) for n in places if isinstance(steps[n], ControlDepsOp)
        }

    def of(self, start: int) -> Mask:
        """The steps that must precede a transfer's start or follow its end."""
        count = len(self.steps)
        packed = (self.early[start] | self.late[start]).to_bytes(count // 8 + 1, "little")
        return np.unpackbits(np.frombuffer(packed, np.uint8), count=count, bitorder="little") > 0

    def join_between(self, start: int, other: int) -> Step | None:
        """A control_deps on a path that ties a step to a transfer."""
        for n, (ancestors, descendants) in self.joins.items():
            for side, beyond in ((self.early[start], ancestors), (self.late[start], descendants)):
                if side >> n & 1 and beyond >> other & 1:
                    return self.steps[n]
        return None
