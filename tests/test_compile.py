"""Whole programs through torch.compile: training, dynamic sizes, and operators of every kind."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from against_eager import check, compiler
from programs import compiled_programs, slow_when_interpreted

dynamic = compiler(dynamic=True)
captures_data = torch._dynamo.config.patch(
    capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True
)


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(20, 16), nn.RMSNorm(16)
        self.layer = nn.TransformerEncoderLayer(16, 2, 24, 0.0, "gelu", batch_first=True)

    def forward(self, tokens):
        hidden = checkpoint(self.layer, self.embedding(tokens), use_reentrant=False)
        logits = self.norm(hidden) @ self.embedding.weight.t()
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


@slow_when_interpreted
def test_a_language_model_trains(mode):
    with compiled_programs() as programs:
        check(Language().to(mode), torch.randint(20, (3, 7), device=mode), backward=True, atol=1e-3)
    calls = {call for program in programs for call in program.report.calls}
    assert all("mm" in call or "attention" in call or "python" in call for call in calls), calls


def test_a_convnet_trains(mode, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    net = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2))
    x = torch.randn(3, 2, 8, 8, device=mode).to(memory_format=torch.channels_last)
    check(net.to(mode), x, backward=True, twice=True, atol=1e-3)


def test_one_compile_serves_every_size(mode):
    def fn(x, cache, scale):
        cache[: x.shape[0], 1:].mul_(scale).add_(x.flip(0).softmax(-1))
        return torch.cat([x, cache[:, 1:]]).sum(0) / x.shape[0], x.shape[0] * 2

    def args(rows, columns, scale):
        return (
            torch.randn(rows, columns, device=mode),
            torch.randn(40, columns + 1, device=mode),
            scale,
        )

    larger = (33, 130) if mode == "cuda" else (11, 19)  # than a block, either way
    with compiled_programs() as programs:
        check(fn, *args(5, 7, 0.5), then=[args(*larger, 2.0), args(2, 3, -1.0)], compile=dynamic)
    (program,) = programs
    assert program.report.copies == 0


@slow_when_interpreted
def test_dynamic_sizes_in_training(mode):
    sizes = [(3, 7), (5, 4)]
    first, second = ((torch.randint(20, size, device=mode),) for size in sizes)
    with compiled_programs() as programs:
        check(Language().to(mode), *first, then=[second], backward=True, compile=dynamic, atol=1e-3)
    assert len(programs) == 2


def test_a_marked_dimension(mode):
    compiled = torch.compile(lambda x: x.mul_(2).sum(), backend="irsched")
    with compiled_programs() as programs:
        for rows in (4, 40000 if mode == "cuda" else 400, 9):
            torch._dynamo.mark_dynamic(x := torch.ones(rows, 3, device=mode), 0)
            assert compiled(x) == 6 * rows
    assert len(programs) == 1


@captures_data
def test_sizes_that_come_from_data(mode):
    def fn(x, counts):
        pieces = x.split(counts.tolist())
        return torch.cat([piece * n for n, piece in enumerate(pieces)][::-1]), x[x > 0].exp().sum()

    def args(*counts):
        return torch.randn(6, 2, device=mode), torch.tensor(counts, device=mode)

    with compiled_programs() as programs:
        check(fn, *args(1, 2, 3), then=[args(0, 6, 0), (-args(1)[0].abs(), args(6, 0, 0)[1])])
    (program,) = programs
    assert program.ir.count("irs.item") == program.source.count("runtime.Read(") == 1


@captures_data
def test_a_read_starts_early_and_blocks_late():
    def fn(counts, x, w):
        n = counts.sum().item()
        torch._check(n >= 0)
        return x.new_ones(n) * 2, x @ w

    with compiled_programs() as programs:
        check(fn, torch.tensor([1, 2]), torch.randn(8, 8), torch.randn(8, 8))
    body = programs[0].source.partition("def run(")[2]
    assert body.index("runtime.Read(") < body.index("aten_mm(") < body.index(".numbers()")


@captures_data
def test_a_failed_check_raises_before_anything_is_written(mode):
    def fn(x, n):
        size = n.item()
        torch._check(size >= 0)
        torch._check(size <= 4)
        x[:size] = 1

    base = torch.zeros(8, device=mode)
    with pytest.raises(RuntimeError, match="<= 4"):
        compiler()(fn)(base[:4], torch.tensor(7, device=mode))
    assert not base.any()


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
def test_an_optimizer_step(mode, kind):
    def train(compile):
        torch.manual_seed(0)
        params = [nn.Parameter(torch.randn(n, 3, device=mode)) for n in (2, 2, 5)]
        optimizer = kind(params, lr=0.1, weight_decay=0.1, foreach=True)
        step = compile(optimizer.step)
        for _ in range(3):
            for param in params:
                param.grad = torch.randn_like(param)
            step()
        return params

    torch.testing.assert_close(train(torch.compile(backend="irsched")), train(lambda f: f))


def test_random_numbers_follow_the_seed(mode):
    def fn(x):
        x[1].normal_().add_(torch.rand(20, device=x.device))
        return torch.randn_like(x) + x.uniform_()

    check(fn, torch.zeros(3, 20, device=mode), compile=compiler(passes="default,shuffle{seed=5}"))


def test_control_flow_and_effects(capsys):
    def fn(x):
        torch.ops.aten._print("first")
        y = torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))
        torch.ops.aten._print("second")
        return y.mul_(2), torch.linalg.cholesky(torch.eye(2) * y.abs().sum())

    check(fn, torch.ones(3), then=[(-torch.ones(3),)])


def test_other_dtypes_stay_calls_and_views(mode):
    def fn(z, x):
        torch.view_as_real(z)[..., 0].mul_(2)
        return z * z, x.to(torch.float8_e4m3fn).float(), x.view(torch.int16)[:, 1::2] + 1

    check(fn, torch.randn(3, dtype=torch.complex64, device=mode), torch.randn(2, 4, device=mode))


def test_what_the_ir_cannot_describe_is_left_to_pytorch():
    with pytest.warns(
        UserWarning, match="irsched leaves a graph to PyTorch, because .* conjugated"
    ):
        check(lambda z: z.conj() * z, torch.randn(3, dtype=torch.complex64))


def test_inputs_that_overlap_only_in_a_later_call(mode):
    def fn(a, b):
        a.add_(1)
        return a * b

    base = torch.randn(12, device=mode)
    check(fn, torch.randn_like(base[:8]), torch.randn_like(base[:8]), then=[(base[:8], base[4:])])


def test_interleaved_inputs_may_lie_elsewhere_later(mode):
    def put(k, v, x):
        k.copy_(x)
        v.add_(-x)

    cache, other = torch.zeros(2, 3, 2, 4, device=mode).unbind()
    calls = [(x[:, :2], x[:, 2:], torch.randn(2, 2, device=mode)) for x in cache]
    calls.append((other[0, :, :2], cache[0, :, 2:], calls[0][2]))
    with compiled_programs() as programs:
        check(put, *calls[0], then=calls[1:])
    assert len(programs) == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_overlapping_inputs_may_lie_elsewhere_later(dynamic, mode):
    a, b, c = (torch.randn(n, 2, device=mode) for n in (4, 4, 9))
    later = [(a[1], a[:3]), (a[0], b[:3]), (c[0], c[:3]), (c[6], c[6:]), (b[0], b[:3])]
    compile = compiler(dynamic=dynamic)
    check(lambda row, rows: row.add_(1) + rows, a[0], a[:3], then=later, compile=compile)


@pytest.mark.parametrize("dynamic", [False, True])
def test_differentiable_inputs_that_overlap_only_in_a_later_call(dynamic):
    def outcome(compile):
        weight, run = torch.ones(12, requires_grad=True), compile(lambda a, b: a.mul_(2) + b)
        for start in (6, 2):
            x = weight * 1
            (y := run(x[1:5], x[start : start + 4])).sum().backward()
        return y.tolist(), weight.grad.tolist()

    assert outcome(compiler(dynamic=dynamic)) == outcome(lambda fn: fn)


def test_the_gradient_of_as_strided_follows_its_input():
    def outcome(compile):
        weight = torch.ones(12, requires_grad=True)
        run = compile(lambda x: x.as_strided((2,), (2,), 5) * 2)
        for start in (4, 5):
            run((weight * 1)[start : start + 4]).sum().backward()
        return weight.grad.tolist()

    with pytest.warns(UserWarning, match="as_strided with an offset"):
        assert outcome(compiler()) == outcome(lambda fn: fn)


@pytest.mark.parametrize("alias", [lambda x: x.detach().view(torch.int32), torch.Tensor.detach])
def test_inputs_that_torch_cannot_merge(alias):
    def outcome(compile):
        x = torch.ones(2, requires_grad=True)
        return compile(lambda a, b: (b.add_(b), a * a)[1])(x, alias(x)).tolist()

    with pytest.warns(UserWarning, match="inputs that overlap"):
        assert outcome(compiler()) == outcome(lambda fn: fn)


@pytest.mark.parametrize(
    "write",
    [
        lambda a, b: torch._foreach_mul_([a, a], 2.0),
        lambda a, b: torch._foreach_add_([a, b], [b, a], alpha=2),
        lambda a, b: torch._foreach_add_(self=[a, b], other=[b, a]),
        lambda a, b: torch._foreach_add_([a[:3], a[2:], b], [1.0, 2.0, 3.0]),
        lambda a, b: torch._foreach_mul_([b, a[:1], b], a[4].clone()),
        lambda a, b: torch._amp_foreach_non_finite_check_and_unscale_([a, a], b[:1] * 0, b[1:2]),
    ],
)
def test_a_foreach_write_takes_its_tensors_in_turn(write):
    check(lambda a, b: (write(a, b), a + b)[1], torch.randn(5), torch.randn(5))


FUSED_SGD = dict.fromkeys(["weight_decay", "momentum", "lr", "dampening"], 0.5) | dict.fromkeys(
    ["nesterov", "maximize", "is_first_step"], False
)


@pytest.mark.filterwarnings("ignore:irsched leaves a graph to PyTorch")
@pytest.mark.parametrize(
    "write",
    [
        lambda a, b, c: torch._foreach_addcmul_([a, b], [b, c], [c, c], c[:2] * 2),
        lambda a, b, c: torch._fused_sgd_([a], [b], [c], **FUSED_SGD),
    ],
)
def test_a_write_that_torch_cannot_trace_still_runs(write):
    check(lambda *x: (write(*x), x[0] + 1)[1], *map(torch.clone, torch.randn(3, 5)))


@pytest.mark.parametrize("view", [lambda x: x.T, lambda x: x[:, ::2], lambda x: x[1:].T])
@pytest.mark.parametrize(
    "draw",
    [
        lambda x: x.bernoulli_(0.5),
        lambda x: x.bernoulli_(x.sigmoid()),
        lambda x: x.bernoulli(0.5),
        lambda x: x.sigmoid().bernoulli(),
        lambda x: torch.empty_like(x).bernoulli_(0.5),
        lambda x: x.normal_(),
        lambda x: x.exponential_(),
        lambda x: torch.normal(1.0, x.abs()),
        lambda x: torch.poisson(x.abs()),
        lambda x: F.dropout(x, 1.0),
    ],
)
def test_strided_tensors_get_eagers_random_numbers(draw, view, mode):
    check(lambda x: (draw(view(x)) + 1, torch.rand_like(x)), torch.randn(6, 8, device=mode))


def test_huber_loss_takes_a_wider_target(mode):
    x = torch.tensor([0.5, -0.25, 2, -3], device=mode, requires_grad=True)
    check(lambda x, t: F.huber_loss(x, t).float(), x, torch.zeros_like(x).double())
    compiler()(F.huber_loss)(x, torch.zeros_like(x).double()).backward()
    assert x.grad.tolist() == [0.125, -0.0625, 0.25, -0.25]


def test_many_16_bit_terms_at_one_index_add_up_as_in_eager(mode):
    table, ones = (torch.ones(n, 4, dtype=torch.bfloat16, device=mode) for n in (2, 999))
    index = torch.zeros(999, dtype=torch.long, device=mode)
    check(lambda x, i, y: x.index_put([i], y, accumulate=True), table, index, ones)


def test_a_write_under_a_mask_keeps_the_strides(mode):
    def fn(x):
        y = x * 2
        y[x > 0] = 0
        return y, y.T.view(-1)

    check(fn, torch.randn(3, 4, device=mode).T)


@pytest.mark.parametrize(
    "formula",
    [
        lambda k: (k * 6364136223846793005 + 7) % 1000,
        lambda k: k**2 * k // 2**60,
        lambda k: (k + (2**63 - 6)) % 997,
    ],
)
def test_integers_on_the_host_do_not_overflow(formula, mode):
    x = torch.zeros(2, device=mode)
    later = [(x, k) for k in (5, -7, 3_000_000)]
    check(lambda x, k: x + formula(k), x, 3, then=later, compile=compiler(dynamic=None))


def test_integers_meet_a_float_in_the_default_dtype(mode):
    x = torch.tensor([2**24 + 1], device=mode)
    torch.set_default_dtype(torch.float64)
    try:
        check(lambda x: (x > 2**24 + 0.5, x == 2.0**24), x)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "draw",
    [
        torch.rand_like,
        lambda x: torch.randn(x.shape, device=x.device),
        lambda x: x.new_empty(len(x), 1).bernoulli_(0.5),
    ],
)
def test_a_checkpoint_repeats_its_random_numbers(draw, mode):
    def fn(x):
        return torch.utils.checkpoint.checkpoint(
            lambda y: y.sin() * draw(y), x, use_reentrant=False
        )

    check(fn, torch.randn(6, 3, device=mode, requires_grad=True), backward=True)


def test_as_strided_of_an_input_that_starts_elsewhere_later(mode):
    base = torch.arange(20.0, device=mode)
    check(lambda x: x.as_strided((3,), (2,), 2) + 1, base[:10], then=[(base[1:11],)])


def test_autocast(mode):
    def fn(x, w):
        with torch.autocast(x.device.type, torch.bfloat16):
            return (x @ w).softmax(-1), x.float() @ w

    check(fn, torch.randn(4, 8, device=mode), torch.randn(8, 8, device=mode), atol=1e-2)


def test_deterministic_algorithms_leave_scatters_to_torch():
    torch.use_deterministic_algorithms(True)
    try:
        with compiled_programs() as programs:
            check(
                lambda x, at: x.index_add_(0, at, x[at] * 2), torch.randn(4), torch.tensor([1, 1])
            )
    finally:
        torch.use_deterministic_algorithms(False)
    assert programs[0].report.calls == ("aten.index_add_",)


def test_a_symbolic_size_that_is_one_broadcasts(mode):
    def fn(x):
        middle = x[:, 6 : x.shape[1] // 2]
        return x * middle, torch.empty_like(x).copy_(middle)

    first, *rest = ((torch.randn(3, n, device=mode, requires_grad=True),) for n in (14, 15))
    check(fn, *first, then=rest, compile=dynamic, backward=True)


def add_to_windows(x, _):
    x.unfold(0, 2, 3)[:, 1].add_(1)


def assign_to_expanded(x, _):
    x[None].expand(3, 8)[1] = x * 2


def write_under_windows(x, windows):
    row = windows[1:2].expand(3, 2)
    x.mul_(2)
    return row


@torch.library.custom_op("slices::double_both", mutates_args=["a", "b"])
def double_both(a: torch.Tensor, b: torch.Tensor) -> None:
    a.mul_(2), b.mul_(2)


def write_into_gaps(x, windows):
    x[::2].as_strided((2,), (1,)).add_(1)


def write_through_strides_of_a_view(x, windows):
    x[2:].as_strided((2,), (3,)).add_(1)


def fill_the_diagonal_of_a_view(x, windows):
    x.view(2, 4)[:, :2].contiguous()[None][0].fill_diagonal_(0), x.add_(1)


def write_beside_detached(x, windows):
    double_both(x.data[:1], x[1:])


@pytest.mark.parametrize(
    "fn",
    [
        add_to_windows,
        assign_to_expanded,
        write_under_windows,
        write_into_gaps,
        fill_the_diagonal_of_a_view,
        write_through_strides_of_a_view,
        write_beside_detached,
    ],
)
def test_writes_that_functionalization_gets_wrong(fn):
    with pytest.warns(UserWarning, match="irsched leaves a graph to PyTorch, because it writes"):
        check(fn, x := torch.randn(8), x.unfold(0, 2, 1))


def test_a_foreach_write_to_a_view_keeps_its_gradient():
    def fn(x, scale):
        y = x * 2
        torch._foreach_mul_([y[0], y[2]], [scale, scale * 3])
        return y

    inputs = torch.randn(3, 2, requires_grad=True), torch.randn(2, requires_grad=True)
    with pytest.warns(UserWarning, match="it writes to a differentiable view with _foreach_mul_"):
        check(fn, *inputs, backward=True)


def test_views_of_a_tensor_that_was_detached_keep_a_later_gradient():
    def fn(x):
        state = (x * 2).detach().add_(x.sin())
        return state, state[None]

    with pytest.warns(UserWarning, match="a detached tensor that a write has made differentiable"):
        check(fn, torch.randn(3, requires_grad=True), backward=True)


def test_a_differentiable_chunk_of_an_overwritten_input_stays_a_view():
    compiled = torch.compile(lambda total, x: total.add_(x).chunk(2)[1], backend="irsched")
    with pytest.warns(UserWarning, match="returns a differentiable chunk"):
        half = compiled(total := torch.zeros(4), torch.ones(4, requires_grad=True))
    assert half.data_ptr() == total[2:].data_ptr()


def test_reading_through_expand_is_compiled(mode):
    def fn(cache, x):
        cache[1] = x
        return cache[:, None].expand(4, 2, 3).reshape(8, 3).add_(1)

    with compiled_programs() as programs:
        check(fn, torch.randn(4, 3, device=mode), torch.randn(3, device=mode))
    assert len(programs) == 1


def test_views_of_inputs_that_share_a_storage():
    def fn(a, b):
        b.view(4, -1).mul_(a.reshape(4, 6))
        low, high = b.chunk(2)
        high[10] = high.sum(0)
        return a[0] + 1, high, low

    with pytest.warns(UserWarning, match="overlap, and returns a view"):
        check(fn, a := torch.randn(1, 12, 2), a.view(-1), twice=True)


def test_disjoint_inputs_that_share_a_storage_are_compiled():
    with compiled_programs() as programs:
        check(lambda q, k: (q.mul_(2), k.add_(1)), *torch.randn(4, 6).split([4, 2], 1))
    assert len(programs) == 1


def test_a_view_of_a_strided_input_beside_inputs_that_share_a_storage():
    def fn(a, b, c, rows):
        a.index_put_((rows,), b[:2] + c[0, :3], accumulate=True)
        return a.chunk(2, 1)[0]

    check(fn, torch.randn(7, 6)[:, ::2], b := torch.randn(7, 3), b.view(3, 7), torch.tensor([4, 1]))


def test_index_fill_keeps_the_order_of_dimensions(mode):
    def fn(x, y, columns):
        y.index_fill_(1, columns, 3)
        return x[:4].index_fill(1, columns, 2)

    x, y = (torch.randn(8, 8, device=mode).t() for _ in range(2))
    with compiled_programs() as programs:
        check(fn, x, y, torch.tensor([1, 5], device=mode))
    assert programs[0].report.peak_bytes < x.nbytes


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("weighted", [False, True])
def test_cross_entropy(reduction, weighted):
    def fn(x, target, weight):
        return [
            F.cross_entropy(*xy, weight, reduction=reduction)
            for xy in ((x, target), (x[2], target[2]))
        ]

    x, target = torch.randn(4, 9, requires_grad=True), torch.tensor([3, -100, 0, 8])
    check(fn, x, target, torch.rand(9) if weighted else None, backward=True)


def test_cross_entropy_keeps_nothing_as_large_as_its_logits(mode):
    x, target = torch.randn(64, 300, device=mode).bfloat16(), torch.arange(64, device=mode)
    with compiled_programs() as programs:
        check(
            lambda x: F.cross_entropy(x.float(), target),
            x.requires_grad_(),
            backward=True,
            atol=1e-3,
            rtol=1e-2,
        )
    assert [program.report.peak_bytes // x.nbytes for program in programs] == [0, 1]


@captures_data
@pytest.mark.parametrize("compile", [compiler(), dynamic])
def test_regions_that_are_called_twice(compile):
    plain, scaled, counted, masked = map(
        torch.compiler.nested_compile_region,
        [
            lambda x: x.sin() * x.shape[0],
            lambda x, factor: x * factor.item(),
            lambda x: x * torch.nonzero(x > 0).shape[0],
            lambda x: x[x > 0],
        ],
    )
    x, factors = torch.tensor([1.0, 2, 3, -1], requires_grad=True), map(torch.tensor, (2, 10))
    check(lambda x: plain(plain(x[x > 0])), x, compile=compile, backward=True)
    for fn, *args in (
        (lambda x, a, b: scaled(x, a) + scaled(x, b), x, *factors),
        (lambda x: counted(x) + counted(-x), x),
    ):
        with pytest.warns(UserWarning, match="nested_compile_region twice"):
            check(fn, *args, compile=compile, backward=True)
    with pytest.raises(Exception, match="remove that decorator"):
        compile(lambda x: plain(masked(x)).sum() + plain(masked(-x)).sum())(x)


def test_vmap_over_single_numbers(mode):
    check(torch.vmap(lambda x: x.sin() * 2 + 0.5), torch.randn(3, device=mode))


@pytest.mark.skipif(not hasattr(torch.Tag, "out"), reason="needs a newer torch")
def test_a_custom_operator_that_only_writes_its_result():
    def flipped(x, scale, *, out):
        return out.copy_(x.flip(0) * scale)

    with torch.library._scoped_library("tagged", "DEF") as library:
        schema = "flipped(Tensor x, float scale, *, Tensor(a!) out) -> Tensor(a!)"
        library.define(schema, tags=(torch.Tag.out,))
        library.impl("flipped", flipped, "CompositeExplicitAutograd")
        check(
            lambda x, y: torch.ops.tagged.flipped(x, 2.0, out=y[1]) + 1,
            *map(torch.randn, (4, (2, 4))),
        )


def test_a_chain_of_shuffles_keeps_its_addresses_short():
    def fn(x):
        for _ in range(30):
            x = (x.view(2, 3, 20).transpose(1, 2).reshape(2, 60) * 1.01).relu()
        return x

    with compiled_programs() as programs:
        check(fn, torch.randn(2, 60))
    assert len(programs[0].ir) < 100_000


@torch.library.custom_op("slices::add_to", mutates_args=["x"])
def add_to(x: torch.Tensor, y: torch.Tensor) -> None:
    x.add_(y)


@pytest.mark.parametrize("compile", [compiler(), dynamic])
@pytest.mark.parametrize("part", [lambda x: x[:, 2:4], lambda x: x[1:3], lambda x: x[1:, 1:]])
@pytest.mark.parametrize("scaled", [False, True])
def test_a_custom_operator_overwrites_a_slice_of_a_slice(part, scaled, compile):
    def fn(x, y):
        early = part(x)
        add_to(part(x.mul_(2) if scaled else x), y)
        add_to(early, y)

    for x in (torch.randn(5, 11)[:, 1:-2], torch.randn(3, 5, 8)[1]):
        torch._dynamo.reset()
        check(fn, x, torch.randn(()), compile=compile)


WRITES = {
    "add": lambda x: x.add_(1),
    "scatter": lambda x: x.scatter_add_(2, x.long() % 4, x.clone()),
    "through a transpose": lambda x: x.mT.tril_(),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("grad", [False, True])
def test_after_a_write_reshape_copies_just_where_eager_does(write, grad):
    def fn(x):
        early = (x := x * 2 if grad else x).transpose(0, 1).flatten()
        WRITES[write](x)
        parts = x[1:].contiguous(), x.transpose(0, 1).reshape(-1), x[1:].flatten(1)
        return [part.add_(1) * 2 for part in parts], x * 3, parts[0], early + 1

    for x in (torch.randn(4, 8, 4).transpose(0, 1), torch.randn(4, 8, 7)[..., :4]):
        check(fn, x.detach().requires_grad_(grad), backward=grad)


def test_a_jagged_tensor_is_left_to_pytorch():
    rows = torch.nested.nested_tensor([torch.ones(2), torch.zeros(3)], layout=torch.jagged)
    with pytest.warns(UserWarning, match="it has a nested tensor"):
        assert compiler()(lambda x: x + 1)(rows).values().tolist() == [2, 2, 1, 1, 1]
