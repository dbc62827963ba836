"""Writes on each step how long it should take, from its shapes alone.

Compute takes the longer of its arithmetic and its memory traffic, at a GPU's sustained rates.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import IntegerAttr

from irsched.dialects.collectives import Collective
from irsched.dialects.errors import IRError, unknown
from irsched.dialects.graph import GraphOp
from irsched.dialects.nest import Nest
from irsched.dialects.ops import CallOp, ItemOp, KernelOp, MutateOp
from irsched.dialects.step import Step
from irsched.dialects.types import is_tensor, layout_of
from irsched.passes.editor import GraphPass
from irsched.passes.links import Group, Link, link_named, straight
from irsched.passes.lower_to_kernels import operator_name

LAUNCH_NS = 2000
READ_BACK_NS = 50000  # until the host has the numbers and has launched again
ATTENTION_EFFICIENCY = 0.65
GPU_SMS, USUAL_SMS = 132, 16  # of which a collective holds the second, unless it says otherwise


@dataclass(frozen=True)
class Gpu:
    bytes_per_ns: int
    flops_per_ns: Mapping[int, float]  # by the size of an element

    def nanoseconds(self, nbytes: int, flops: float, element_bytes: int) -> float:
        computing = flops / self.flops_per_ns[min(8, element_bytes)]
        return LAUNCH_NS + max(nbytes / self.bytes_per_ns, computing)


_HOPPER = {1: 1200e3, 2: 680e3, 4: 50e3, 8: 50e3}
GPUS = {
    "a100": Gpu(1700, {1: 500e3, 2: 250e3, 4: 18e3, 8: 18e3}),
    "h100": Gpu(2900, _HOPPER),
    "h200": Gpu(4000, _HOPPER),
}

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
for _kind in (
    "flash_attention",
    "flash_attention_for_cpu",
    "efficient_attention",
    "cudnn_attention",
):
    _FLOPS[f"_scaled_dot_product_{_kind}"] = _attention(0, 2)
    _FLOPS[f"_scaled_dot_product_{_kind}_backward"] = _attention(1, 5)


def number_on(step: Step, name: str) -> int:
    """An attribute that counts something, or 0."""
    number = step.attributes.get(name)
    return max(0, number.value.data) if isinstance(number, IntegerAttr) else 0


def cost_of(step: Step) -> int:
    """In nanoseconds: of the link for a collective, and of the GPU for anything else."""
    return number_on(step, "cost_ns")


def sms_of(start: Collective) -> int:
    return min(GPU_SMS // 2, number_on(start, "sms") or USUAL_SMS)


def bytes_moved(graph: GraphOp, nest: Nest) -> int:
    """Several loads of one buffer mostly meet in the cache, so only the largest counts."""
    loaded: dict[int, int] = {}
    for load in nest.loads:
        loaded[load.buffer] = max(loaded.get(load.buffer, 0), graph.estimate(nest.traffic(load)))
    return sum(loaded.values()) + sum(graph.estimate(nest.traffic(x)) for x in nest.stores)


def transferred(graph: GraphOp, start: Collective) -> int:
    """The bytes of the larger side."""
    sides = (start.written, start.read)
    return max(sum(graph.estimate(layout_of(x).nbytes) for x in side) for side in sides)


@dataclass(frozen=True)
class CostModel:
    gpu: Gpu
    link: Link

    def group_of(self, start: Collective) -> Group:
        return self.link.group(start.settings["ranks"], max(1, number_on(start, "stride")))

    def transfer(self, start: Collective, full_bytes: int) -> int:
        """What this collective would take if it had another size."""
        kind, ranks = start.name.removeprefix("irs."), start.settings["ranks"]
        return round(1e3 * self.group_of(start).microseconds(kind, full_bytes, ranks))

    def call(self, graph: GraphOp, step: Step) -> float:
        layouts = [layout_of(value) for value in (*step.values, *step.fresh) if is_tensor(value)]
        if all(layout.device for layout in layouts):
            return 0
        sizes = (min(map(graph.estimate, (x.numel, x.span))) * x.dtype.bytes for x in layouts)
        name = operator_name(step)
        try:
            flops = _FLOPS[name]([list(map(graph.estimate, layout.shape)) for layout in layouts])
        except (KeyError, IndexError):
            flops = 0
        causal = "attention" in name and any(x is True for x in step.arguments.values[-3:])
        return self.gpu.nanoseconds(sum(sizes), flops / (1 + causal), layouts[0].dtype.bytes)

    def nanoseconds(self, graph: GraphOp, step: Step) -> int:
        if isinstance(step, Collective):
            return self.transfer(step, transferred(graph, step))
        if isinstance(step, KernelOp):
            moved = sum(bytes_moved(graph, nest) for nest in step.nests)
            return LAUNCH_NS + moved // self.gpu.bytes_per_ns
        if isinstance(step, CallOp | MutateOp):
            return round(self.call(graph, step))
        return READ_BACK_NS if isinstance(step, ItemOp) else 0

    def annotate(self, graph: GraphOp) -> None:
        for step in graph.steps:
            if "cost_ns" not in step.attributes and (cost := self.nanoseconds(graph, step)):
                step.attributes["cost_ns"] = IntegerAttr(min(cost, 2**62), 64)
                if isinstance(step, Collective) and (sms := self.group_of(step).sms) != USUAL_SMS:
                    step.attributes["sms"] = IntegerAttr(sms, 64)


@dataclass(frozen=True)
class CostedPass(GraphPass):
    """A pass that is told the hardware."""

    gpu: str = "h100"
    link: str = "cluster"
    latency_us: float | None = None  # these two together stand in for a link
    bus_gb_per_s: float | None = None

    def model(self) -> CostModel:
        if self.gpu not in GPUS:
            raise IRError(unknown("gpu", self.gpu, GPUS))
        if self.latency_us is None and self.bus_gb_per_s is None:
            return CostModel(GPUS[self.gpu], link_named(self.link))
        if self.latency_us is None or self.bus_gb_per_s is None:
            raise IRError("give both latency_us and bus_gb_per_s, or neither")
        return CostModel(GPUS[self.gpu], Link([straight(self.latency_us, self.bus_gb_per_s)]))


@dataclass(frozen=True)
class EstimateCosts(CostedPass):
    """Give each step a cost_ns, unless it has one."""

    name = "estimate-costs"

    def run(self, graph: GraphOp) -> None:
        self.model().annotate(graph)
