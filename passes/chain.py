"""What the passes share that change which collectives a graph starts, or their order.

A graph that they changed carries a digest of the changes as `rewritten`. It may run only beside
graphs with the same digest, so a `Program` keeps the graph as it was until its ranks agree.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import blake2b

from xdsl.dialects.builtin import IntegerAttr, StringAttr
from xdsl.ir import SSAValue

from irsched.dialects.arguments import Mut
from irsched.dialects.collectives import Collective, PointToPoint
from irsched.dialects.graph import GraphOp, users_of
from irsched.dialects.ops import ControlDepsOp
from irsched.dialects.step import Step
from irsched.dialects.types import layout_of
from irsched.passes.editor import Dependencies, arrange, is_awaited
from irsched.passes.estimate_costs import CostedPass
from irsched.passes.memory import CappedPass, Footprint, base_peak

AGREEMENT_NS = 50_000  # what a rewrite must save, since the ranks then agree before each call


def chain_of(graph: GraphOp) -> list[Collective]:
    return [step for step in graph.steps if isinstance(step, Collective)]


def rewrites_of(graph: GraphOp) -> str:
    digest = graph.attributes.get("rewritten")
    return digest.data if isinstance(digest, StringAttr) else ""


def is_free(start: Collective) -> bool:
    """Whether its size is fixed, and nobody has said where it belongs."""
    wait = start.finisher
    # No hazard puts a wait after anything, or anything but the next collective after a start.
    placed = (
        any(isinstance(token.owner, ControlDepsOp) for token in start.after)
        or not all(isinstance(user, Collective) for user in users_of(start.token))
        or bool(wait.after)
        or is_awaited(wait)
    )
    return not (placed or start.symbols) and start.settings["ranks"] > 1


def kind_of(start: Collective) -> tuple[object, ...]:
    """Collectives of one kind differ only in their buffers."""
    layout, settings = layout_of(start.values[0]), start.settings
    return start.name, settings["group"], settings.get("op"), layout.dtype, layout.device


def in_place_of(start: Collective, buffers: Sequence[Mut | SSAValue]) -> Collective:
    """A collective of the same kind and group, on other buffers whose parts are equal."""
    settings = {k: v for k, v in start.settings.items() if not k.endswith("_splits")}
    placement = {k: v for k, v in start.attributes.items() if k == "stride"}
    return type(start).of(buffers, settings, attributes=placement, location=start.location)


def has_equal_parts(start: Collective) -> bool:
    splits = (start.settings.get(f"{side}_splits") or () for side in ("input", "output"))
    return all(len(set(sizes)) <= 1 for sizes in splits)


def prerequisites(dependencies: Dependencies, step: Step) -> list[Step]:
    """Its predecessors, without those that only the chain puts before it."""
    chained = isinstance(step, Collective)
    return [
        x for x in dependencies.predecessors(step) if not (chained and isinstance(x, Collective))
    ]


def needs(graph: GraphOp, chain: Sequence[Collective], kind: object = None) -> list[int]:
    """For each collective, the place of the last one that it needs for more than the order.

    With `kind`, only those of that kind count.
    """
    places: dict[Step, int] = {x: n for n, x in enumerate(chain) if kind in (None, kind_of(x))}
    dependencies, last = Dependencies(graph), dict[Step, int]()
    for step in graph.steps:
        earlier = prerequisites(dependencies, step)
        last[step] = max((places.get(x, last[x]) for x in earlier), default=-1)
    return [last[start] for start in chain]


def rethread(graph: GraphOp, chain: Sequence[Collective], steps: Sequence[Step]) -> None:
    """Chains the collectives anew, and orders `steps` as nearly as given as the edges allow."""
    for n, start in enumerate(chain):
        others = [token for token in start.after if not isinstance(token.owner, Collective)]
        start.set_after([chain[n - 1].token, *others] if n else others)
    before, after = Dependencies(graph).numbered(steps)
    missing, order = list(map(len, before)), []
    ready = [n for n, count in enumerate(missing) if not count]
    while ready:
        order.append(n := heapq.heappop(ready))
        for later in after[n]:
            missing[later] -= 1
            if not missing[later]:
                heapq.heappush(ready, later)
    assert len(order) == len(steps), "the new chain makes a cycle"
    arrange(graph, [steps[n] for n in order])


def _described(chain: Sequence[Collective]) -> list[object]:
    """Without the names of groups, which differ between the rows of a device mesh."""
    groups: dict[str, int] = {}
    return [
        (
            start.name,
            groups.setdefault(start.settings["group"], len(groups)),
            start.settings.get("op"),
            [
                str(layout_of(x).nbytes)
                for x in start.values
                if is_free(start) and has_equal_parts(start)
            ],
        )
        for start in chain
    ]


@dataclass(frozen=True)
class ChainPass(CostedPass, CappedPass):
    def rewrite(self, graph: GraphOp, chain: list[Collective]) -> None:
        raise NotImplementedError

    def run(self, graph: GraphOp) -> None:
        # The other end of a send, or of an operator that communicates, is in some other program.
        chain = [step for step in graph.steps if "collective" in step.chains]
        if chain and all(
            isinstance(x, Collective) and not isinstance(x, PointToPoint) for x in chain
        ):
            self.rewrite(graph, chain_of(graph))

    def attempt(
        self,
        graph: GraphOp,
        change: Callable[[GraphOp], object],
        pays: Callable[[GraphOp], bool] = lambda draft: True,
    ) -> bool:
        """Changes a copy, which replaces the graph if it pays and keeps to the cap.

        `change` gives its plan: ranks with equal chains and equal plans send the same bytes.
        """
        draft, peak = graph.clone(), base_peak(graph)
        draft.attributes["base_peak_bytes"] = IntegerAttr(peak, 64)
        chain = _described(chain_of(draft))
        plan = change(draft)
        self.model().annotate(draft)
        if Footprint(draft, draft.steps).peak > peak + self.allowance(peak) or not pays(draft):
            return False
        graph.regions[0].detach_block(graph.block)
        draft.regions[0].move_blocks(graph.regions[0])
        history = repr((rewrites_of(graph), chain, self.name, plan)).encode()
        graph.attributes["rewritten"] = StringAttr(blake2b(history, digest_size=8).hexdigest())
        graph.attributes["base_peak_bytes"] = draft.attributes["base_peak_bytes"]
        return True
