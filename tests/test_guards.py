"""What changes between two calls of a compiled function, unseen by Dynamo."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import irsched
from against_eager import check, compiler
from programs import compiled_programs


@pytest.mark.parametrize("asks", [lambda x: x.is_leaf, lambda x: x.grad_fn is None])
def test_a_branch_on_being_a_leaf_is_taken_again(asks):
    compiled = torch.compile(lambda x, y: y * (2 if asks(x) else 3), backend="irsched")
    leaf, one = torch.ones(2, requires_grad=True), torch.ones(())
    assert [compiled(x, one).item() for x in (leaf, leaf * 1, leaf)] == [2, 3, 2]


def test_a_varying_integer_may_outgrow_64_bits():
    x, later = torch.ones(3), (7, 2**63 + 2**40, -(2**63))
    with pytest.warns(UserWarning, match="past 64 bits"):
        check(
            lambda x, n: x * n, x, 5, then=[(x, n) for n in later], compile=compiler(dynamic=None)
        )


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook"])
def test_a_hook_may_come_and_go(kind):
    model, seen = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), torch.zeros(())
    compiled = torch.compile(model, backend="irsched")

    def count(*_):
        seen.add_(1)

    def call():
        compiled(torch.ones(2)).sum().backward()
        return seen.item()

    assert call() == 0
    with getattr(model[1], f"register_{kind}")(count):
        assert call() == 1
    assert call() == 1


def test_a_step_runs_a_late_hook_on_any_leaf():
    weight = torch.ones(2, requires_grad=True)
    step = irsched.compile_step(lambda x: (weight * x).sum().backward())
    for factor in (None, None, 10, None, 100):
        hook = factor and weight.register_hook(lambda grad, factor=factor: grad * factor)
        step(torch.ones(2))
        if hook:
            hook.remove()
    assert weight.grad.tolist() == [113, 113]


def test_the_choice_of_attention_kernels_is_followed():
    def attend(x):
        with sdpa_kernel(SDPBackend.MATH):
            y = F.scaled_dot_product_attention(x, x, x)
        return y + F.scaled_dot_product_attention(x, x, x)

    compiled, x = compiler()(attend), torch.randn(1, 2, 16, 8)
    with compiled_programs() as programs:
        for _ in range(2):
            compiled(x)
            with sdpa_kernel(SDPBackend.MATH):
                compiled(x)
    assert ["flash" in program.ir for program in programs] == [True, False]
