"""Everyday fused graphs, forward and backward, each tiny, large and oddly sized.

python benchmarks/ordinary.py --with inductor,irsched
"""

from __future__ import annotations

import argparse
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import chain, product
from multiprocessing import get_context
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from run import kernel_times, take_turn, worst_error
from workloads import rms_norm, rope

SIZES = {"tiny": (32, 256), "large": (16384, 4096), "odd": (3001, 5000)}


def heads(x: Tensor) -> Tensor:
    return x.unflatten(1, (4, -1))


# Each takes two matrices, a vector as long as a row, and a column number for each row.
GRAPHS: dict[str, Callable[..., Tensor]] = {
    "layer_norm": lambda x, y, w, i: F.layer_norm(x, w.shape, w, w * 0.5),
    "rms_norm": lambda x, y, w, i: rms_norm(x, w),
    "residual_norm": lambda x, y, w, i: rms_norm(x + y, w) + (x + y),
    "group_norm": lambda x, y, w, i: F.silu(F.group_norm(heads(x), 2, w[:4], w[4:8])),
    "batch_norm": lambda x, y, w, i: F.relu((x - x.mean(0)) * torch.rsqrt(x.var(0) + 1e-5) * w),
    "l2_normalise": lambda x, y, w, i: F.normalize(heads(x), dim=-1),
    "softmax": lambda x, y, w, i: x.softmax(-1),
    "masked_softmax": lambda x, y, w, i: (x / 8).masked_fill(w > 1, float("-inf")).softmax(-1),
    "column_softmax": lambda x, y, w, i: x.softmax(0),
    "log_softmax": lambda x, y, w, i: x.log_softmax(-1),
    "cross_entropy": lambda x, y, w, i: F.cross_entropy(x.float(), i),
    "mean_square_error": lambda x, y, w, i: F.mse_loss(x.float(), y.float()),
    "swiglu": lambda x, y, w, i: F.silu(x) * y,
    "bias_gelu": lambda x, y, w, i: F.gelu(x + w),
    "gated_halves": lambda x, y, w, i: F.glu(x),
    "rope": lambda x, y, w, i: rope(heads(x), *heads(y.detach())[:, :1].chunk(2, -1)),
    "dropout_add": lambda x, y, w, i: F.dropout(x + w, 0.1) + y,
    "embedding": lambda x, y, w, i: F.embedding(i % x.shape[0], x) + y,
    "transpose_add": lambda x, y, w, i: (x * 2 + y).t().contiguous(),
    "swap_heads": lambda x, y, w, i: heads(x * w).transpose(0, 1).contiguous(),
    "cat": lambda x, y, w, i: torch.cat([x.relu(), y.tanh(), x], 1),
    "column_sums": lambda x, y, w, i: (x * y).sum(0),
}
RANDOM = {"dropout_add"}  # whose numbers another compiler need not repeat


def stepper(fn: Callable[..., Tensor], rows: int, columns: int, device: str) -> Callable[[], Any]:
    torch.manual_seed(0)
    shapes = [(rows, columns), (rows, columns), (columns,)]
    leaves = [torch.randn(x, device=device).bfloat16().requires_grad_() for x in shapes]
    index = torch.randint(columns, (rows,), device=device)
    upstream = torch.randn_like(fn(*leaves, index).detach(), memory_format=torch.contiguous_format)

    def step() -> list[Tensor]:
        out = fn(*leaves, index)
        grads = torch.autograd.grad(out, leaves, upstream, allow_unused=True)
        return [out, *(grad for grad in grads if grad is not None)]

    return step


def microseconds(steps: list[Callable[[], Any]]) -> list[float]:
    """Back to back, so a tiny graph measures the host. They take turns, since its speed drifts."""

    def timed(step: Callable[[], Any], times: int = 10) -> float:
        began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        step()
        began.record()
        for _ in range(times):
            step()
        ended.record()
        ended.synchronize()
        return began.elapsed_time(ended) * 1e3 / times

    rounds = [list(map(timed, steps)) for _ in range(15)]
    return list(map(statistics.median, zip(*rounds, strict=True)))


@dataclass
class Row:
    graph: str
    size: str
    backend: str
    right: bool
    step_us: float = 0
    kernel_us: float = 0


def measure(names: list[str], backends: list[str]) -> list[Row]:
    take_turn(alone=False)
    device, compiled = "cuda" if torch.cuda.is_available() else "cpu", []
    for name, size in product(names, SIZES if device == "cuda" else ["tiny"]):
        wanted, fns, rows = stepper(GRAPHS[name], *SIZES[size], device)(), [], []
        for backend in backends:
            fn = FunctionType(GRAPHS[name].__code__.replace(), globals())  # Dynamo's cache key
            fns.append(torch.compile(fn, backend=backend, dynamic=False))
            error = worst_error(stepper(fns[-1], *SIZES[size], device)(), wanted)
            rows.append(Row(name, size, backend, name in RANDOM or error < 0.05))
        compiled.append((fns, rows))
        torch.cuda.empty_cache()  # other processes share the GPU
    take_turn(alone=True)
    for fns, rows in compiled if device == "cuda" else ():
        steps = [stepper(fn, *SIZES[rows[0].size], device) for fn in fns]
        for row, step, step_us in zip(rows, steps, microseconds(steps), strict=True):
            row.step_us, row.kernel_us = step_us, sum(kernel_times(step))
    return [row for _, rows in compiled for row in rows]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graphs", nargs="*", default=list(GRAPHS), help="default: all")
    parser.add_argument("--with", dest="backends", default="inductor,irsched")
    parser.add_argument("--jobs", type=int, default=1, help="processes that compile at once")
    args = parser.parse_args()
    backends, shares = (
        args.backends.split(","),
        [args.graphs[n :: args.jobs] for n in range(args.jobs)],
    )
    with ProcessPoolExecutor(args.jobs, get_context("spawn"), max_tasks_per_child=1) as pool:
        rows = list(chain.from_iterable(pool.map(measure, shares, [backends] * args.jobs)))
    rows.sort(key=lambda row: args.graphs.index(row.graph))
    print(f"{'us a step, and in kernels':26}" + "".join(f"{x:>18}" for x in backends))
    cases = [rows[n : n + len(backends)] for n in range(0, len(rows), len(backends))]
    for case in cases:
        cells = (f"{x.step_us:10.1f}{x.kernel_us:8.1f}" + " WRONG" * (not x.right) for x in case)
        print(f"{case[0].graph:20}{case[0].size:6}" + "".join(cells))
    for figure in ("step_us", "kernel_us") if rows[0].step_us else ():
        ratios = [getattr(case[0], figure) / getattr(case[-1], figure) for case in cases]
        mean = statistics.geometric_mean(ratios)
        print(
            f"{figure}, {backends[-1]} over {backends[0]}: {mean:.2f}x, at least {min(ratios):.2f}x"
        )
    return not all(row.right for row in rows)


if __name__ == "__main__":
    sys.exit(main())
