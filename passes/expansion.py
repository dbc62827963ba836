"""Replaces a step with a series of kernels that hand each other new buffers."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import SSAValue

from irsched.dialects.index import ZERO
from irsched.dialects.layout import Layout
from irsched.dialects.nest import Nest, normalised
from irsched.dialects.ops import KernelOp
from irsched.dialects.step import Step, version_of
from irsched.dialects.types import OBJECT, is_tensor, layout_of
from irsched.passes.editor import Editor
from irsched.passes.lowering.rule import NUMBER, Tensor, require


class Expansion:
    """`tensor` and `new` may raise `Declined`. Nothing changes before the first `run`."""

    def __init__(self, editor: Editor, step: Step, buffers: Sequence[SSAValue] = ()) -> None:
        self.editor, self.step = editor, step
        self.buffers = list(buffers)  # the latest version of each
        self.made: list[Step] = []

    def tensor(self, value: SSAValue) -> Tensor:
        if (version := version_of(value)) not in self.buffers:
            self.buffers.append(version)
        if value.type == OBJECT:
            return Tensor(self.buffers.index(version), NUMBER, is_number=True)
        require(is_tensor(value))
        layout = layout_of(value)
        from_host = (
            layout.device == "cpu" and layout_of(version).span.value == 1 and not layout.rank
        )
        require(layout.dtype.kind != "opaque" and layout.numel != ZERO)
        require(not layout.device or (from_host and value not in self.step.written))
        return Tensor(self.buffers.index(version), layout)

    def new(self, layout: Layout, name: str = "") -> Tensor:
        require(not layout.device)
        return self.tensor(self.editor.graph.empty(layout, name or self.step.label))

    def kernel(self, nest: Nest, name: str) -> KernelOp:
        step = self.step
        kernel = KernelOp.running([normalised(nest)], self.buffers, name, step.after, step.location)
        kernel.set_label(step.label)
        return kernel

    def add(self, step: Step) -> None:
        self.editor.add(step, near=self.step)
        self.made.append(step)

    def run(self, nest: Nest, name: str) -> None:
        self.add(kernel := self.kernel(nest, name))
        later = kernel.next_versions
        self.buffers = [later.get(version, version) for version in self.buffers]

    def finish(self, *results: Tensor) -> None:
        """For a step that overwrites nothing. `results` stand for its first new values."""
        for old, new in zip(self.step.fresh, results, strict=False):
            old.replace_all_uses_with(self.buffers[new.buffer])
        self.editor.remove(self.step, [step.token for step in self.made])
