"""Updates through torch.compile are right, and move no more bytes than they must."""

import pytest
import torch
import triton
import triton.language as tl

import irsched
from against_eager import check, compiler
from programs import compiled_programs


@torch.library.custom_op("in_place::scale", mutates_args={"x", "others"})
def scale(x: torch.Tensor, others: list[torch.Tensor], by: float) -> torch.Tensor:
    torch._foreach_mul_([x, *others], by)
    return x.sum()


scale.register_fake(lambda x, others, by: x.new_empty(()))


def rope(x, at, rows):
    low, high = x[:, :64].chunk(2, -1)
    x[:, :64] = torch.cat([low * 0.6 - high * 0.8, high * 0.6 + low * 0.8], -1)


def pairs(x, at, rows):
    x.copy_(torch.stack([x[:, 1::2], -x[:, ::2]], -1).flatten(1))


def assign(x, at, rows):
    x[at, 8:] = rows[:, 8:].exp()


def accumulate(x, at, rows):
    x.index_put_((at,), rows, accumulate=True)


def masked(x, at, rows):
    x[x > 0] = 1.0


def returned(x, at, rows):
    return x.index_copy_(0, at, rows)[:2]


def custom(x, at, rows):
    return scale(x[1], [x[3, ::2], rows], 2.0)


def foreach(x, at, rows):
    torch._foreach_addcmul_([x, rows], [x, rows], [x, rows], 0.5)
    torch._foreach_copy_([rows], [x[:3]])


# Each with the number of kernels that it may launch.
UPDATES = {
    "flip": (lambda x, at, rows: x.copy_(x.flip(0)), 1),
    "flip of both axes": (lambda x, at, rows: x[:95, :95].copy_(x[:95, :95].flip(0, 1)), 1),
    "transpose": (lambda x, at, rows: x.copy_(x.t() + x), 1),
    "short roll": (lambda x, at, rows: x.copy_(x.roll(5, 1)), 1),
    "softmax": (lambda x, at, rows: x[:, :70].copy_(x[:, :70].softmax(-1)), 1),
    "centre on a column": (lambda x, at, rows: x.copy_(x - x[:, :1]), 1),
    "rope": (rope, 1),
    "pairs": (pairs, 1),
    "disjoint slices": (lambda x, at, rows: x[::2].add_(x[1::2]), 1),
    "diagonal": (lambda x, at, rows: x.diagonal(2).add_(1), 1),
    "as_strided": (lambda x, at, rows: x.as_strided((5, 5), (200, 2), 7).neg_(), 1),
    "index_put": (assign, 1),
    "index_put with accumulate": (accumulate, 1),
    "index_add": (lambda x, at, rows: x.index_add_(0, at, rows, alpha=2), 1),
    "index_copy": (lambda x, at, rows: x[10:].index_copy_(0, at, rows), 1),
    "index_fill": (lambda x, at, rows: x.index_fill_(1, at, 3), 1),
    "scatter": (lambda x, at, rows: x.scatter_(0, at[:, None].expand_as(rows), rows), 1),
    "scatter_add": (lambda x, at, rows: x.scatter_add_(0, at[:, None].expand_as(rows), rows), 1),
    "scatter_reduce": (lambda x, at, rows: x.scatter_reduce_(0, at[None], rows, "amax"), 0),
    "masked_fill": (lambda x, at, rows: x[3:].masked_fill_(x[3:] < 0, 0), 1),
    "mask": (masked, 1),
    "bernoulli": (lambda x, at, rows: x[4:].bernoulli_(0.5), 0),
    "addmm": (lambda x, at, rows: x.addmm_(rows.t(), rows, beta=0.5), 0),
    "matmul into a slice": (lambda x, at, rows: x[:3].copy_(rows[:, :3] @ rows), 0),
    "custom op": (custom, 0),
    "foreach": (foreach, 2),
}


def arguments(device):
    return [
        x.to(device) for x in (torch.randn(96, 96), torch.tensor([7, 0, 30]), torch.randn(3, 96))
    ]


def only_program(fn, *args, **how):
    with compiled_programs() as programs:
        check(fn, *args, **how)
    (program,) = programs
    return program


