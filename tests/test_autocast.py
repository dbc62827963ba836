"""A custom operator's body runs under the autocast that eager would give it."""

import pytest
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from against_eager import check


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


def blocks(x):
    before = plain(x)
    with torch.autocast(x.device.type, torch.float16):
        inside = plain(x), ruled(x), checkpoint(lambda y: plain(y).sin(), x, use_reentrant=False)
        write(written := x.detach().clone())
        with torch.autocast(x.device.type, enabled=False):
            off = plain(x)
    return before, inside, written, off, plain(x * 2)


@pytest.mark.parametrize("outside", [False, True])
def test_blocks_in_and_around_a_graph(outside, mode):
    with torch.autocast(mode, torch.bfloat16, enabled=outside):
        check(blocks, torch.randn(4, device=mode), twice=True)
        assert torch.is_autocast_enabled(mode) == outside


def test_the_backward_pass_is_outside_the_block():
    check(blocks, torch.randn(4, requires_grad=True), backward=True)


def test_a_result_in_another_dtype_than_its_fake_is_converted(mode):
    x = torch.randn(4, 4, device=mode)
    with torch.autocast(mode, torch.bfloat16):
        check(lambda x: square(x).double() + 1, x)
