"""Spreads a cut from a collective to the work around it, and lays the chunks out as a pipeline."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import cast

from xdsl.ir import SSAValue

from irsched.dialects.collectives import Collective, WaitOp
from irsched.dialects.graph import Storages, is_lent, is_returned, producer_of, users_of
from irsched.dialects.step import EmptyOp, Step, version_of
from irsched.passes.cuts import Cut, cut_of, operands_of, span_of
from irsched.passes.editor import Editor
from irsched.passes.estimate_costs import cost_of
from irsched.passes.relocation import Refused

MAX_STEPS = 64


@dataclass(eq=False)
class Tenant:
    """A storage, as a region uses it."""

    entry: SSAValue  # the first version that the region uses or makes
    exit: SSAValue  # and the last
    period: int | None
    pieced: set[Cut]  # the cuts that use a storage for each chunk in its place
    fills: bool = False  # whether those are copied from it
    drains: bool = False  # and back into it


@dataclass(frozen=True)
class Copy:
    tenant: Tenant
    inward: bool


@dataclass(frozen=True)
class Wait:
    cut: Cut


Stage = Cut | Copy | Wait  # what is done once for each chunk


class Region:
    """Steps with a common cut. No path leaves it and comes back, so it can run as a pipeline."""

    def __init__(self, editor: Editor, seed: Cut, barred: Container[Step]) -> None:
        self.editor, self.storages = editor, Storages()
        self.cuts: dict[Step, Cut] = {}
        self.members: set[Step] = set()  # with the waits
        self.uses: dict[SSAValue, list[tuple[Cut, int]]] = defaultdict(list)
        self.length = 0
        self.admit(seed)
        # It grows each way until it has enough compute to cover the last collective.
        frontier = deque((seed, down, cost_of(seed.step)) for down in (False, True))
        while frontier and len(self.cuts) < MAX_STEPS:
            cut, down, cover = frontier.popleft()
            for found in self.neighbours(cut, down):
                if found.step not in barred and self.fits(found):
                    self.admit(found)
                    cost = cost_of(found.step)
                    if (left := cost if isinstance(found.step, Collective) else cover - cost) > 0:
                        frontier.append((found, down, left))

    def neighbours(self, cut: Cut, down: bool) -> Iterator[Cut]:
        """The steps that read what a cut writes, or that write what it reads."""
        following = cut.step.next_versions
        for slot, version in enumerate(map(version_of, operands_of(cut.step))):
            if not (period := cut.periods[slot]) or (down and slot not in cut.written):
                continue
            others = users_of(following.get(version, version)) if down else [producer_of(version)]
            for other in self.editor.in_order(filter(None, others)):
                step = other.start if isinstance(other, WaitOp) else other
                storages = [self.storages[value] for value in operands_of(step)]
                if step not in self.cuts and self.storages[version] in storages:
                    if found := cut_of(step, storages.index(self.storages[version]), period):
                        yield found

    def fits(self, cut: Cut) -> bool:
        if math.gcd(self.length, cut.length) < 2:
            return False
        values = operands_of(cut.step)
        for slot, storage in enumerate(self.storages[value] for value in values):
            own = [(cut, n) for n in range(slot) if self.storages[values[n]] is storage]
            for other, at in [*own, *self.uses.get(storage, ())]:
                if slot in cut.written or at in other.written:
                    if not cut.periods[slot] or cut.periods[slot] != other.periods[at]:
                        return False
        inside = self.members | {cut.step, cut.step.finisher}
        outside = [x for step in inside for x in self.editor.successors(step) if x not in inside]
        return not self.editor.reaches(outside, inside)

    def admit(self, cut: Cut) -> None:
        self.cuts[cut.step], self.length = cut, math.gcd(self.length, cut.length)
        self.members |= {cut.step, cut.step.finisher}
        for slot, value in enumerate(operands_of(cut.step)):
            self.uses[self.storages[value]].append((cut, slot))

    @cached_property
    def tenants(self) -> dict[SSAValue, Tenant]:
        return {storage: self.tenant(uses) for storage, uses in self.uses.items()}

    def tenant(self, uses: Sequence[tuple[Cut, int]]) -> Tenant:
        """A collective needs a contiguous buffer that no other chunk writes meanwhile."""
        uses = sorted(uses, key=lambda use: self.editor.position[use[0].step])
        versions = [version_of(operands_of(cut.step)[slot]) for cut, slot in uses]
        entry, last = versions[0], uses[-1][0].step.next_versions.get(versions[-1], versions[-1])
        sent = [(cut, cut.periods[slot]) for cut, slot in uses if isinstance(cut.step, Collective)]
        if not any(slot in cut.written for cut, slot in uses):
            strided = [use for use in sent if use[1] != span_of(entry)]
            period = strided[0][1] if strided else None
            if any(other != period for _, other in strided):
                raise Refused("two collectives cut one buffer differently")
            return Tenant(entry, last, period, {cut for cut, _ in strided}, fills=bool(strided))
        period = uses[0][0].periods[uses[0][1]]
        filled = not isinstance(entry.owner, EmptyOp) and entry.owner not in self.members
        needed = is_returned(last) or not self.members.issuperset(users_of(last))
        needed |= is_lent(self.storages[entry])
        if period and (sent or not (filled or needed)):
            return Tenant(entry, last, period, {cut for cut, _ in uses}, filled, needed)
        return Tenant(entry, last, period, set())

    @cached_property
    def stages(self) -> list[tuple[int, Stage]]:
        """In an order that suits one chunk, each with the number of transfers before it."""
        depths: dict[Step, int] = {}
        for step in self.editor.in_order(self.members):
            earlier = [x for x in self.editor.predecessors(step) if x in self.members]
            deepest = max((depths[x] for x in earlier), default=0)
            depths[step] = deepest + isinstance(step, WaitOp)
        filling = {x for x in self.tenants.values() if x.fills}
        stages: list[tuple[int, Stage]] = []
        for step in sorted(depths, key=depths.__getitem__):
            cut = self.cuts[step.start if isinstance(step, WaitOp) else step]
            for tenant in (self.tenants[self.storages[x]] for x in operands_of(cut.step)):
                if tenant in filling and cut in tenant.pieced:
                    filling.remove(tenant)
                    stages.append((depths[step], Copy(tenant, inward=True)))
            stages.append((depths[step], Wait(cut) if isinstance(step, WaitOp) else cut))
        for tenant in self.tenants.values():
            if tenant.drains:
                stages.append((depths[cast(Step, tenant.exit.owner)], Copy(tenant, inward=False)))
        return sorted(stages, key=lambda stage: stage[0])

    def pipeline(self, chunks: int, lag: int) -> list[tuple[Stage, int]]:
        """Each stage with each chunk. What follows a transfer is `lag` chunks behind it."""
        slots = [(n + lag * depth, stage, n) for depth, stage in self.stages for n in range(chunks)]
        return [(stage, n) for _, stage, n in sorted(slots, key=lambda slot: slot[0])]
