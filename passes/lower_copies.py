"""Turns the copies that are left into kernels, so that they can fuse."""

from __future__ import annotations

from dataclasses import dataclass

from irsched.dialects.graph import GraphOp
from irsched.dialects.index import ZERO
from irsched.dialects.nest import normalised
from irsched.dialects.ops import KernelOp, MutateOp
from irsched.dialects.races import find_race
from irsched.dialects.step import version_of
from irsched.dialects.types import layout_of
from irsched.passes.editor import Editor, GraphPass, add_remarks, remarks_on
from irsched.passes.lowering.rule import Tensor, filled


def _as_kernel(copy: MutateOp) -> KernelOp | None:
    into, source = (Tensor(n, layout_of(value)) for n, value in enumerate(copy.values))
    if into.dtype.kind == "opaque" or into.layout.device or into.layout.numel == ZERO:
        return None
    versions = [version_of(value) for value in copy.values]
    nest = normalised(filled(into, source.at))
    kernel = KernelOp.running([nest], versions, "copy", location=copy.location)
    if find_race(kernel.nests):
        kernel.drop_all_references()
        return None
    kernel.set_label(copy.label)
    add_remarks(kernel, remarks_on(copy))
    return kernel


@dataclass(frozen=True)
class LowerCopies(GraphPass):
    """Turn irs.mutate into kernels."""

    name = "lower-copies"

    def run(self, graph: GraphOp) -> None:
        with Editor(graph) as editor:
            for step in editor.steps():
                if isinstance(step, MutateOp) and (kernel := _as_kernel(step)):
                    editor.replace([step], kernel, near=step)
