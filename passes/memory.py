"""How much memory a graph holds at each step, in a given order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from xdsl.ir import SSAValue

from irsched.dialects.collectives import WaitOp
from irsched.dialects.graph import GraphOp, Storages, is_lent
from irsched.dialects.step import Step
from irsched.dialects.types import is_tensor, layout_of


@dataclass(eq=False)
class Buffer:
    """A storage that the graph allocates. It lives from its first user to its last."""

    storage: SSAValue
    size: int
    users: list[int] = field(default_factory=list)  # places in the order; the return is last of all


class Footprint:
    def __init__(self, graph: GraphOp, steps: Sequence[Step]) -> None:
        self.storages = Storages()
        buffers: dict[SSAValue, Buffer] = {}
        self.used_by: list[list[Buffer]] = []
        for place, op in enumerate([*steps, graph.terminator]):
            values = op.start.values if isinstance(op, WaitOp) else (*op.values, *op.results)
            self.used_by.append([])
            for storage in dict.fromkeys(self.storages[x] for x in values if is_tensor(x)):
                if not is_lent(storage):
                    if storage not in buffers:
                        layout = layout_of(storage)
                        size = 0 if layout.device else max(0, graph.estimate(layout.span))
                        buffers[storage] = Buffer(storage, size * layout.dtype.bytes)
                    buffers[storage].users.append(place)
                    self.used_by[-1].append(buffers[storage])
        self.buffers = list(buffers.values())
        changes = [0] * (len(steps) + 2)
        for buffer in self.buffers:
            changes[buffer.users[0]] += buffer.size
            changes[buffer.users[-1] + 1] -= buffer.size
        self.live = list(accumulate(changes))[:-1]  # bytes during each step, then at the return

    @property
    def peak(self) -> int:
        return max(self.live)

    def allocated_at(self, place: int) -> int:
        return sum(buffer.size for buffer in self.used_by[place] if buffer.users[0] == place)


def default_allowance(peak: int) -> int:
    return max(10**9, peak // 20)
