"""Custom operators and backward passes run under the autocast that eager would give them."""

from functools import partial

import pytest
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import irsched
from against_eager import check, compiler
from programs import not_interpreted


def precision(x):
    """Tells apart each way that autocast can be set."""
    device = x.device.type
    return torch.finfo(torch.get_autocast_dtype(device)).eps * torch.is_autocast_enabled(device)


def define(name):
    @torch.library.custom_op(f"autocast_test::{name}", mutates_args=())
    def op(x: Tensor) -> Tensor:
        return x + 1024 * precision(x)

    op.register_fake(torch.empty_like)
    op.register_autograd(lambda ctx, grad: op(grad))
    return op


plain, ruled = define("plain"), define("ruled")
for device in ("cpu", "cuda"):
    torch.library.register_autocast("autocast_test::ruled", device, torch.float32)


@torch.library.custom_op("autocast_test::write", mutates_args=["x"])
def write(x: Tensor) -> None:
    x += 1024 * precision(x)


@torch.library.custom_op("autocast_test::square", mutates_args=())
def square(x: Tensor) -> Tensor:
    return x @ x


square.register_fake(torch.empty_like)


library = torch.library.Library("autocast_test", "FRAGMENT")
library.define("composite.named(Tensor x) -> Tensor")
library.impl("composite.named", plain, "CompositeImplicitAutograd")


@torch.compiler.allow_in_graph
def hidden(x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return plain(x)


def blocks(x):
    before = plain(x)
    with torch.autocast(x.device.type, torch.float16):
        inside = plain(x), ruled(x), checkpoint(lambda y: plain(y).sin(), x, use_reentrant=False)
        nested = torch.ops.autocast_test.composite(x), hidden(x), plain(x) * 2
        write(written := x.detach().clone())
        with torch.autocast(x.device.type, enabled=False):
            off = plain(x)
    return before * 3, inside, nested, written, off, plain(x * 2)


@pytest.mark.parametrize("outside", [False, True])
def test_blocks_in_and_around_a_graph(outside, mode):
    with torch.autocast(mode, torch.bfloat16, enabled=outside):
        check(blocks, torch.randn(4, device=mode), twice=True)
        assert torch.is_autocast_enabled(mode) == outside


@not_interpreted
def test_in_control_flow(mode):
    def turn(n, x):
        write(x := x.clone())
        return n + 1, torch.cond(n > 0, lambda y: plain(y) * 2, torch.sin, (x,))

    def fn(x):
        with torch.autocast(x.device.type, torch.float16):
            _, looped = torch.while_loop(lambda n, _: n < 2, turn, (x.new_zeros(()), x))
        return looped, torch.cond(x.sum() < 99, lambda y: plain(y), torch.sin, (x,))

    check(fn, torch.randn(4, device=mode), twice=True)


def test_lowering_keeps_the_blocks(mode):
    x = torch.randn(4, device=mode)
    check(blocks, x, compile=lambda fn: irsched.lower(fn, (x,)))


def test_the_backward_pass_is_outside_the_block():
    check(blocks, torch.randn(4, requires_grad=True), backward=True)


def test_a_result_in_another_dtype_than_its_fake_is_converted(mode):
    x = torch.randn(4, 4, device=mode)
    with torch.autocast(mode, torch.bfloat16):
        check(lambda x: square(x).double() + 1, x)


def in_float32(x, w):
    with torch.autocast(x.device.type, enabled=False):
        return x @ w


class Casting(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, x):
        return plain(x)

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, grad):
        return plain(grad)


class MixingDtypes(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(w)
        return x @ w

    @staticmethod
    def backward(ctx, grad):
        return grad @ ctx.saved_tensors[0].T, None


def gradients_agree(fn, device, inside=False):
    x, w = torch.randn(2, 8, 8, device=device)
    found = []
    for run in (compiler()(fn), fn):
        with torch.autocast(device, torch.bfloat16):
            loss = run(x.requires_grad_(), w).float().square().sum()
        with torch.autocast(device, torch.bfloat16, enabled=inside):
            found.append(torch.autograd.grad(loss, x))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("fn", [in_float32, partial(checkpoint, in_float32, use_reentrant=False)])
def test_a_float32_region_has_float32_gradients(fn, mode):
    gradients_agree(lambda x, w: fn(x, w).sin(), mode)


def test_a_backward_pass_may_ask_for_autocast():
    gradients_agree(lambda x, w: Casting.apply(x) + plain(x), "cpu")


def test_a_backward_pass_may_count_on_its_callers_autocast():
    gradients_agree(lambda x, w: MixingDtypes.apply(x, w), "cpu", inside=True)
