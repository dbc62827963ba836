"""More programs that update in place, of kinds and sizes that no rule was written for.

python benchmarks/run.py --module in_place masked_softmax symmetrize ...
"""

from __future__ import annotations

import torch
from torch import Tensor

from workloads import FP32_TOLERANCE, Compile, Job, state, workload


@workload
def masked_softmax(compile: Compile, shrink: int) -> Job:
    """Scores are scaled, masked and normalised where they lie, in the used part of a buffer."""
    rows, used = 48000 // shrink, 3000 // shrink
    buffer, hidden = state(rows, 4096 // shrink), torch.rand(used) < 0.1

    def normalise() -> None:
        scores = buffer[:, :used]
        scores.mul_(0.5).masked_fill_(hidden, float("-inf"))
        scores.copy_(scores.softmax(-1))

    run = compile(normalise)
    return Job(lambda: run() or [buffer], 2 * rows * used * buffer.itemsize)


@workload
def symmetrize(compile: Compile, shrink: int) -> Job:
    """A batch of preconditioners, each averaged with its own transpose."""
    x = state(12, 2560 // shrink, 2560 // shrink, dtype=torch.float32)

    def average() -> None:
        x.copy_(0.5 * (x + x.mT))

    run = compile(average)
    return Job(lambda: run() or [x], 2 * x.nbytes, FP32_TOLERANCE)


@workload
def interleaved_rope(compile: Compile, shrink: int) -> Job:
    """GPT-J's rotation of neighbouring pairs, on the first quarter of each head."""
    tokens = 20000 // shrink
    q, cos, sin = state(tokens, 16, 256), state(tokens, 1, 32), state(tokens, 1, 32)

    def rotate() -> None:
        even, odd = q[..., 0:64:2], q[..., 1:64:2]
        turned = torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1)
        q[..., :64] = turned.flatten(-2)

    run = compile(rotate)
    return Job(lambda: run() or [q], q.nbytes // 2)


@workload
def periodic_halo(compile: Compile, shrink: int) -> Job:
    """The ghost cells of a 3-D grid are filled from the opposite faces, and a plane is summed."""
    n = 448 // shrink + 2
    u = state(n, n, n, dtype=torch.float32)

    def exchange() -> Tensor:
        for axis in range(3):
            u.select(axis, 0).copy_(u.select(axis, n - 2))
            u.select(axis, n - 1).copy_(u.select(axis, 1))
        return u[1].sum(0)

    run = compile(exchange)
    return Job(lambda: [run(), u], 13 * u[0].nbytes, FP32_TOLERANCE)


@workload
def butterflies(compile: Compile, shrink: int) -> Job:
    """Three stages of a Walsh-Hadamard transform."""
    x = state(9000 // shrink, 8192 // shrink, dtype=torch.float32)

    def stages() -> None:
        for span in (x.shape[1] // 2, x.shape[1] // 4, x.shape[1] // 8):
            pairs = x.view(x.shape[0], -1, 2, span)
            low, high = pairs[:, :, 0], pairs[:, :, 1]
            total, difference = (low + high) * 0.5**0.5, (low - high) * 0.5**0.5
            low.copy_(total)
            high.copy_(difference)

    run = compile(stages)
    return Job(lambda: run() or [x], 2 * x.nbytes, FP32_TOLERANCE)
