"""Frees each buffer right after its last use, so that torch's allocator can hand it out again."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.ir import SSAValue

from irsched.dialects.arguments import Mut
from irsched.dialects.graph import GraphOp
from irsched.dialects.ops import FreeOp
from irsched.dialects.step import Step
from irsched.dialects.types import is_tensor
from irsched.passes.editor import GraphPass, arrange, order_readers
from irsched.passes.memory import Footprint


@dataclass(frozen=True)
class PlanMemory(GraphPass):
    """Free each buffer after its last use."""

    name = "plan-memory"

    def run(self, graph: GraphOp) -> None:
        steps, order = graph.steps, list[Step]()
        footprint = Footprint(graph, steps)
        latest: dict[SSAValue, SSAValue] = {}
        for place, step in enumerate(steps):
            order.append(step)
            latest |= {footprint.storages[x]: x for x in step.results if is_tensor(x)}
            last = (x for x in footprint.used_by[place] if x.users[-1] == place)
            ended = [buffer.storage for buffer in last if not buffer.is_input]
            if ended and not isinstance(step, FreeOp):
                versions = [latest.get(storage, storage) for storage in ended]
                order.append(free := graph.add(FreeOp.of(list(map(Mut, versions)))))
                free.set_label("free")
                for version in versions:
                    order_readers(version)
        arrange(graph, order)
