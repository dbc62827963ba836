"""Merges independent collectives of one kind, so that they pay the link's latency once.

Members are packed into one buffer, where their producers can write it and their consumers read it.
A backend that makes one transfer of several buffers takes them where they lie. Buckets depend only
on the link, the sizes of collectives and which of them need which: not on how long compute takes.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from xdsl.ir import SSAValue

from irsched.dialects.arguments import Mut
from irsched.dialects.collectives import (
    AllGatherOp,
    AllReduceOp,
    AllToAllOp,
    BroadcastOp,
    Collective,
    ReduceScatterOp,
    WaitOp,
)
from irsched.dialects.graph import GraphOp, Storages, is_lent, is_returned
from irsched.dialects.index import Index
from irsched.dialects.layout import Layout
from irsched.dialects.ops import MutateOp
from irsched.dialects.step import Step, version_of
from irsched.dialects.types import layout_of
from irsched.passes.chain import (
    AGREEMENT_NS,
    ChainPass,
    chain_of,
    has_equal_parts,
    in_place_of,
    is_free,
    kind_of,
    needs,
    rethread,
)
from irsched.passes.editor import Editor, order_readers
from irsched.passes.elide_copies import elide, fills_storage
from irsched.passes.estimate_costs import CostModel, transferred
from irsched.passes.lower_copies import LowerCopies

MAX_MEMBERS = 128
MAX_PACKED_BYTES = 16 << 20  # NCCL moves a larger member as fast by itself
COPIED_BYTES_PER_NS = 512  # of latency: copying a member must cost far less than it saves
ALIGNMENT = 128  # bytes
MIN_PACKED = 3

type Plan = list[list[int]]  # for each bucket in turn, the places of its members in the chain


def _can_pack(graph: GraphOp, start: Collective, model: CostModel) -> bool:
    most = MAX_PACKED_BYTES
    if isinstance(start, AllGatherOp | ReduceScatterOp):  # no matmul can use their parts in place
        most = min(most, model.transfer(start, 0) * COPIED_BYTES_PER_NS)
    return len(start.written) == 1 and has_equal_parts(start) and transferred(graph, start) <= most


def _limit(graph: GraphOp, members: Sequence[Collective], model: CostModel) -> int:
    """Bytes in a bucket. Of n buckets, each pays the latency and about one stays exposed."""
    total, latency = sum(transferred(graph, x) for x in members), model.transfer(members[0], 0)
    buckets = math.sqrt((model.transfer(members[0], total) - latency) / max(1, latency))
    return math.ceil(total / max(1, buckets))


def _plan(
    graph: GraphOp, chain: list[Collective], joining: set[Collective], model: CostModel, most: int
) -> Plan:
    """A bucket is filled from the place of its first member, so none may need a later one."""
    kinds: dict[object, list[Collective]] = defaultdict(list)
    for start in chain:
        if start in joining:
            kinds[kind_of(start)].append(start)
    limits = {x: min(most, _limit(graph, members, model)) for x, members in kinds.items()}
    plan, filling, sizes = list[list[int]](), dict[object, list[int]](), dict[object, int]()
    for n, (start, needed) in enumerate(zip(chain, needs(graph, chain), strict=True)):
        kind, size = kind_of(start), transferred(graph, start)
        if start not in joining or size > limits[kind]:
            plan.append([n])
            if not is_free(start):  # nothing overtakes what the user has placed
                filling.clear()
            continue
        bucket = filling.get(kind, [])
        if (
            not 0 < len(bucket) < MAX_MEMBERS
            or needed >= bucket[0]
            or sizes[kind] + size > limits[kind]
        ):
            plan.append(bucket := [])
            filling[kind], sizes[kind] = bucket, 0
        bucket.append(n)
        sizes[kind] += size
    return _with_reductions_last(graph, chain, plan)


def _with_reductions_last(graph: GraphOp, chain: list[Collective], plan: Plan) -> Plan:
    """A bucket of gradients would hold up all behind it until its last member has been computed."""
    needed, plan = cache(partial(needs, graph, chain)), plan[:]

    def best_place(bucket: list[int]) -> int:
        return bucket[-1] if "op" in chain[bucket[0]].settings else bucket[0]

    for at in reversed(range(len(plan))):
        first = (bucket := plan[at])[0]
        while at + 1 < len(plan) and best_place(plan[at + 1]) < best_place(bucket):
            if any(needed(kind_of(chain[first]))[n] >= first for n in plan[at + 1]):
                break
            plan[at : at + 2] = plan[at + 1], bucket
            at += 1
    return plan


class _Pack:
    """One buffer for several. Each rank's part of it holds that rank's part of every member."""

    def __init__(self, graph: GraphOp, members: Sequence[SSAValue], parts: int) -> None:
        first = layout_of(members[0])
        step, self.places, length = ALIGNMENT // first.dtype.bytes, [], 0
        for layout in map(layout_of, members):
            size = graph.estimate(layout.numel) // parts
            self.places.append((length, size))
            length += -(-size // step) * step
        self.layout = Layout.contiguous(first.dtype, [parts, length], first.device)
        self.version = graph.empty(self.layout, "bucket")

    def slot(self, n: int) -> Layout:
        return self.layout.narrow(1, *map(Index.of, self.places[n]))

    def own(self, n: int, member: SSAValue) -> Layout:
        """A member, seen in the shape of its slot."""
        return replace(self.slot(n).packed(), offset=layout_of(member).offset)


class _Merger:
    def __init__(self, editor: Editor, coalesces: bool) -> None:
        self.editor, self.graph, self.storages = editor, editor.graph, Storages()
        self.coalesces = coalesces
        self.copies: list[MutateOp] = []

    def is_private(self, value: SSAValue) -> bool:
        return fills_storage(value) and not is_lent(self.storages[value])

    def packed(self, members: Sequence[Collective]) -> list[Collective]:
        """Most members decide, so that a rank that treats one result differently agrees."""
        if not (self.coalesces and members[0].COALESCES):
            return list(members)
        small: list[Collective] = [
            x
            for x in members
            if isinstance(x, AllReduceOp) and len(x.values) == 1
            if transferred(self.graph, x) <= MAX_PACKED_BYTES
        ]
        free = [
            x
            for x in small
            if self.is_private(x.values[0]) and not is_returned(x.finisher.results[0])
        ]
        return small if len(small) >= MIN_PACKED and 2 * len(free) > len(small) else []

    def copy(self, into: SSAValue, source: SSAValue, near: Step) -> SSAValue:
        self.copies.append(copy := MutateOp.of([Mut(into), source], location=near.location))
        copy.set_label("bucket")
        self.editor.add(copy, near)
        return copy.results[0]

    def merge(self, members: Sequence[Collective]) -> tuple[Collective, list[int]]:
        """Gives the bucket, and which members it packs."""
        graph, editor, first, packed = self.graph, self.editor, members[0], self.packed(members)
        loose = [x for x in members if x not in packed]
        written, read = [v for x in loose for v in x.written], [v for x in loose for v in x.read]
        if packed:
            sent, received = (
                first.settings["ranks"] if isinstance(first, AllToAllOp | kind) else 1
                for kind in (ReduceScatterOp, AllGatherOp)
            )
            source = target = _Pack(graph, [x.values[-1] for x in packed], sent)
            for n, member in enumerate(packed):
                own = graph.view(version_of(member.values[-1]), source.own(n, member.values[-1]))
                source.version = self.copy(graph.view(source.version, source.slot(n)), own, member)
            if first.READS:
                target = _Pack(graph, [x.values[0] for x in packed], received)
                read.append(source.version)
            written.append(target.version)
        start = in_place_of(first, [*map(Mut, written), *read])
        wait = WaitOp.of([start.future], location=first.finisher.location)
        start.set_label("bucket")
        wait.set_label("bucket_wait")
        editor.add(start, near=members[-1])
        editor.add(wait, near=editor.in_order(x.finisher for x in members)[0])
        start.follow(t for x in members for t in x.after if not isinstance(t.owner, Collective))
        results = start.next_versions
        for member in loose:
            for old, new in member.next_versions.items():
                new.replace_all_uses_with(results[old])
        changed = [version_of(value) for x in members for value in x.values]
        for n, member in enumerate(packed):
            (out,), result = member.written, member.finisher.results[0]
            home = (
                graph.empty(layout_of(result), result.name_hint)
                if self.is_private(out)
                else version_of(out)
            )
            slot = graph.view(wait.results[-2], target.slot(n))
            result.replace_all_uses_with(
                self.copy(graph.view(home, target.own(n, out)), slot, member.finisher)
            )
        for member in members:
            editor.remove(member.finisher, [wait.token])
            editor.remove(member, [])
        for version in changed:
            order_readers(version)
        return start, [members.index(member) for member in packed]


def _bucket(plan: Plan, coalesces: bool, graph: GraphOp) -> object:
    chain, merger = chain_of(graph), _Merger(editor := Editor(graph), coalesces)
    merged = [merger.merge([chain[n] for n in x]) if x[1:] else (chain[x[0]], []) for x in plan]
    rethread(graph, [start for start, _ in merged], editor.steps())
    if merger.copies:
        elide(graph, merger.copies, any_size=True)
        LowerCopies().run(graph)
    return plan, [packed for _, packed in merged]


@dataclass(frozen=True)
class Bucket(ChainPass):
    """Merge small collectives that do not depend on each other."""

    name = "bucket"
    coalesces: bool = False  # whether the backend makes one transfer of several buffers

    def rewrite(self, graph: GraphOp, chain: list[Collective]) -> None:
        model, most = self.model(), 1 << 62
        joining = {
            start
            for start in chain
            if is_free(start) and transferred(graph, start) and not isinstance(start, BroadcastOp)
            if (self.coalesces and start.COALESCES) or _can_pack(graph, start, model)
        }
        while True:
            plan = _plan(graph, chain, joining, model, most)
            merged = [bucket for bucket in plan if len(bucket) > 1]
            saved = sum(model.transfer(chain[n], 0) for bucket in merged for n in bucket[1:])
            if saved < AGREEMENT_NS or self.attempt(graph, partial(_bucket, plan, self.coalesces)):
                return
            most = max(sum(transferred(graph, chain[n]) for n in x) for x in merged) // 8
