"""What fusion and packing share: giving several kernels one list of operands, and one name."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import SSAValue

from irsched.dialects.nest import Nest, renumber
from irsched.dialects.ops import KernelOp
from irsched.dialects.step import Step
from irsched.passes.editor import Editor

MAX_NAME_PARTS = 6


class Operands:
    """Numbers storages, so that all versions of one that the kernels touch share a number."""

    def __init__(self) -> None:
        self.buffers: list[SSAValue] = []  # the earliest version of each
        self.numbers: dict[SSAValue, int] = {}

    def admit(self, kernel: KernelOp) -> list[Nest]:
        """The kernel's nests, renumbered. Admit kernels in their order."""
        for value in kernel.values:
            if value not in self.numbers:
                self.numbers[value] = len(self.buffers)
                self.buffers.append(value)
        for old, new in kernel.next_versions.items():
            self.numbers[new] = self.numbers[old]
        values = kernel.values
        return [renumber(nest, lambda n: self.numbers[values[n]]) for nest in kernel.nests]


def combine(
    editor: Editor,
    kernels: Sequence[KernelOp],
    nests: Sequence[Nest],
    operands: Operands,
    near: Step,
) -> KernelOp:
    """Replaces the kernels with one that runs `nests`."""
    parts = list(dict.fromkeys(part for kernel in kernels for part in kernel.target.split("+")))
    parts = [part for part in parts if part not in ("copy", "cast")] or parts
    name = "+".join(parts[-MAX_NAME_PARTS:])
    new = KernelOp.running(nests, operands.buffers, name, location=kernels[-1].location)
    new.set_label(kernels[-1].label)
    editor.replace(kernels, new, near)
    return new


def is_pure_copy(nest: Nest) -> bool:
    return all(s.direct and s.value.op == "load" and not s.value.inputs for s in nest.stores)
