"""Writes on each step how long it should take, from its shapes alone.

Compute takes the longer of its arithmetic and its memory traffic, at an H100's sustained rates.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import IntegerAttr

from irsched.dialects.collectives import Collective
from irsched.dialects.errors import IRError
from irsched.dialects.graph import GraphOp
from irsched.dialects.nest import Nest
from irsched.dialects.ops import CallOp, ItemOp, KernelOp, MutateOp
from irsched.dialects.step import Step
from irsched.dialects.types import is_tensor, layout_of
from irsched.passes.editor import GraphPass
from irsched.passes.links import LINKS, Link
from irsched.passes.lower_to_kernels import operator_name

LAUNCH_NS = 2000
READ_BACK_NS = 50000  # until the host has the numbers and has launched again
BYTES_PER_NS = 2900
FLOPS_PER_NS = {1: 1200e3, 2: 680e3, 4: 50e3, 8: 50e3}  # by the size of an element
ATTENTION_EFFICIENCY = 0.5

Shapes = Sequence[Sequence[int]]  # of the tensor operands, then of the new results


def _matmul(first: int) -> Callable[[Shapes], float]:
    return lambda shapes: 2 * math.prod(shapes[first]) * shapes[first + 1][-1]


def _attention(first: int, matmuls: int) -> Callable[[Shapes], float]:
    return lambda x: 2 * matmuls * math.prod(x[first]) * x[first + 1][-2] / ATTENTION_EFFICIENCY


_FLOPS: dict[str, Callable[[Shapes], float]] = {
    **dict.fromkeys(["mm", "bmm", "_scaled_mm", "_int_mm"], _matmul(0)),
    **dict.fromkeys(["addmm", "baddbmm", "addmm_", "baddbmm_"], _matmul(1)),
    "convolution": lambda x: 2 * math.prod(x[-1]) * math.prod(x[1][1:]),
    "convolution_backward": lambda x: 4 * math.prod(x[0]) * math.prod(x[2][1:]),
}
for _kind in ("flash_attention", "efficient_attention", "cudnn_attention"):
    _FLOPS[f"_scaled_dot_product_{_kind}"] = _attention(0, 2)
    _FLOPS[f"_scaled_dot_product_{_kind}_backward"] = _attention(1, 5)


def cost_of(step: Step) -> int:
    """In nanoseconds: of the link for a collective, and of the GPU for anything else."""
    cost = step.attributes.get("cost_ns")
    return max(0, cost.value.data) if isinstance(cost, IntegerAttr) else 0


def bytes_moved(graph: GraphOp, nest: Nest) -> int:
    """Several loads of one buffer mostly meet in the cache, so only the largest counts."""
    loaded: dict[int, int] = {}
    for load in nest.loads:
        loaded[load.buffer] = max(loaded.get(load.buffer, 0), graph.estimate(nest.traffic(load)))
    return sum(loaded.values()) + sum(graph.estimate(nest.traffic(x)) for x in nest.stores)


def _call_nanoseconds(graph: GraphOp, step: Step) -> float:
    layouts = [layout_of(value) for value in (*step.values, *step.fresh) if is_tensor(value)]
    if all(layout.device for layout in layouts):
        return 0
    sizes = (min(graph.estimate(x.numel), graph.estimate(x.span)) * x.dtype.bytes for x in layouts)
    moving, name = sum(sizes) / BYTES_PER_NS, operator_name(step)
    try:
        flops = _FLOPS[name]([list(map(graph.estimate, layout.shape)) for layout in layouts])
    except (KeyError, IndexError):
        flops = 0
    causal = "attention" in name and any(x is True for x in step.arguments.values[-3:])
    rate = FLOPS_PER_NS.get(layouts[0].dtype.bytes, FLOPS_PER_NS[8])
    return LAUNCH_NS + max(moving, flops / (2 if causal else 1) / rate)


def nanoseconds(graph: GraphOp, step: Step, link: Link) -> int:
    if isinstance(step, Collective):
        sides = (step.written, step.read)
        full = max(sum(graph.estimate(layout_of(x).nbytes) for x in side) for side in sides)
        return link.nanoseconds(step.name.removeprefix("irs."), full, step.settings["ranks"])
    if isinstance(step, KernelOp):
        return LAUNCH_NS + sum(bytes_moved(graph, nest) for nest in step.nests) // BYTES_PER_NS
    if isinstance(step, CallOp | MutateOp):
        return round(_call_nanoseconds(graph, step))
    return READ_BACK_NS if isinstance(step, ItemOp) else 0


@dataclass(frozen=True)
class EstimateCosts(GraphPass):
    """Give each step a cost_ns, unless it has one."""

    name = "estimate-costs"
    link: str = "nvlink"
    latency_us: float | None = None  # these two replace the link's own figures
    bus_gb_per_s: float | None = None

    def resolved_link(self) -> Link:
        if self.link not in LINKS:
            raise IRError(f"unknown link {self.link}: choose one of {', '.join(LINKS)}")
        named = LINKS[self.link]
        link = Link(
            named.latency_us if self.latency_us is None else self.latency_us,
            named.bus_gb_per_s if self.bus_gb_per_s is None else self.bus_gb_per_s,
        )
        if not (0 <= link.latency_us < 1e9 and 1e-6 < link.bus_gb_per_s < math.inf):
            raise IRError("a link needs a latency_us of 0 or more and a positive bus_gb_per_s")
        return link

    def run(self, graph: GraphOp) -> None:
        link = self.resolved_link()
        for step in graph.steps:
            if "cost_ns" not in step.attributes and (cost := nanoseconds(graph, step, link)):
                step.attributes["cost_ns"] = IntegerAttr(min(cost, 2**62), 64)