@pytest.mark.parametrize("name", UPDATES)
def test_an_update_needs_no_buffer(name, mode):
    update, kernels = UPDATES[name]
    report = only_program(lambda *args: update(*args) is None, *arguments(mode)).report
    assert report.peak_bytes <= 4 and report.kernels <= kernels, report


def test_returning_what_was_updated_costs_no_copy(mode):
    assert only_program(returned, *arguments(mode)).report.peak_bytes == 0
    assert only_program(lambda x, at, rows: x.mul_(2), *arguments(mode)).report.peak_bytes == 0


def test_producers_write_into_a_cat_of_many_pieces(mode):
    def fn(x, at, rows):
        return torch.cat([rows[:, :3] @ x[n : n + 3] for n in range(10)])

    report = only_program(fn, *arguments(mode)).report
    assert (report.copies, report.kernels, report.peak_bytes) == (0, 0, 30 * 96 * 4)


def test_a_transposed_cache_is_updated_in_place(mode):
    def fn(x, at, rows):
        x.T.index_copy_(1, at, rows.T)

    report = only_program(fn, *arguments(mode)).report
    assert (report.copies, report.peak_bytes) == (0, 0)


def test_gradients_accumulate_in_place_under_compiled_autograd(mode):
    w = torch.randn(8, 8, device=mode, requires_grad=True)
    with compiled_programs() as programs:
        for _ in range(3):
            loss = (w * w).sum()
            with torch._dynamo.compiled_autograd._enable(torch.compile(backend="irsched")):
                loss.backward()
    torch.testing.assert_close(w.grad, 6 * w)
    assert programs[-1].graph.writable and programs[-1].report.peak_bytes == 0


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_convolution_plus_binary_in_place():
    def fn(residual, x, w):
        settings = [1, 1], [1, 1], [1, 1], 1, "add", None, None, [], None
        before = residual * 2
        torch.ops.mkldnn._convolution_pointwise_.binary(residual, x, w, None, *settings)
        return before, residual + 1

    # Torch gives this operator no fake of its own.
    torch.library.register_fake("mkldnn::_convolution_pointwise_.binary")(lambda out, *rest: out)
    shapes = [(1, 4, 5, 5), (1, 3, 5, 5), (4, 3, 3, 3)]
    args = [torch.randn(shape).to(memory_format=torch.channels_last) for shape in shapes]
    check(fn, *args, compile=lambda fn: irsched.lower(fn, args))


def test_set(mode):
    def fn(x, y):
        before, new = x * 2, y + 1
        x.set_(new)
        return before, new * 3

    args = torch.randn(4, device=mode), torch.randn(4, device=mode)
    check(fn, *args, compile=lambda fn: irsched.lower(fn, args), twice=True)


def test_storage_that_is_freed_and_allocated_again(mode):
    import torch._inductor.inductor_prims

    def fn(full, shard):
        torch.ops.inductor.resize_storage_bytes_(full, 32)
        full.copy_(shard * 2)
        result = full.sum()
        torch.ops.inductor.resize_storage_bytes_(full, 0)
        return result

    full, shard = torch.ones(8, device=mode), torch.ones(8, device=mode)
    program = irsched.lower(fn, (full, shard))
    full.untyped_storage().resize_(0)
    assert program(full, shard) == 16 and full.untyped_storage().size() == 0


@triton.jit
def add_into(out, x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(out + at, at < n) + tl.load(x + at, at < n), at < n)


@pytest.mark.gpu
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_users_triton_kernel(dynamic):
    def fn(x, at, rows):
        before = x[:3].sum()
        add_into[(triton.cdiv(rows.numel(), 64),)](x, rows.exp(), rows.numel(), BLOCK=64)
        return before, x[:3].sum()

    report = only_program(fn, *arguments("cuda"), compile=compiler(dynamic=dynamic)).report
    assert report.copies == 0


def test_a_copy_out_and_back_vanishes(mode):
    def fn(x, at, rows):
        x.copy_(saved := x.clone())
        return x.mul_(saved.amax(1, keepdim=True)) is None

    assert only_program(fn, *arguments(mode)).report.peak_bytes == 0
