"""A mask that depends on no input becomes `is_causal`, or nothing, exactly when it means that."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import irsched
from against_eager import check, compiler
from irsched.dialects.ops import CallOp
from irsched.dialects.types import is_tensor, layout_of
from programs import compiled_programs, not_interpreted

N = 24


def lower(x, diagonal=0):
    return torch.ones(x.shape[-2], N, dtype=torch.bool, device=x.device).tril(diagonal)


def additive(x, hidden, visible=0.0):
    return torch.full_like(lower(x), hidden, dtype=x.dtype).masked_fill_(lower(x), visible)


def with_a_hole(x):
    mask = lower(x).repeat(2, 1, 1, 1)
    mask[1, 0, 7, 3] = False
    return mask


FLAGS = {
    "causal": lower,
    "infinite": lambda x: additive(x, -torch.inf),
    "least": lambda x: additive(x, torch.finfo(x.dtype).min).expand(2, 1, N, N),
    "literal": lambda x: torch.where(lower(x), torch.tensor(0.0).to(x), -torch.inf),
    "open": lambda x: lower(x, N),
}
MASKS = {
    "shifted": lambda x: lower(x, 1),
    "window": lambda x: lower(x) & ~lower(x, -4),
    "anticausal": lambda x: lower(x).T.contiguous(),
    "hole": with_a_hole,
    "mild": lambda x: additive(x, -2.0),
    "sloped": lambda x: additive(x, -torch.inf) + torch.arange(N, device=x.device).to(x) / N,
    "one row": lambda x: lower(x)[:1],
    "from data": lambda x: lower(x) | (x[0, 0, :, :1] > 100),
    "random": lambda x: lower(x) | (torch.rand(N, N, device=x.device) > 2),
}


def operands(device, queries=N, **flags):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    torch.manual_seed(0)
    return [torch.randn(2, 2, n, 16, dtype=dtype, device=device, **flags) for n in (queries, N, N)]


def masked_calls(fn, *args, **settings):
    """Whether each attention operator takes a mask, once the results have matched eager's."""
    tolerance = 3e-2 if args[0].is_cuda else 1e-4
    with compiled_programs() as programs:
        check(fn, *args, atol=tolerance, rtol=tolerance, **settings)
    return masks_in(programs)


def masks_in(programs):
    steps = (step for program in programs for step in program.graph.steps)
    calls = [x for x in steps if isinstance(x, CallOp) and "attention" in x.target]
    shapes = ([layout_of(x).shape for x in call.values if is_tensor(x)] for call in calls)
    return [any(len(x) in (2, 4) and str(x[-1]) == str(N) for x in operands) for operands in shapes]


@pytest.mark.parametrize("name", FLAGS | MASKS)
@not_interpreted
def test_training(name, mode):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, (FLAGS | MASKS)[name](q))

    found = masked_calls(attend, *operands(mode, requires_grad=True), backward=True)
    assert found == [name in MASKS] * 2


@pytest.mark.parametrize(("queries", "masked"), [(N, False), (N - 4, True)])
@not_interpreted
def test_inference(queries, masked, mode):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, lower(q))

    assert masked_calls(attend, *operands(mode, queries)) == [masked]


@not_interpreted
def test_a_mask_that_is_written_between_two_uses(mode):
    def attend(q, k, v):
        mask = additive(q, -torch.inf)
        first = F.scaled_dot_product_attention(q, k, v, mask)
        mask[5:, 2] = -torch.inf
        return F.scaled_dot_product_attention(first, k, v, mask), mask

    assert masked_calls(attend, *operands(mode)) == [False, True]


@not_interpreted
def test_a_checkpointed_layer(mode):
    def attend(q, k, v):
        return checkpoint(F.scaled_dot_product_attention, q, k, v, lower(q), use_reentrant=False)

    found = masked_calls(attend, *operands(mode, requires_grad=True), backward=True)
    assert set(found) == {False}


@not_interpreted
def test_varying_lengths_keep_their_mask(mode):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, lower(q))

    longer = operands(mode, N + 8)
    tolerance = {"atol": 3e-2, "rtol": 3e-2}
    check(attend, *operands(mode), then=[longer], compile=compiler(dynamic=True), **tolerance)


@not_interpreted
def test_a_whole_step(mode):
    def trained(compile):
        weights = operands(mode, requires_grad=True)
        optimizer = torch.optim.SGD(weights, 0.01)

        @compile
        def step():
            F.scaled_dot_product_attention(*weights, lower(weights[0])).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        for _ in range(3):
            step()
        return weights

    with compiled_programs() as programs:
        got = trained(irsched.compile_step)
    tolerance = 3e-2 if mode == "cuda" else 1e-4
    torch.testing.assert_close(got, trained(lambda fn: fn), atol=tolerance, rtol=tolerance)
    assert masks_in(programs) == [False] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION])
def test_dropout_draws_the_same_numbers(kind):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, lower(q), dropout_p=0.5)

    with sdpa_kernel(kind):
        found = masked_calls(attend, *operands("cuda", requires_grad=True), backward=True)
    assert found == [False] * 2
