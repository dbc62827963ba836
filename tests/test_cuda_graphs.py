"""Replaying changes nothing that a caller can see."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import irsched
from against_eager import check, compiler
from fake_cuda_graphs import cuda_graphs_on_the_cpu
from irsched.runtime import cuda_graphs
from irsched.runtime.copier import Copier
from ranks import assert_passes

replaying = compiler(cuda_graphs=True)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    with cuda_graphs_on_the_cpu() if request.param == "cpu" else nullcontext():
        yield request.param


def counting_replays():
    graph = torch.cuda.CUDAGraph
    return mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay)


def step(cache, x, counter):
    cache[counter % 4] = x.sin()
    counter += 1
    y = cache[:4].sum(0) @ x[0].diag()
    return y, y.view(torch.int32)[1:], x[:, 2:], 3


@pytest.mark.parametrize("interface", ["compile", "mode", "lower"])
def test_inputs_may_move_and_results_stay(interface, device):
    caches = [torch.zeros(rows, 1, 8, device=device) for rows in (1 << 18, 1 << 18)]
    counters = [torch.tensor([n], device=device) for n in range(3)]
    calls = [(caches[n // 5], torch.randn(1, 8, device=device), counters[n % 3]) for n in range(9)]
    compile = {
        "compile": replaying,
        "mode": torch.compile(backend="irsched", mode="reduce-overhead"),
        "lower": lambda fn: irsched.lower(fn, calls[0], cuda_graphs=True),
    }[interface]
    with counting_replays() as replay:
        check(step, *calls[0], then=calls[1:], compile=compile)
    assert replay.call_count == len(calls) - 1


def test_training_with_random_numbers_and_changing_sizes(device):
    def fn(x, w):
        return (torch.rand_like(x) * x @ w).tanh().sum(0)

    w = torch.randn(8, 8, device=device, requires_grad=True)
    calls = [(torch.randn(rows, 8, device=device), w) for rows in (4, 4, 6, 4, 6, 6)]
    compile = compiler(dynamic=True, cuda_graphs=True)
    with counting_replays() as replay:
        check(fn, *calls[0], then=calls[1:], compile=compile, backward=True)
    assert replay.call_count == 8


@pytest.mark.gpu
def test_capture_from_outside():
    x, compiled = torch.zeros(8, device="cuda"), replaying(lambda x: x.add_(1) * 2)
    compiled(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = compiled(x)
    graph.replay()
    graph.replay()
    assert (x.tolist(), y.tolist()) == ([3] * 8, [6] * 8)


def test_many_copies_at_once_keep_every_bit(device):
    dtypes = [torch.bfloat16, torch.float32] * 4 + [torch.float64, torch.float16]
    bits = [torch.randint(256, (1 + n, 4096), dtype=torch.uint8, device=device) for n in range(10)]
    given = [x.view(dtype).T for x, dtype in zip(bits, dtypes, strict=True)]
    copier = Copier({n: torch.empty_like(x) for n, x in enumerate(given)})
    copier.fill_from(given)
    copier.copy_to(copies := [torch.zeros_like(x) for x in given])
    assert all(map(torch.equal, bits, (x.T.view(torch.uint8) for x in copies)))


def test_many_inputs_and_results_may_move(device):
    def fn(xs):
        return [x.mul_(2).T.sin() for x in xs], xs[0].sum()

    calls = [([torch.randn(n, 3, device=device) for n in range(1, 6)],) for _ in range(5)]
    with counting_replays() as replay:
        check(fn, *calls[0], then=calls[1:], compile=replaying)
    assert replay.call_count == 4


def counting_recordings():
    return mock.patch.object(cuda_graphs, "Recording", side_effect=cuda_graphs.Recording)


@pytest.mark.parametrize(("calls_in_one_place", "recordings"), [(1, 2), (12, 4)])
def test_a_cache_is_copied_only_if_it_keeps_moving(calls_in_one_place, recordings, device):
    caches = [torch.zeros(256, 256, device=device).T for _ in range(4)]
    program = irsched.lower(lambda cache: cache[0].add_(1).sum(), caches[:1], cuda_graphs=True)
    with counting_recordings() as record:
        sums = [program(x) for x in caches for _ in range(calls_in_one_place)]
    assert [x.item() for x in sums] == [256 * (n + 1) for n in range(calls_in_one_place)] * 4
    assert record.call_count == recordings


def test_inputs_that_settle_take_the_oldest_recordings_place(device):
    xs = [torch.full((2**21,), float(n), device=device) for n in range(4)]
    program = irsched.lower(torch.max, xs[:1], cuda_graphs=True)
    order = [0, 0, 1, 2, 3, 2, 3, 3, 3]
    with mock.patch.object(cuda_graphs, "MAX_RECORDINGS", 2), counting_replays() as replay:
        assert [program(xs[n]).item() for n in order] == order
    assert replay.call_count == 4


def test_threads_get_their_own_results(device):
    xs = [torch.full((4096,), float(n), device=device) for n in range(3)]
    program = irsched.lower(torch.neg, xs[:1], cuda_graphs=True)
    with torch.inference_mode():
        list(map(program, xs))
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(lambda x: all(program(x).equal(-x) for _ in range(100)), xs))


def test_a_result_may_end_within_an_element_of_another(device):
    def fn(x):
        return (y := x + 1)[:4].view(torch.int32), y

    calls = [(torch.randint(99, (7,), dtype=torch.uint8, device=device),) for _ in range(3)]
    check(fn, *calls[0], then=calls[1:], compile=replaying)


def test_a_device_mesh_does_not_prevent_replay():
    text = "irs.graph @f(%x: f32[4], %mesh: object) { irs.return(%x, %mesh) }"
    assert irsched.lower(text).interface.replayable


def assigned_by_mask(x):
    y = x * 2
    y[torch.arange(8, device="cuda") % 2 == 0] = x[0]
    return y


@pytest.mark.gpu
@pytest.mark.parametrize("fn", [assigned_by_mask, torch.matrix_exp, lambda x: x * torch.rand(())])
def test_what_needs_the_host_runs_without_replay(fn):
    x = torch.randn(8, 8, device="cuda")
    with counting_replays() as replay, pytest.warns(UserWarning, match="without cuda_graphs"):
        check(lambda x: fn(x), x, then=[(x,)] * 8, compile=replaying)
    assert not replay.call_count


def test_a_scheduled_training_step_is_replayed(device):
    def trained(compile):
        torch.manual_seed(0)
        model = torch.nn.Linear(8, 8).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

        @compile
        def step(x):
            model(x).square().mean().backward()
            optimizer.step(), schedule.step(), optimizer.zero_grad()

        for _ in range(6):
            step(torch.randn(4, 8, device=device))
        return model.state_dict()

    with counting_replays() as replay:
        got = trained(lambda fn: irsched.compile_step(fn, cuda_graphs=True))
    torch.testing.assert_close(got, trained(lambda fn: fn), atol=1e-4, rtol=1e-4)
    assert replay.call_count == 4


def all_reduce_inside(name, device):
    def fn(x):
        dist.all_reduce(x.cos_(), group=group)
        return x + 1

    group = dist.new_group()
    torch.manual_seed(dist.get_rank())
    x = torch.randn(64, device=device)
    with counting_replays() as replay:
        check(fn, x, then=[(x,)] * 3, compile=replaying)
    assert replay.call_count == 3
    replay.reset_mock()  # which refers to the recording
    dist.destroy_process_group(group)  # NCCL hangs here while a recording lives


@pytest.mark.parametrize("mode", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("name", ["all_reduce"])
def test_collectives_are_replayed(name, mode, request):
    assert_passes(request, all_reduce_inside, 2, mode)


@pytest.mark.parametrize(
    ("fn", "replayable"),
    [
        (lambda x: x.sin_().sum(), True),
        (lambda x: x * x.sum().item(), False),
        (lambda x: x.nonzero(), False),
        (lambda x: (torch.rand(4, device="meta"), x + 1)[1], False),
        (lambda x: x.expand(1 << 26, 4) + 1, False),
    ],
)
def test_only_what_stays_on_the_device_is_replayed(fn, replayable):
    assert irsched.lower(fn, (torch.ones(4),)).interface.replayable is replayable
