"""Why the GPU waits for a transfer.

First comes the time that the transfer spent in the queue. Other work would have hidden the rest, so
that is shared out among the things that keep such work away, the easiest to change first.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from irsched.dialects.collectives import Collective
from irsched.dialects.ops import ControlDepsOp
from irsched.dialects.step import Step
from irsched.explain.playback import Playback, mention
from irsched.explain.ties import Ties, origin_of
from irsched.explain.units import duration, size
from irsched.passes.search import Search

EFFORT = 600_000  # steps that may be simulated to try other orders
NOTICEABLE = 0.02  # the share of a wait that another order must save

Times = NDArray[np.float64]


@dataclass(frozen=True)
class Cause:
    text: str
    advice: str = ""


QUEUED = Cause(
    "The link is still busy with earlier transfers",
    "Send less before it, start it ahead of them, or use a faster link.",
)
DEPENDENT = Cause(
    "All other work needs its result or is needed by it",
    "No order hides this. It takes more chunks (the split pass), fewer bytes or a faster link.",
)
IN_TURN = Cause(
    "The other work is tied to earlier or later collectives, which keep their order",
    "Start the collectives in another order in the program.",
)
SHARED = Cause(
    "The work that could run beside it is hiding other transfers",
    "There is too little independent work for them all. Send less, or use a faster link.",
)
PINNED = Cause(
    "Your control_deps keep other work from running beside it", "Remove or loosen that order."
)
CAPPED = Cause("The memory cap forbids the order that hides it", "Raise extra_memory_bytes.")
HUNGRY = Cause(
    "The order that hides it takes more memory",
    "The IR does not record its cap. Try a larger extra_memory_bytes.",
)
MISSED = Cause(
    "Independent work could run beside it, but this order puts it elsewhere",
    "Run the schedule pass if it has not run, or state the order with control_deps.",
)
NO_GAIN = Cause("There is independent work, but the moves that were tried save nothing")
UNTRIED = Cause("There is independent work, but the graph is too large to try moving it here")
SLOWED = Cause("It takes a part of the GPU, so the work beside it runs slower", "Send less.")
HOST = Cause(
    "The host needs numbers from the GPU before it can launch more",
    "Read less often, or keep the numbers on the GPU.",
)


@dataclass(frozen=True)
class Reason:
    cause: Cause
    ns: float
    evidence: str


@dataclass(frozen=True)
class _Trial:
    gain: float
    peak: int
    move: str


def _is_unforced(earlier: Step, later: Step) -> bool:
    return not isinstance(later, ControlDepsOp)


def _is_data(earlier: Step, later: Step) -> bool:
    chained = isinstance(earlier, Collective) and isinstance(later, Collective)
    return _is_unforced(earlier, later) and not chained


class Causes:
    """`cap` is None where it is not known."""

    def __init__(self, played: Playback, search: Search, cap: float | None) -> None:
        self.played, self.search, self.cap, self.effort = played, search, cap, EFFORT
        self.data = Ties(played, search.before, _is_data, origin_of)
        self.all = self.unforced = Ties(played, search.before, _is_unforced)
        if self.unforced.joins:
            self.all = Ties(played, search.before, lambda earlier, later: True)
        self.last_of_origin = set({origin_of(played.steps[n]): n for n in played.starts}.values())
        self.work = np.array([x.cost * (x.role == "compute") for x in played.tasks], np.float64)
        self.spare = self.work.copy()  # the part of each step that hides no transfer
        for n in np.flatnonzero(self.work):
            hiding = sum(played.on_link(played.begins[n], played.ends[n]).values())
            self.spare[n] = min(self.work[n], round(played.length(int(n)) - hiding))

    def of(self, start: int) -> Iterator[Reason]:
        """The reasons add up to the wait. Ask for the longest waits first."""
        played = self.played
        wait = played.places[played.steps[start].finisher]
        left = played.length(wait)
        if queued := min(left, played.begins[start] - played.reached[start]):
            left -= queued
            yield Reason(QUEUED, queued, self.ahead_of(start))
        elsewhere = np.ones(len(self.work), np.bool_)
        elsewhere[start:wait] = False
        tied, unforced, data = (ties.of(start) for ties in (self.all, self.unforced, self.data))
        free = elsewhere & ~tied
        if share := min(left, (spare := self.spare * free).sum()):
            left -= share
            yield from self.by_trial(start, wait, spare, share)
        for cause, work in (
            (PINNED, self.work * (tied & ~unforced)),
            (SHARED, (self.work - self.spare) * free),
            (IN_TURN, self.work * (unforced & ~data)),
        ):
            if share := min(left, work.sum()):
                left -= share
                join = cause is PINNED and self.all.join_between(start, int(work.argmax()))
                held = f" It is held by {mention(join)}." if join else ""
                yield Reason(cause, share, self.example(work) + held)
        if left:
            needed = self.work * data
            before, after = needed[:start].sum(), needed[wait:].sum()
            later = " or a later transfer of its line" * (start not in self.last_of_origin)
            yield Reason(
                DEPENDENT,
                left,
                f"Of {duration(self.work.sum())} of compute, {duration(before)} must come before "
                f"it, {duration(after)} must follow it{later}, and "
                f"{duration(self.work[start:wait].sum())} runs beside it.",
            )

    def ahead_of(self, start: int) -> str:
        played = self.played
        ahead = played.on_link(played.reached[start], played.begins[start])
        longest = played.steps[max(ahead, key=ahead.__getitem__)]
        alike = origin_of(longest) == origin_of(played.steps[start])
        other = "one from the same line" if alike else mention(longest)
        several = f"{len(ahead):,} transfers, longest behind " * (len(ahead) > 1)
        return f"It queues for {duration(sum(ahead.values()))} behind {several}{other}."

    def example(self, work: Times) -> str:
        largest = self.played.steps[int(work.argmax())]
        return f"That is {duration(work.sum())} of work, such as {mention(largest)}."

    def trials(self, start: int, wait: int, spare: Times, wanted: float) -> Iterator[_Trial]:
        """On each side, fetches the nearest work, or goes past enough of it."""
        search, places = self.search, np.flatnonzero(spare)
        for edge, side in ((start, places[places < start][::-1]), (wait, places[places > wait])):
            if not len(side):
                continue
            near = int(side[0])
            far = int(side[min(len(side) - 1, int(spare[side].cumsum().searchsorted(wanted)))])
            passing = "Starting it before {}" if edge == start else "Waiting for it after {}"
            for source, target, move in (
                (near, edge, f"Running {mention(search.steps[near])} beside it"),
                (edge, far, passing.format(mention(search.steps[far]))),
            ):
                self.effort -= len(order := search.moved(search.given, source, target))
                gain = self.played.clock.now - search.time(order)
                if gain > max(1, NOTICEABLE * wanted):
                    yield _Trial(gain, max(search.footprint.live_in(order)), move)

    def by_trial(self, start: int, wait: int, spare: Times, share: float) -> Iterator[Reason]:
        """Independent work runs while the link idles. Only moving it shows why."""
        if self.effort <= 0:
            yield Reason(UNTRIED, share, self.example(spare))
            return
        peak, cap = self.played.footprint.peak, self.cap
        trials = sorted(self.trials(start, wait, spare, share), key=lambda x: -x.gain)
        limit = peak if cap is None else cap
        fits = next((x for x in trials if x.peak <= limit), None)
        over = next((x for x in trials if x.peak > limit), None)
        if fits:
            saved = min(share, fits.gain) if over else share
            share -= saved
            yield Reason(MISSED, saved, f"{fits.move} would save {duration(fits.gain)}.")
        if over and share:
            excess = f"{size(over.peak - limit)} {'more' if cap is None else 'over the cap'}"
            yield Reason(
                HUNGRY if cap is None else CAPPED,
                share,
                f"{over.move} would save {duration(over.gain)}, but the peak would be "
                f"{size(over.peak)}, which is {excess}.",
            )
        if not trials:
            yield Reason(NO_GAIN, share, self.example(spare))
