"""How much memory a graph holds at each step, in a given order."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from xdsl.dialects.builtin import IntegerAttr
from xdsl.ir import SSAValue

from irsched.dialects.collectives import WaitOp
from irsched.dialects.errors import IRError
from irsched.dialects.graph import GraphOp, Storages, is_lent
from irsched.dialects.step import Step
from irsched.dialects.types import is_tensor, layout_of
from irsched.passes.editor import GraphPass

SPARE_BYTES = 1 << 20


@dataclass(eq=False)
class Buffer:
    """A storage that lives until its last user: from its first, or from the call if an input."""

    storage: SSAValue
    size: int
    users: list[int] = field(default_factory=list)  # places in the order; the return is last of all

    @property
    def is_input(self) -> bool:
        return is_lent(self.storage)


class Footprint:
    """Bytes count from what is held at the call, so freeing an input can make them negative."""

    def __init__(self, graph: GraphOp, steps: Sequence[Step]) -> None:
        self.storages, released = Storages(), set(graph.released)
        buffers: dict[SSAValue, Buffer] = {}
        self.used_by: list[list[Buffer]] = []
        for place, op in enumerate([*steps, graph.terminator]):
            values = op.start.values if isinstance(op, WaitOp) else (*op.values, *op.results)
            self.used_by.append([])
            for storage in dict.fromkeys(self.storages[x] for x in values if is_tensor(x)):
                if storage not in buffers and (storage in released or not is_lent(storage)):
                    layout = layout_of(storage)
                    size = 0 if layout.device else max(0, graph.estimate(layout.span))
                    buffers[storage] = Buffer(storage, size * layout.dtype.bytes)
                if storage in buffers:
                    buffers[storage].users.append(place)
                    self.used_by[-1].append(buffers[storage])
        self.buffers = list(buffers.values())
        self.live = self.live_in(range(len(steps)))

    def live_in(self, order: Iterable[int]) -> list[int]:
        """The bytes held during each step of another order, and then at the return."""
        moved = {old: new for new, old in enumerate([*order, len(self.used_by) - 1])}
        changes = [0] * (len(moved) + 1)
        for buffer in self.buffers:
            places = [moved[user] for user in buffer.users]
            changes[min(places)] += 0 if buffer.is_input else buffer.size
            changes[max(places) + 1] -= buffer.size
        return list(accumulate(changes))[:-1]

    @property
    def peak(self) -> int:
        return max(0, *self.live)

    def allocated_at(self, place: int) -> int:
        return sum(x.size for x in self.used_by[place] if x.users[0] == place and not x.is_input)


def base_peak(graph: GraphOp, footprint: Footprint | None = None) -> int:
    """The peak before any pass traded memory for time."""
    if isinstance(noted := graph.attributes.get("base_peak_bytes"), IntegerAttr):
        return noted.value.data
    return (footprint or Footprint(graph, graph.steps)).peak


@dataclass(frozen=True)
class CappedPass(GraphPass):
    """A pass that may raise the peak. All such passes share one allowance."""

    extra_memory_bytes: int | None = None

    @property
    def spare(self) -> int:
        """What is set aside for packing kernels, which comes last."""
        if (given := self.extra_memory_bytes) is not None and given < 0:
            raise IRError("extra_memory_bytes cannot be negative")
        return SPARE_BYTES if given is None else min(SPARE_BYTES, given // 64)

    def allowance(self, peak: int = 0) -> int:
        given = self.extra_memory_bytes
        return (max(10**9, peak // 20) if given is None else min(given, 1 << 59)) - self.spare
