"""Predicts fsdp_train on more ranks than there are. It compiles at full size, but runs nothing."""

from __future__ import annotations

from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import workloads
from irsched import Program
from irsched.dialects.types import layout_of
from irsched.passes.pipeline import DEFAULT, OVERLAP
from irsched.passes.report import Report
from irsched.runtime.evaluator import torch_dtype


def reports_for(passes: str) -> list[Report]:
    reports = []

    def blank(value: Any) -> torch.Tensor:
        layout = layout_of(value)
        sizes, strides = ([x.value for x in xs] for xs in (layout.shape, layout.strides))
        return torch.empty_strided(sizes, strides, dtype=torch_dtype(layout.dtype))

    def skipped(program: Program, *args: Any, **options: Any) -> Any:
        reports.append(program.report)
        return lambda inputs: [x and blank(x) for x in program.graph.terminator.spelled()[0]]

    def compile(fn: Any) -> Any:
        return torch.compile(fn, backend="irsched", dynamic=False, options={"passes": passes})

    torch._dynamo.reset()
    with mock.patch.object(Program, "boxed", skipped), mock.patch("torch.randn", torch.empty):
        workloads.fsdp_train(compile, 1).step()
    return reports


def main() -> None:
    in_order = ",".join(x.name for x in DEFAULT if x not in OVERLAP)
    print("simulated ms: ranks, as written, scheduled, of which exposed, lower bound")
    for ranks in (8, 64, 512):
        dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
        with mock.patch.object(workloads, "WORLD", ranks):
            before, after = reports_for(in_order), reports_for("default")
        dist.destroy_process_group()
        figures = [(before, "step"), (after, "step"), (after, "exposed"), (after, "lower_bound")]
        sums = (sum(getattr(x, f"{name}_us") for x in reports) / 1e3 for reports, name in figures)
        print(f"{ranks:6}", *(f"{ms:10.1f}" for ms in sums))


if __name__ == "__main__":
    main()
