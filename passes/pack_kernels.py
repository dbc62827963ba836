"""Launches neighbouring kernels as one, where none needs what another writes.

It runs after scheduling and never reaches past a call, a collective or a wait, so it costs no
overlap.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import IntegerAttr

from irsched.dialects.graph import GraphOp, Storages
from irsched.dialects.nest import MAX_MATMULS, Access
from irsched.dialects.ops import KernelOp
from irsched.dialects.races import conflict
from irsched.dialects.step import Step
from irsched.passes.combining import Operands, combine
from irsched.passes.editor import Editor, add_remarks, remarks_on
from irsched.passes.estimate_costs import LAUNCH_NS, bytes_moved, cost_of
from irsched.passes.memory import CappedPass, Footprint

MAX_OPERANDS = 400  # older drivers take 4 KB of parameters
MAX_KINDS = 6  # of different code in one launch, whose registers all members pay for
MAX_TRAFFIC = 256 << 20  # bytes; a longer kernel gains nothing
LOOK_BACK = 16  # packs


def _are_siblings(kernels: Sequence[KernelOp]) -> bool:
    """Whether they are a few matmuls of one input."""
    nests = [nest for kernel in kernels for nest in kernel.nests]
    return (
        all(nest.multiplies and nest.columns == nests[0].columns for nest in nests)
        and sum(len(nest.reductions) for nest in nests) <= MAX_MATMULS
        and bool(set(kernels[0].values).intersection(*(kernel.values for kernel in kernels)))
    )


class _Pack:
    def __init__(self, storages: Storages, closed: bool) -> None:
        self.storages, self.closed = storages, closed
        self.kernels: list[KernelOp] = []
        self.kinds: set[str] = set()
        self.accesses: dict[object, list[Access]] = defaultdict(list)

    def touched_by(self, kernel: KernelOp) -> list[tuple[object, Access]]:
        values = kernel.values
        return [
            (self.storages[values[x.buffer]], x) for nest in kernel.nests for x in nest.accesses
        ]

    def accepts(self, kernel: KernelOp) -> bool:
        if self.closed or len(self.kinds | {kernel.target}) > MAX_KINDS:
            return False
        if any(x.nests[0].multiplies for x in (kernel, self.kernels[0])):
            if not _are_siblings([*self.kernels, kernel]):
                return False  # every member would pay for a matmul's shared memory
        return len(self.accesses) + len(kernel.values) <= MAX_OPERANDS and not any(
            conflict(access, other)
            for storage, access in self.touched_by(kernel)
            for other in self.accesses.get(storage, ())
        )

    def add(self, kernel: KernelOp) -> None:
        self.kernels.append(kernel)
        self.kinds.add(kernel.target)
        for storage, access in self.touched_by(kernel):
            if access not in self.accesses[storage][-1:]:
                self.accesses[storage].append(access)


def _runs(steps: Sequence[Step], footprint: Footprint, spare: int) -> Iterator[list[KernelOp]]:
    """Neighbouring kernels whose buffers may all be held at once."""
    run: list[KernelOp] = []
    held, cap = 0, footprint.peak + spare
    for place, step in enumerate(steps):
        held += footprint.allocated_at(place)
        if not isinstance(step, KernelOp) or held > cap or not run:
            yield run
            run, held = [], footprint.live[place]
        if isinstance(step, KernelOp):
            run.append(step)
    yield run


def _packs(editor: Editor, run: Sequence[KernelOp], storages: Storages) -> list[_Pack]:
    packs: list[_Pack] = []
    number: dict[Step, int] = {}
    for kernel in run:
        alone = sum(bytes_moved(editor.graph, nest) for nest in kernel.nests) > MAX_TRAFFIC
        first = max(
            [0, len(packs) - LOOK_BACK, *(number.get(x, 0) for x in editor.predecessors(kernel))]
        )
        open_ones = (n for n in range(first, len(packs)) if not alone and packs[n].accepts(kernel))
        number[kernel] = next(open_ones, len(packs))
        if number[kernel] == len(packs):
            packs.append(_Pack(storages, closed=alone))
        packs[number[kernel]].add(kernel)
    return packs


@dataclass(frozen=True)
class PackKernels(CappedPass):
    """Launch independent neighbouring kernels as one."""

    name = "pack-kernels"

    def run(self, graph: GraphOp) -> None:
        with Editor(graph) as editor:
            footprint = Footprint(graph, steps := editor.steps())
            runs = [run for run in _runs(steps, footprint, self.spare) if len(run) > 1]
            for run, packs in [(run, _packs(editor, run, footprint.storages)) for run in runs]:
                packed = [kernel for pack in packs for kernel in pack.kernels]
                editor.position.update(zip(packed, [editor.position[x] for x in run], strict=True))
                for kernels in (pack.kernels for pack in packs if len(pack.kernels) > 1):
                    operands = Operands()
                    nests = [nest for kernel in kernels for nest in operands.admit(kernel)]
                    new = combine(editor, kernels, nests, operands, near=kernels[-1])
                    add_remarks(new, (text for kernel in kernels for text in remarks_on(kernel)))
                    if any(map(cost_of, kernels)):
                        cost = sum(max(0, cost_of(kernel) - LAUNCH_NS) for kernel in kernels)
                        new.attributes["cost_ns"] = IntegerAttr(cost + LAUNCH_NS, 64)
