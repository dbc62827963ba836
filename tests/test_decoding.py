"""Matmuls with few rows and attention with few queries, which become kernels."""

import pytest
import torch
import torch.nn.functional as F

import irsched
from against_eager import check, compiler
from programs import compiled_programs


def randn(device, *shapes, dtype=torch.bfloat16):
    torch.manual_seed(0)
    return [(torch.randn(x, device=device) * x[-1] ** -0.25).to(dtype) for x in shapes]


def as_kernels(fn, *args):
    with compiled_programs() as programs:
        check(fn, *args, atol=2e-2, rtol=2e-2)
    assert not [x for x in programs[0].report.calls if "mm" in x or "attention" in x]
    return programs[0]


MATMULS = {
    "one row": (F.linear, (1, 264), (250, 264)),
    "one row, weight by rows": (torch.mm, (1, 256), (256, 264)),
    "ragged": (F.linear, (3, 264), (250, 264)),
    "in parts, with a bias": (F.linear, (33, 512), (136, 512), (136,)),
    "weight by rows": (torch.mm, (16, 384), (384, 200)),
    "batched": (torch.bmm, (3, 5, 256), (3, 256, 96)),
    "with what follows": (lambda x, w, y: (F.linear(x, w) + y).relu(), (2, 72), (920, 72), (920,)),
    "gated": (lambda x, a, b: F.silu(x @ a.T) * (x @ b.T), (4, 64), (1024, 64), (1024, 64)),
    "onto its input": (lambda x, w: x.copy_(x @ w), (2, 264), (264, 264)),
    "and then a softmax": (lambda x, w: F.linear(x * 2, w).softmax(-1), (2, 64), (1024, 64)),
}


@pytest.mark.parametrize("name", MATMULS)
def test_a_matmul_with_few_rows(name, mode):
    fn, *shapes = MATMULS[name]
    as_kernels(fn, *randn(mode, *shapes, dtype=torch.half if "by" in name else torch.bfloat16))


def test_matmuls_that_share_an_input_share_a_launch(mode):
    x, *weights = randn(mode, (4, 512), (256, 512), (128, 512), (128, 512))
    program = as_kernels(lambda x, *weights: [F.linear(x, w) for w in weights], x, *weights)
    assert (program.report.kernels, program.report.copies) == (2, 0)


@pytest.mark.parametrize(
    "shapes", [((65, 256), (256, 256)), ((4, 100), (1024, 100)), ((4, 64), (64, 64))]
)
def test_others_stay_library_calls(shapes):
    assert "aten.mm.default" in irsched.lower(F.linear, randn("cpu", *shapes)).report.calls


def test_a_varying_number_of_rows_stays_a_library_call():
    x, w = randn("cpu", (4, 256), (256, 256))
    with compiled_programs() as programs:
        compiler(dynamic=True)(lambda x, w: x @ w)(x, w)
    assert "aten.mm.default" in programs[0].report.calls


def repeated(x):
    return x[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2)


@pytest.mark.parametrize(("queries", "keys", "groups"), [(1, 128, 1), (5, 301, 1), (1, 300, 3)])
def test_attention_with_few_queries(queries, keys, groups, mode):
    def attend(q, k, v, seen):
        k, v = map(repeated, (k, v)) if groups > 1 else (k, v)
        return F.scaled_dot_product_attention(q, k, v, seen, scale=0.7)

    q, k, v = randn(mode, (2, 2 * groups, queries, 32), *[(2, 2, keys, 32)] * 2)
    seen = torch.rand(2, 1, queries, keys, device=mode) < 0.5
    seen[0, 0, 0] = mode == "cuda"  # there, torch's own kernels disagree about an empty row
    assert as_kernels(attend, q, k, v * 8, seen).report.copies == 0


@torch.library.custom_op("decoding::with_length", mutates_args=())
def with_length(x: torch.Tensor) -> tuple[torch.Tensor, int]:
    return x + 1, len(x)


with_length.register_fake(lambda x: (torch.empty_like(x), len(x)))


def test_an_integer_that_nobody_reads_does_not_prevent_replay():
    program = irsched.lower(lambda x: with_length(x)[0], (torch.ones(3),))
    assert program.interface.replayable and program(torch.ones(3)).sum() == 6
