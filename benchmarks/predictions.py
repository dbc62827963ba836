"""Sets what irsched predicts for a workload beside what the GPU does, under three memory caps.

python benchmarks/predictions.py tp_train
"""

from __future__ import annotations

import argparse
import fcntl
import os
from typing import Any
from unittest import mock

import torch

import other_models  # noqa: F401
import run
from irsched import Program
from link import LINKS, Emulator
from workloads import WORKLOADS


class Watch:
    """Notes each call of a program, with the memory that was held before it."""

    def __init__(self) -> None:
        self.calls: list[tuple[Program, int]] | None = None
        boxed = Program.boxed

        def watched(program: Program, *args: Any, **kwargs: Any) -> Any:
            inner = boxed(program, *args, **kwargs)

            def call(inputs: list[Any]) -> Any:
                if self.calls is not None:
                    self.calls.append((program, torch.cuda.memory_allocated()))
                return inner(inputs)

            return call

        mock.patch.object(Program, "boxed", watched).start()

    def figures(self, step: Any) -> tuple[float, float, float]:
        """The predicted milliseconds, then the predicted and the measured GB that a step adds."""
        self.calls, before = [], torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        step()
        calls, self.calls = self.calls, None
        predicted = max(held + program.report.peak_bytes for program, held in calls)
        peaks = (predicted, torch.cuda.max_memory_allocated())
        return sum(x.report.step_us for x, _ in calls) / 1e3, *((x - before) / 1e9 for x in peaks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--capture", action="store_true", help="time it as one CUDA graph")
    args, link = parser.parse_args(), LINKS["nvlink"]
    turn, watch = os.open(run.__file__, os.O_RDONLY), Watch()
    fcntl.flock(turn, fcntl.LOCK_SH)
    emulator = Emulator(link, "cuda")
    for name in ("irsched+inorder", "irsched+tight", "irsched", "irsched+roomy"):
        torch._dynamo.reset()
        torch.manual_seed(0)
        with torch.device("cuda"):
            job = WORKLOADS[args.workload](run.contender(name, link), 1)
        job.step()
        predicted_ms, predicted_gb, peak_gb = watch.figures(job.step)
        fcntl.flock(turn, fcntl.LOCK_EX)
        step_ms = run.gpu_figures(run.captured(job.step) if args.capture else job.step)["step_ms"]
        fcntl.flock(turn, fcntl.LOCK_SH)
        print(
            f"{args.workload:14}{name:18}{step_ms:8.2f} ms, predicted {predicted_ms:6.2f};"
            f"{peak_gb:8.3f} GB, predicted {predicted_gb:6.3f}"
        )
    del emulator


if __name__ == "__main__":
    main()
