"""Moves collectives whose inputs are there from the start, such as weights, up the chain.

In a sharded backward pass, each gather follows a reduce_scatter that must wait for its matmul. The
scheduler keeps the chain's order, so it could not start the gather in time. How far one moves
depends only on the sizes of collectives, which are the same on all ranks.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from irsched.dialects.collectives import Collective, WaitOp
from irsched.dialects.graph import GraphOp
from irsched.dialects.ops import CallOp, ItemOp
from irsched.dialects.step import Step
from irsched.passes.chain import AGREEMENT_NS, ChainPass, chain_of, is_free, prerequisites, rethread
from irsched.passes.editor import Dependencies
from irsched.passes.estimate_costs import cost_of, transferred

WINDOW_BYTES = 1 << 29  # more in flight hides nothing more


def _available(graph: GraphOp) -> set[Step]:
    """The collectives that need no more than kernels on the graph's inputs."""
    dependencies, early = Dependencies(graph), set[Step]()
    for step in graph.steps:
        inputs = prerequisites(dependencies, step)
        if not isinstance(step, CallOp | WaitOp | ItemOp):
            if all(x in early and not isinstance(x, Collective) for x in inputs):
                early.add(step)
    return {step for step in early if isinstance(step, Collective) and is_free(step)}


def _order(sizes: Sequence[int | None], window: int) -> list[int]:
    """`sizes` has the bytes of those that may move. So many may be ahead of their places."""
    waiting = deque((n, size) for n, size in enumerate(sizes) if size is not None)
    order, ahead = [], dict[int, int]()
    for n, size in enumerate(sizes):
        if ahead.pop(n, None) is not None:
            continue
        if size is not None:
            waiting.popleft()
        while size is None and waiting and sum(ahead.values()) + waiting[0][1] <= window:
            ahead.update([waiting[0]])
            order.append(waiting.popleft()[0])
        order.append(n)
    return order


def _reorder(order: list[int], graph: GraphOp) -> list[int]:
    chain = chain_of(graph)
    rethread(graph, [chain[n] for n in order], graph.steps)
    return order


@dataclass(frozen=True)
class Prefetch(ChainPass):
    """Let collectives on the graph's inputs overtake those that wait for compute."""

    name = "prefetch"

    def rewrite(self, graph: GraphOp, chain: list[Collective]) -> None:
        model, early = self.model(), _available(graph)
        sizes = [transferred(graph, start) if start in early else None for start in chain]
        window = min(WINDOW_BYTES, self.allowance() // 2)
        for narrower in (1, 2, 4):
            order = _order(sizes, window // narrower)
            moved = [chain[old] for new, old in enumerate(order) if new < old]
            latency = sum(model.transfer(start, 0) for start in moved)
            if sum(map(cost_of, moved)) - latency < AGREEMENT_NS:
                return
            if self.attempt(graph, partial(_reorder, order)):
                return
