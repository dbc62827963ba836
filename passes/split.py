"""Cuts an exposed collective and the work around it into chunks, which overlap each other."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise

from xdsl.ir import SSAValue

from irsched.dialects.arguments import Mut
from irsched.dialects.collectives import Collective, WaitOp
from irsched.dialects.errors import IRError
from irsched.dialects.graph import GraphOp
from irsched.dialects.ops import CallOp, MutateOp
from irsched.dialects.step import Step
from irsched.dialects.types import is_tensor, layout_of
from irsched.passes.chain import AGREEMENT_NS, ChainPass, chain_of, rethread
from irsched.passes.cuts import Chunk, Cut, Operand, operands_of, transfer_cut
from irsched.passes.editor import Editor, order_readers
from irsched.passes.estimate_costs import LAUNCH_NS, CostModel, cost_of, transferred
from irsched.passes.lower_copies import LowerCopies
from irsched.passes.regions import Copy, Region, Stage, Tenant, Wait
from irsched.passes.relocation import Refused
from irsched.passes.search import Search
from irsched.passes.timeline import Task, simulate, slowdown_beside

CHUNK_COUNTS = (2, 4, 8)
LAST_WAVE_NS = 15_000  # that each matmul loses to a wave of tiles that does not fill the GPU
MAX_TILE = 128


def _chunks(length: int, count: int) -> list[Chunk]:
    """Nearly equal, and whole tiles where that leaves them so."""
    tile = min(MAX_TILE, 1 << max(0, (length // count // 4).bit_length() - 1))
    bounds = [length * n // count // tile * tile for n in range(count)] + [length]
    return [Chunk(Fraction(a, length), Fraction(b, length)) for a, b in pairwise(bounds)]


@dataclass(frozen=True)
class _Plan:
    chunks: Sequence[Chunk]
    order: Sequence[tuple[Stage, int]]

    def tasks(self, graph: GraphOp, model: CostModel) -> list[Task]:
        tasks: dict[tuple[Stage, int], Task] = {}
        for stage, n in self.order:
            share = float(self.chunks[n].end - self.chunks[n].start)
            if isinstance(stage, Wait):
                tasks[stage, n] = Task("block", 0, [tasks[stage.cut, n]])
            elif isinstance(stage, Copy):
                moved = 2 * share * graph.estimate(layout_of(stage.tenant.entry).nbytes)
                tasks[stage, n] = Task("compute", LAUNCH_NS + moved / model.gpu.bytes_per_ns)
            elif isinstance(step := stage.step, Collective):
                cost = model.transfer(step, int(share * transferred(graph, step)))
                tasks[stage, n] = Task("start", cost, slowdown=slowdown_beside(step))
            else:
                tasks[stage, n] = Task("compute", _chunk_cost(graph, model, stage, share))
        return list(tasks.values())


def _chunk_cost(graph: GraphOp, model: CostModel, cut: Cut, share: float) -> float:
    even = LAUNCH_NS + share * max(0, cost_of(cut.step) - LAUNCH_NS)
    if not isinstance(cut.step, CallOp):
        return even
    # Every chunk of a matmul reads all of the operand that is not cut.
    sizes = (graph.estimate(layout_of(value).nbytes) for value in operands_of(cut.step))
    moved = sum(
        size * share if period else size for size, period in zip(sizes, cut.periods, strict=True)
    )
    return LAST_WAVE_NS + max(even, moved / model.gpu.bytes_per_ns)


def _best_plan(
    region: Region, model: CostModel, idle: Mapping[Step, float], counts: Sequence[int]
) -> tuple[float, _Plan]:
    """With the time that it gains."""
    starts = [step for step in region.cuts if isinstance(step, Collective)]
    link, exposed = sum(map(cost_of, starts)), sum(idle[start] for start in starts)
    hidden, kept = max(0, link - exposed), 1 / slowdown_beside(starts[0])
    before = sum(map(cost_of, region.cuts)) - kept * hidden
    plans = []
    for count in dict.fromkeys(min(count, region.length) for count in counts):
        for lag in dict.fromkeys((1, 2, count)):
            plan = _Plan(_chunks(region.length, count), region.pipeline(count, lag))
            timeline = simulate(plan.tasks(region.editor.graph, model))
            # The other work that hid some of the link is still there to do so.
            plans.append((before - timeline.now + kept * min(hidden, timeline.exposed), plan))
    # More chunks cost more than the estimates know, so they must be clearly better.
    most = max(gain for gain, _ in plans)
    return next(pair for pair in plans if pair[0] >= most - abs(most) / 10)


class _Writer:
    """Adds a plan's steps in its order, each on the versions that are current by then."""

    def __init__(self, region: Region, plan: _Plan) -> None:
        self.region, self.plan, self.editor = region, plan, region.editor
        self.graph, self.last = self.editor.graph, self.editor.in_order(region.members)[-1]
        self.current: dict[tuple[Tenant, int | None], SSAValue] = {}
        self.holders: dict[SSAValue, tuple[Tenant, int | None]] = {}
        self.made: dict[tuple[Stage, int], Step] = {}
        self.starts: list[Step] = []

    def operand(self, tenant: Tenant, chunk: int | None) -> Operand:
        """The piece for a chunk, or with None the whole."""
        entry = tenant.entry
        piece = None if chunk is None else self.plan.chunks[chunk].piece(tenant.period or 0)
        if (tenant, chunk) not in self.current:
            if piece or entry.owner in self.region.members:
                layout = piece.within(entry).packed() if piece else layout_of(entry)
                entry = self.graph.empty(layout, entry.name_hint)
            self.hold((tenant, chunk), entry)
        return self.current[tenant, chunk], piece

    def hold(self, holder: tuple[Tenant, int | None], version: SSAValue) -> None:
        self.current[holder], self.holders[version] = version, holder

    def build(self, stage: Stage, n: int) -> Step:
        region, chunk = self.region, self.plan.chunks[n]
        if isinstance(stage, Copy):
            (whole, _), (part, _) = (self.operand(stage.tenant, x) for x in (None, n))
            view = self.graph.view(whole, chunk.piece(stage.tenant.period or 0).within(whole))
            copy = MutateOp.of(
                [Mut(part), view] if stage.inward else [Mut(view), part],
                location=self.last.location,
            )
            copy.set_label("chunk")
            return copy
        if isinstance(stage, Wait):
            old: Step = stage.cut.step.finisher
            new: Step = WaitOp.of([self.made[stage.cut, n].results[0]], location=old.location)
        else:
            old = stage.step
            tenants = [region.tenants[region.storages[x]] for x in operands_of(old)]
            new = stage.build(
                self.graph,
                chunk,
                [self.operand(x, n if stage in x.pieced else None) for x in tenants],
            )
        new.set_label(old.label)
        new.follow(token for token in old.after if token.owner not in region.members)
        return new

    def write(self) -> list[Step]:
        editor, region = self.editor, self.region
        for stage, n in self.plan.order:
            editor.add(step := self.build(stage, n), near=self.last)
            self.made[stage, n] = step
            if isinstance(step, Collective):
                step.follow(start.token for start in self.starts[-1:])
                self.starts.append(step)
            for earlier, version in zip(step.inherits_from(), step.results, strict=False):
                self.hold(self.holders[earlier], version)
        for tenant in region.tenants.values():
            if tenant.exit.owner in region.members and (tenant, None) in self.current:
                tenant.exit.replace_uses_with_if(
                    self.current[tenant, None], lambda use: use.operation not in region.members
                )
        for old in reversed(editor.in_order(region.members)):
            stage = Wait(region.cuts[old.start]) if isinstance(old, WaitOp) else region.cuts[old]
            heirs = [self.made[stage, n] for n in range(len(self.plan.chunks))]
            editor.remove(
                old, [x.token for x in (self.starts[-1:] if isinstance(old, Collective) else heirs)]
            )
        overwriters = [order_readers(version) for version in self.holders if is_tensor(version)]
        editor.settle([*self.made.values(), *filter(None, overwriters)])
        return list(self.made.values())


