"""A pass of one's own, which bounds how many collectives are in flight.

irsched-opt examples/gathers.mlir --load examples/custom_pass.py \\
    -p 'limit-in-flight{most=2},estimate-costs,schedule' --emit schedule
"""

from dataclasses import dataclass

from irsched.dialects.graph import GraphOp
from irsched.passes.chain import chain_of
from irsched.passes.control_deps import add_control_deps
from irsched.passes.editor import GraphPass


@dataclass(frozen=True)
class LimitInFlight(GraphPass):
    """Start a collective only when fewer than `most` are in flight."""

    name = "limit-in-flight"
    most: int = 1

    def run(self, graph: GraphOp) -> None:
        starts = chain_of(graph)
        pairs = zip(starts, starts[self.most :], strict=False)
        add_control_deps(graph, {later: [earlier.finisher] for earlier, later in pairs})
