"""Everyday fused graphs, forward and backward, each tiny, large and oddly sized.

python benchmarks/ordinary.py --with inductor,irsched
"""

from __future__ import annotations

import argparse
import statistics
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from run import worst_error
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


def microseconds(step: Callable[[], Any]) -> float:
    """Back to back, so a tiny graph measures the host."""

    def timed(steps: int) -> float:
        began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        began.record()
        for _ in range(steps):
            step()
        ended.record()
        ended.synchronize()
        return began.elapsed_time(ended) * 1e3 / steps

    return statistics.median(timed(10) for _ in range(7))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graphs", nargs="*", default=GRAPHS, help="default: all")
    parser.add_argument("--with", dest="backends", default="inductor,irsched")
    args, ratios, wrong = parser.parse_args(), [], 0
    device, backends = "cuda" if torch.cuda.is_available() else "cpu", args.backends.split(",")
    sizes = SIZES if device == "cuda" else {"tiny": SIZES["tiny"]}
    for name, size in ((name, size) for name in args.graphs for size in sizes):
        wanted, line, times = (
            stepper(GRAPHS[name], *sizes[size], device)(),
            f"{name:20}{size:6}",
            [],
        )
        for backend in backends:
            torch._dynamo.reset()
            step = stepper(torch.compile(GRAPHS[name], backend=backend), *sizes[size], device)
            right = name in RANDOM or worst_error(step(), wanted) < 0.05
            times += [microseconds(step)] if device == "cuda" else []
            line += (
                f"{backend:>10}"
                + "".join(f"{x:9.1f} us" for x in times[-1:])
                + " WRONG" * (not right)
            )
            wrong += not right
        ratios += [times[0] / times[-1]] if times else []
        print(line, flush=True)
    if ratios:
        mean = statistics.geometric_mean(ratios)
        print(f"{backends[-1]} over {backends[0]}: {mean:.2f}x, at least {min(ratios):.2f}x")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
