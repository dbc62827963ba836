"""What autograd makes of a compiled graph's results, and of the tensors that it saves."""

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from against_eager import check, compiler
from programs import not_interpreted


def a_buffer(x, b):
    y = (x + b).tanh()
    b.mul_(3)
    return y.sum()


def a_view_of_a_buffer(x, b):
    y = (x[:, :4] * 2 + b.chunk(2)[1]).sin()
    b[2:].neg_()
    return y.sum()


def a_parameter(x, b):
    y = x.tanh()
    with torch.no_grad():
        x.mul_(2)
    return y.sum()


def a_running_mean(x, mean):
    y = (x - mean).softmax(-1)
    mean.lerp_(x.detach().mean(0), 0.5)
    return (y * y).sum()


@not_interpreted
@pytest.mark.parametrize("fn", [a_buffer, a_view_of_a_buffer, a_parameter, a_running_mean])
def test_nothing_is_recomputed_from_what_was_overwritten(fn, mode):
    x, b = torch.randn(64, 8, device=mode, requires_grad=True), torch.randn(8, device=mode)
    check(fn, x, b, backward=True, twice=True)


def test_nor_from_an_activation_that_is_overwritten():
    def inner(h):
        y = (h + 1).tanh().sum()
        h.mul_(2)
        return y

    x = torch.randn(64, requires_grad=True)
    got, want = (
        torch.autograd.grad(f(h := x * 2) + h.sum(), x) for f in (compiler()(inner), inner)
    )
    torch.testing.assert_close(got, want)


@not_interpreted
@pytest.mark.parametrize("cuda_graphs", [False, True])
@pytest.mark.parametrize("view", [lambda h: h[:, -1], torch.t, lambda h: h.view(-1)])
def test_a_result_may_also_be_detached(view, cuda_graphs, mode):
    def fn(x, w):
        h = (x @ w) * 2
        return view(h), h.detach(), h.sum()

    x, w = torch.randn(6, 4, device=mode, requires_grad=True), torch.randn(4, 8, device=mode)
    check(fn, x, w, backward=True, twice=True, compile=compiler(cuda_graphs=cuda_graphs))


@not_interpreted
@pytest.mark.parametrize("cuda_graphs", [False, True])
@pytest.mark.parametrize("shape", [(6,), (2, 3)])
def test_two_parameters_never_share_a_gradient(shape, cuda_graphs, mode):
    a, b = (torch.ones(x, device=mode, requires_grad=True) for x in ((2, 3), shape))
    fn = compiler(cuda_graphs=cuda_graphs)(lambda a, b: (a + b.reshape(2, 3)).sin().sum())
    for _ in range(4):
        a.grad = b.grad = None
        fn(a, b).backward()
        assert a.grad.data_ptr() != b.grad.data_ptr()


def test_a_write_to_a_saved_input_is_noticed():
    x, w = torch.ones(2, 3, 4), torch.ones(4, 4, requires_grad=True)
    y = compiler()(lambda x, w: (x @ w).sum())(x, w)
    x.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


def test_a_returned_window_gets_its_whole_gradient():
    x = torch.randn(8, requires_grad=True)
    with pytest.warns(UserWarning, match="view whose elements overlap"):
        check(lambda x: (x * 2).unfold(0, 3, 1), x, backward=True)
    check(lambda x: (x * 2).unfold(0, 2, 2).expand(3, 4, 2), x, backward=True)


def test_a_saved_tensor_of_fixed_size_may_have_symbolic_strides():
    def fn(x):
        y = x.sin().transpose(0, 1)[:2, :3]
        return y @ y.t()

    check(fn, torch.randn(14, 9, requires_grad=True), backward=True, compile=compiler(dynamic=True))


def with_metrics(x, w, v):
    """Each metric has an infinite derivative, or shares its memory with another."""
    h = x @ w
    first, second = h.chunk(2)
    rows = (h * 0).sqrt()
    metrics = (h - h.detach()).square().mean().sqrt(), (second * 0).log(), rows[0], rows[1]
    return first.sin().sum(), *metrics, x @ v


def gradients(run, chosen, *args):
    results = run(*args)
    return torch.autograd.grad([results[n].sum() for n in chosen], args[1:], materialize_grads=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_result_that_gets_no_gradient_spoils_no_other(dynamic, mode):
    x = torch.randn(4, 3, device=mode)
    weights = [torch.randn(3, 5, device=mode, requires_grad=True) for _ in range(2)]
    compiled = compiler(dynamic=dynamic)(with_metrics)
    for chosen in ([0], [5], [0, 5], [0, 3], [0]):
        got, want = (gradients(run, chosen, x, *weights) for run in (compiled, with_metrics))
        torch.testing.assert_close(got, want, equal_nan=True)


class Auxiliary(torch.autograd.Function):
    """Gives a loss a gradient of its own, as a mixture of experts does."""

    @staticmethod
    def forward(ctx, x, loss):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, torch.full((), 0.5)


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2, x * 3

    @staticmethod
    def backward(ctx, first, second):
        return first / (second.norm() + 2)


class Decaying(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(y)
        return x * 2, y * 3

    @staticmethod
    def backward(ctx, first, second):
        return first * 2, second * 3 - ctx.saved_tensors[0]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w, v: (Auxiliary.apply(x * w, loss := v.square().sum()), loss),
        lambda x, w, v: Scaled.apply(x * w * v),
        lambda x, w, v: Decaying.apply(w, v),
    ],
)
def test_a_custom_gradient_need_not_be_linear(fn):
    args = [torch.randn(3, requires_grad=True) for _ in range(3)]
    torch.testing.assert_close(*(gradients(run, [0], *args) for run in (compiler()(fn), fn)))


def test_a_hook_behind_an_unused_result_is_given_a_tensor():
    w, v = (torch.ones(2, requires_grad=True) for _ in range(2))
    v.register_hook(lambda grad: grad.clamp(-1, 1))
    compiler()(lambda w, v: (w.sum() * 2, v.sum() * 3))(w, v)[0].backward()
    assert (w.grad.tolist(), v.grad.tolist()) == ([2, 2], [0, 0])


def test_results_are_told_apart_behind_an_overwritten_subclass():
    def fn(pair, w):
        pair.mul_(2)
        return w.sin(), (w * 0).sqrt()

    w = torch.zeros(2, requires_grad=True)
    pair = TwoTensor(torch.ones(2), torch.ones(2)).requires_grad_() * 1
    compiler()(fn)(pair, w)[0].sum().backward()
    assert w.grad.tolist() == [1, 1]


def test_views_of_one_result_beside_a_subclass_are_left_to_pytorch():
    def fn(pair, w):
        return pair * 2, (h := w.exp())[0], h[1]

    w, pair = torch.zeros(2, requires_grad=True), TwoTensor(torch.ones(2), torch.ones(2))
    with pytest.warns(UserWarning, match="several views of one tensor"):
        compiler()(fn)(pair, w)[2].backward()
    assert w.grad.tolist() == [0, 1]


def test_a_graph_may_be_kept_after_one_was_not():
    x, compiled = torch.randn(3, requires_grad=True), compiler()(lambda x: (x @ x).sin().exp())
    (first,) = torch.autograd.grad(compiled(x), x)
    loss = compiled(x)
    for keep in (True, False):
        assert torch.equal(torch.autograd.grad(loss, x, retain_graph=keep)[0], first)
