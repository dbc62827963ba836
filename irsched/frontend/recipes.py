"""The part of an FX graph that computes one node."""

from __future__ import annotations

import math
from collections.abc import Callable, Container

from torch import fx


def recipe(
    node: fx.Node,
    allowed: Callable[[fx.Node], bool],
    given: Container[fx.Node] = (),
    longest: float = math.inf,
) -> list[fx.Node]:
    """The steps, in order, from what is `given` to `node`, or none if one is not `allowed`."""
    steps, pending = {node}, [node]
    while pending:
        if len(steps) > longest or not allowed(step := pending.pop()):
            return []
        pending += (new := [x for x in step.all_input_nodes if x not in given and x not in steps])
        steps.update(new)
    return sorted(steps)
