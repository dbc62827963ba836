"""Writes and aliases that tracing hides or loses: custom operators, users' kernels and `.data`."""

import pytest
import torch
import torch.utils._triton
import triton
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction

import irsched
from against_eager import check
from programs import not_interpreted


@pytest.mark.parametrize(
    "assign",
    [
        lambda a, b: setattr(a, "data", b.data.clone()),
        lambda a, b: [setattr(x, "data", torch.zeros(2)) for x in (a, b)],
        lambda a, b: (setattr(a, "data", b * 2), b * 2),
    ],
)
def test_what_is_assigned_to_data_stays_apart(assign):
    a, b = torch.ones(2), torch.ones(2)
    with torch.no_grad():
        results = torch.compile(assign, backend="irsched")(a, b) or ()
    tensors = [a, b, *filter(torch.is_tensor, results)]
    assert len({x.data_ptr() for x in tensors}) == len(tensors)


def test_equal_parts_of_two_calls_stay_apart():
    x = torch.randn(3, 3, requires_grad=True)
    check(lambda x: (x.max(0)[0], x.max(0)[0].view(3, 1)), x, backward=True)


@torch.library.custom_op("hidden_writes::grow_by", mutates_args=["out"])
def grow_by(out: torch.Tensor, factor: torch.Tensor) -> None:
    out.add_(1).mul_(factor)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    "pick",
    [
        lambda y, x: (y, y),
        lambda y, x: (y[1], y[1]),
        lambda y, x: (y, x * 2),
        lambda y, x: ((z := y.T.reshape(-1))[:2], z[:2]),
    ],
)
def test_a_custom_operator_reads_what_it_has_written(pick, grad, mode):
    def fn(x, w):
        out, factor = pick(y := x * 2, x)
        grow_by(out, factor)
        return y * w, out + 1

    check(fn, torch.randn(3, 4, device=mode), torch.ones(4, device=mode, requires_grad=grad))


def test_it_does_so_in_a_strided_input(mode):
    check(lambda x: grow_by(x[0], x[0]), torch.randn(2, 4, device=mode)[:, :2])


@torch.library.custom_op("hidden_writes::noise", mutates_args=())
def noise(x: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(x)


noise.register_fake(torch.empty_like)


def test_two_calls_of_a_custom_operator_draw_twice():
    check(lambda w, x: w * (noise(x) - noise(x)), torch.ones(3, requires_grad=True), torch.ones(3))


@triton.jit
def grow_kernel(out, factor, size: tl.constexpr):
    at = tl.arange(0, size)
    tl.store(out + at, tl.load(out + at) + 1)
    tl.debug_barrier()
    tl.store(out + at, tl.load(out + at) * tl.load(factor + at))


@torch.library.triton_op("hidden_writes::grow_in_triton", mutates_args=["out"])
def grow_in_triton(out: torch.Tensor, factor: torch.Tensor) -> None:
    torch.library.wrap_triton(grow_kernel)[(1,)](out, factor, size=out.numel())


@not_interpreted
@pytest.mark.parametrize("same", [False, True])
def test_a_users_kernel_writes_a_view(same, mode, monkeypatch):
    if mode == "cpu":
        monkeypatch.setattr(grow_kernel, "run", InterpretedFunction(grow_kernel.fn).run)

    def fn(x, y):
        grow_in_triton(row := x[1], row if same else y)
        return x + 1

    check(fn, torch.randn(2, 4, device=mode), torch.randn(4, device=mode))


def test_a_gradient_uses_the_value_from_before_an_assignment_to_data():
    def fn(w, x):
        y = (w * x).sin()
        w.data = w.data * 0.5
        return y

    check(fn, torch.ones(2, requires_grad=True), torch.ones(2), backward=True)


def old_view(x, y):
    old = x[0]
    x.data = y * 2
    return old


def assigned_then_written(x, y):
    x.data = y * 2
    x.mul_(3)


def data_written_twice(x, y):
    x.data += y
    x.data -= 3


def statistics_alone(x, y):
    torch.batch_norm_update_stats(x, y[0], y[1], 0.5)


@pytest.mark.parametrize(
    "fn",
    [
        old_view,
        assigned_then_written,
        data_written_twice,
        statistics_alone,
        lambda x, y: grow_by(torch.view_as_complex(x), y[0]),
        lambda x, y: grow_by(x[0], x.view(torch.int32)[0]),
        lambda x, y: grow_by(x.detach(), x),
        lambda x, y: ((z := x * 2).unsafe_chunk(2)[0].add_(1), z)[1],
    ],
)
def test_what_tracing_would_get_wrong_runs_eagerly(fn):
    with pytest.warns(UserWarning, match="irsched leaves a graph to PyTorch"):
        check(fn, torch.rand(2, 2), torch.rand(2, 2))


def test_running_statistics_are_read_after_their_update():
    def fn(x, mean, variance):
        return mean * 2, torch.batch_norm_update_stats(x, mean, variance, 0.5)[0], mean * 2

    check(fn, torch.randn(3, 2), torch.zeros(2), torch.ones(2))


def grown(x):
    return x.add_(1) * 2


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: torch.cond(x.sum() > 0, grown, grown, (x,)), "writes to a tensor from outside"),
        (lambda x: x.set_(x * 2).set_(x * 3), "a new storage twice"),
        (lambda x: x.set_(x * 2).t_(), "changes the shape of an input"),
    ],
)
def test_lowering_refuses_writes_that_it_would_lose(fn, message):
    with pytest.raises(irsched.IRError, match=message):
        irsched.lower(fn, (torch.ones(2, 3),))
