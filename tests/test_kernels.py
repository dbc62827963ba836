"""Forms of kernel that only large or particular inputs reach."""

import math

import pytest
import torch
import torch.nn.functional as F

import irsched
from against_eager import check, compiler
from irsched.passes import column_sums
from irsched.runtime.philox import philox
from programs import compiled_programs

gpu = pytest.mark.gpu


@pytest.fixture
def small_chunks(monkeypatch):
    for name, value in {"CHUNKS": 4, "MIN_CHUNKS": 4, "MIN_ELEMENTS": 0}.items():
        monkeypatch.setattr(column_sums, name, value)


@pytest.fixture
def long_blocks(mode, monkeypatch):
    """An odd seed would take the interpreter through a long row four elements at a time."""
    monkeypatch.setenv("IRSCHED_SHUFFLE_PROGRAMS", "2")


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(("rows", "dynamic"), [((512,), False), ((3, 173), False), ((520,), True)])
def test_a_norm_sums_its_weights_gradient_in_the_same_pass(rows, dynamic, mode):
    def norm(x, w, b):
        return F.layer_norm(x, (70,), w, b)

    args = [torch.randn(x, device=mode, requires_grad=True) for x in ((*rows, 70), 70, 70)]
    later = [(torch.randn(77, 70, device=mode, requires_grad=True), *args[1:])] * dynamic
    torch._dynamo.maybe_mark_dynamic(args[0], [0] * dynamic)
    with compiled_programs() as programs:
        check(norm, *args, then=later, backward=True, compile=compiler(dynamic=None), atol=1e-3)
    assert programs[1].ir.count("store sum") == 2
    assert programs[1].source.count("tl.range") == 1


@pytest.mark.usefixtures("long_blocks")
def test_a_long_softmax_finds_maximum_and_sum_in_one_pass(mode):
    x = torch.randn(7, 17000, device=mode) * 30
    x[0], x[1, :9000], x[2, 5], x[3, 8200] = -math.inf, -math.inf, math.inf, math.nan
    x[4] = torch.finfo(x.dtype).min
    with compiled_programs() as programs:
        check(lambda x: (x.softmax(-1), x.amax(-1)), x, atol=1e-7)
    assert programs[0].source.count("for start") == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_form_of_division_rounds_as_eager_does(dtype, mode):
    sizes = torch.tensor([0, 1e-44, 1e-39, 1e-25, 1, 3, 7e22, 3e38, math.inf, math.nan])
    x = torch.cat([sizes, -sizes, torch.randn(100) * 50]).to(mode, dtype)

    def quotients(x):
        return x / x[:, None], x / 8

    for got, want in zip(irsched.lower(quotients, (x,))(x), quotients(x), strict=True):
        torch.testing.assert_close(got, want, rtol=0, atol=1e-37, equal_nan=True)
        assert torch.equal(got.signbit() | got.isnan(), want.signbit() | want.isnan())


def test_philox_gives_its_authors_numbers():
    seed, counter, stream = 0x299F31D0A4093822, 0x85A308D3243F6A88 - 2**64, 0x0370734413198A2E
    got = philox(*map(torch.tensor, (seed, counter, stream, range(4))))
    want = torch.tensor([0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]) / 2**32
    torch.testing.assert_close(got, want, rtol=0, atol=1e-7)


def test_fused_dropout_follows_the_seed(mode):
    x = torch.ones(50, 200, device=mode)
    program = irsched.lower(
        lambda x: [torch.native_dropout(x + n, 0.3, True)[0] for n in (0, 1)],
        (x,),
        passes="default{gpu_threads=512}",
    )
    assert set(program.report.calls) == {"irsched.philox_state"}
    torch.manual_seed(1)
    draws = [*program(x), *program(x)]
    torch.manual_seed(1)
    assert torch.equal(program(x)[0], draws[0])
    torch.testing.assert_close(draws[1].unique().cpu(), torch.tensor([0, 2 / 0.7]))
    kept = torch.stack(draws).flatten(1).ne(0).float()
    assert (kept.mean(1) - 0.7).abs().max() < 0.02
    shifted = torch.cat([kept, *(kept[:1].roll(n) for n in (1, 4, 2048))])
    assert (shifted.corrcoef() - torch.eye(7, device=mode)).abs().max() < 0.05


@gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(8, 8), (3001, 5000), (7, 3)])
def test_fused_dropout_draws_eagers_numbers(shape, dtype):
    def twice(x):
        return F.dropout(x + 1, 0.1), F.dropout(x.T * 2, 0.6), torch.rand_like(x)

    x = torch.randn(shape, device="cuda", dtype=dtype, requires_grad=True)
    check(twice, x, backward=True, twice=True, atol=0.1, rtol=2e-2)


@gpu
def test_fused_dropout_draws_afresh_when_captured():
    x = torch.ones(4096, device="cuda")
    program, graph = irsched.lower(lambda x: F.dropout(x, 0.5), (x,)), torch.cuda.CUDAGraph()
    program(x)
    with torch.cuda.graph(graph):
        out = program(x)
    draws = [graph.replay() or out.clone() for _ in range(2)]
    assert 0.4 < (draws[0] != draws[1]).float().mean() < 0.6