@dataclass(frozen=True)
class Split(ChainPass):
    """Pipeline exposed collectives with the work that they wait for and that waits for them."""

    name = "split"
    chunks: int | None = None  # cut all that can be cut into so many, whether it pays or not

    def rewrite(self, graph: GraphOp, chain: list[Collective]) -> None:
        if self.chunks is not None and not 2 <= self.chunks <= 64:
            raise IRError(f"chunks must be from 2 to 64, not {self.chunks}")
        if not any(self.matters(start, cost_of(start)) and transfer_cut(start) for start in chain):
            return
        search = Search(graph, self.allowance)
        order = search.quick()
        waits = dict(zip(search.steps, search.idle_times(order), strict=True))
        idle, time = [waits[start.finisher] for start in chain], search.time(order)

        def pays(draft: GraphOp) -> bool:
            new = Search(draft, self.allowance)
            return bool(self.chunks) or new.time(new.quick()) <= time - AGREEMENT_NS

        if any(map(self.matters, chain, idle)):
            with suppress(Refused):
                self.attempt(graph, lambda draft: self.split(draft, idle), pays)

    def matters(self, start: Collective, exposed: float) -> bool:
        return bool(self.chunks) or exposed >= max(AGREEMENT_NS, cost_of(start) / 5)

    def split(self, graph: GraphOp, exposed: Sequence[float]) -> object:
        chain, model, editor = chain_of(graph), self.model(), Editor(graph)
        idle: dict[Step, float] = dict(zip(chain, exposed, strict=True))
        barred: set[Step] = {start for start in chain if not self.matters(start, idle[start])}
        places, done = {start: n for n, start in enumerate(idle)}, []
        for start in chain:
            if start in editor and start not in barred and (seed := transfer_cut(start)):
                region = Region(editor, seed, barred)
                gain, plan = _best_plan(
                    region, model, idle, [self.chunks] if self.chunks else CHUNK_COUNTS
                )
                if self.chunks or gain >= AGREEMENT_NS:
                    cuts = [(x.step, n) for x, n in plan.order if isinstance(x, Cut)]
                    done += [(places[x], plan.chunks[n]) for x, n in cuts if x in places]
                    barred.update(_Writer(region, plan).write())
        if not done:
            raise Refused("no cut pays")
        steps = editor.steps()
        rethread(graph, [step for step in steps if isinstance(step, Collective)], steps)
        LowerCopies().run(graph)
        return done
