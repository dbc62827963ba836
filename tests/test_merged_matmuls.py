"""Narrow matmuls that share a large matrix become one."""

import random

import pytest
import torch
import torch.nn.functional as F

from against_eager import check, compiler
from irsched.passes import merge_matmuls
from programs import compiled_programs, slow_when_interpreted


def matmuls(program):
    return program.schedule.count("mm.")


@slow_when_interpreted
@pytest.mark.parametrize("biased", [False, True])
def test_projections_and_their_gradients(biased, mode):
    def project(x, weights, biases):
        return [F.linear(x, w, b).sin() for w, b in zip(weights, biases, strict=True)]

    def leaf(*shape):
        return (torch.randn(shape, device=mode) / 45).requires_grad_()

    widths = (16, 8, 8)
    args = leaf(2, 1024, 2048), [leaf(n, 2048) for n in widths]
    with compiled_programs() as programs:
        check(project, *args, [leaf(n) if biased else None for n in widths], backward=True)
    assert list(map(matmuls, programs)) == [1, 2]


def random_program(rng):
    """Products and sums of square matrices, among writes to their operands and results."""
    lines = ["def fn(v):", "v = list(v)"]
    for known in range(4, 14):
        a, b, c, d = (f"v[{rng.randrange(known)}]{rng.choice(['', '.T'])}" for _ in range(4))
        shared = rng.choice(["v[0]", "v[0]", "v[0].T", a])
        forms = [f"{shared} @ {b}", f"{b} @ {shared}", f"torch.addmm({c}[0], {shared}, {b})"]
        lines.append(f"v.append({rng.choice([*forms, *forms, f'{a} @ {b} + {c} @ {d}'])})")
        lines += [f"{rng.choice([shared, b, 'v[-1]'])}[1:].mul_(0.5)"] * (rng.random() < 0.25)
    return "\n    ".join([*lines, f"return [v[n] for n in {rng.sample(range(4, 14), 7)}]"])


def test_random_programs(monkeypatch):
    monkeypatch.setattr(merge_matmuls, "MIN_SAVING_NS", 0)
    monkeypatch.setattr(merge_matmuls._Merger, "saving", lambda self, group: len(group))
    merged = 0
    for seed in range(12):
        torch._dynamo.reset()
        exec(source := random_program(random.Random(seed)), scope := {"torch": torch})
        torch.manual_seed(seed)
        matrices = [torch.randn(8, 8, dtype=torch.float64) / 3 for _ in range(4)]
        with compiled_programs() as programs:
            check(scope["fn"], matrices, compile=compiler())
        merged += "%joined" in programs[0].ir
    assert merged >= 6, source