@gpu
def test_tensors_past_two_billion_elements():
    x = torch.randint(-5, 5, (2**16 + 3, 2**15), device="cuda", dtype=torch.int8)
    rows = torch.tensor([0, 2**16 + 2], device="cuda")

    def fn(x, rows):
        x.add_(1)
        x[rows] = 9
        return x.amax(1), x.amin(0), x.view(-1)[-5:] * 2, (x.T + x[:, 0]).contiguous()

    for dynamic in (False, True):
        copy = x.clone()
        for got, want in zip(compiler(dynamic=dynamic)(fn)(x, rows), fn(copy, rows), strict=True):
            assert torch.equal(got, want)
        assert torch.equal(x, copy)


@pytest.mark.usefixtures("long_blocks")
@pytest.mark.parametrize("shape", [(2, 33000), (700, 70)])
def test_a_split_softmax_and_variance_read_their_input_once(shape, mode):
    dim, x = shape.index(max(shape)), torch.randn(shape, device=mode) + 300
    x[0, 0] = 2000
    masked = x.clone()
    masked.narrow(dim, 0, max(shape) // 2).fill_(-math.inf)
    for fn, given, reads in ((torch.var_mean, x, 1), (torch.softmax, masked, 2)):
        program = irsched.lower(lambda x, fn=fn: fn(x, dim), (given,))
        torch.testing.assert_close(program(given), fn(given, dim), rtol=1e-4, atol=1e-9)
        assert program.source.count("tl.load(x_ptr") == reads


@pytest.mark.parametrize("dynamic", [False, True])
def test_chunks_that_overrun_take_in_elementwise_work(dynamic, mode):
    def fn(x, y):
        y[:-1] = (z := x * 2 + y[:-1])
        return z.sum(0), z.tanh().amax(0)

    x, y = torch.randn(701, 70, device=mode), torch.randn(702, 70, device=mode)
    with compiled_programs() as programs:
        check(fn, x, y, compile=compiler(dynamic=dynamic), atol=1e-3)
    assert programs[0].report.kernels == 2


@pytest.mark.parametrize("columns", [600, 768])
def test_a_row_is_held_in_pieces(columns, mode):
    def fn(x):
        x[:-1] = F.layer_norm(x[:-1].softmax(-1), (columns,))

    with compiled_programs() as programs:
        check(fn, torch.randn(6, columns, device=mode))
    assert "1024" not in programs[0].source


def gated_loss(x, gate, up, head, labels):
    logits = (F.silu(x @ gate) * (x @ up)) @ head
    return F.cross_entropy(logits.float(), F.pad(labels, (0, 1), value=-100)[1:])


def gated_arguments(device):
    shapes = (6, 4), (4, 8), (4, 8), (8, 64)
    leaves = [torch.randn(x, device=device).bfloat16().requires_grad_() for x in shapes]
    return *leaves, torch.randint(64, (6,), device=device)


def test_activations_are_recomputed_to_make_room_for_the_logits(mode):
    with compiled_programs() as programs:
        check(gated_loss, *gated_arguments(mode), backward=True, twice=True, atol=0.1, rtol=0.05)
    saved = [str(x.type) for x in programs[0].graph.terminator.values]
    assert sum("6, 8]" in x or "8, 6]" in x for x in saved) == 2  # the product is not among them


def test_a_whole_step_stores_neither_wide_logits_nor_its_gate(mode):
    def step(*arguments):
        return torch.func.grad(gated_loss, (1, 2, 3))(*arguments)

    arguments = [x.detach() for x in gated_arguments(mode)]
    with compiled_programs() as programs:
        check(step, *arguments, atol=0.1, rtol=0.05)
    assert "irs.empty -> f32[6, 64]" not in programs[0].ir
    assert programs[0].ir.count("irs.empty -> bf16[6, 8]") == 3  # the product, and two gradients


def test_squares_about_another_centre_stay_infinite(mode):
    x, c = torch.randn(2, 3, 70, device=mode)
    x[0, 5], x[1, 7] = -math.inf, math.inf
    squares = lambda x, c: ((x - c.mean(-1, keepdim=True)) ** 2).sum(-1)  # noqa: E731
    check(squares, x.clone(), c.clone(), compile=compiler(dynamic=True))


def test_narrow_integers_are_not_summed_by_atomics(mode):
    x = torch.randint(3, (128, 20, 70), dtype=torch.int8, device=mode)
    check(lambda x: (x.sum(1, dtype=torch.int8), x.amax(2)), x)


def test_dropout_after_a_matmul_of_one_row(mode):
    x, w = (torch.ones(x, device=mode).bfloat16() for x in ((1, 128), (128, 512)))
    dropped = lambda x, w: torch.native_dropout(x @ w, 0.5, True)[0]  # noqa: E731
    program = irsched.lower(dropped, (x, w), passes="default{gpu_threads=270336}")
    assert program.report.kernels == 1 and set(program(x, w).flatten().tolist()) == {0, 256}
