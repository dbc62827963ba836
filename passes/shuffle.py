"""Puts the steps in a random order that their edges allow. Results must not change."""

from __future__ import annotations

import random
from dataclasses import dataclass

from irsched.dialects.graph import GraphOp
from irsched.passes.editor import Dependencies, GraphPass, arrange


@dataclass(frozen=True)
class Shuffle(GraphPass):
    """Pick a random legal order."""

    name = "shuffle"
    seed: int = 0

    def run(self, graph: GraphOp) -> None:
        steps, chance = graph.steps, random.Random(self.seed)
        before, after = Dependencies(graph).numbered(steps)
        missing = list(map(len, before))
        ready, order = [n for n, count in enumerate(missing) if not count], []
        while ready:
            chosen = chance.randrange(len(ready))
            ready[chosen], ready[-1] = ready[-1], ready[chosen]
            order.append(done := ready.pop())
            for n in after[done]:
                missing[n] -= 1
                if not missing[n]:
                    ready.append(n)
        arrange(graph, [steps[n] for n in order])
