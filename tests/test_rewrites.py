"""Bucketing, prefetching and splitting match eager on ranks with different data."""

import random
import re
import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh

import irsched
from against_eager import check, compiler
from irsched.runtime import rendezvous
from irsched.runtime.loader import load
from programs import compiled_programs
from ranks import assert_passes

c10d = torch.ops._c10d_functional
FAR = {"latency_us": 1000, "bus_gb_per_s": 100}  # where buckets pay at any size
THIN = {"latency_us": 0, "bus_gb_per_s": 0.001}  # where every byte counts
CHECKS = {}


def on_every_rank(fn):
    CHECKS[fn.__name__] = fn
    return fn


def all_reduce(x, op="sum", group="0"):
    return c10d.wait_tensor(c10d.all_reduce(x.contiguous(), op, group))


def gather(x):
    return c10d.wait_tensor(c10d.all_gather_into_tensor(x.contiguous(), RANKS, "0"))


def scatter(x):
    return c10d.wait_tensor(c10d.reduce_scatter_tensor(x.contiguous(), "sum", RANKS, "0"))


def exchange(x):
    splits = [x.shape[0] // RANKS] * RANKS
    return c10d.wait_tensor(c10d.all_to_all_single(x.contiguous(), splits, splits, "0"))


def differentiable(forward, backward):
    class Collective(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return forward(x)

        @staticmethod
        def backward(ctx, grad):
            return backward(grad)

    return Collective


Gather, Scatter = differentiable(gather, scatter), differentiable(scatter, gather)
Exchange = differentiable(exchange, exchange)


def compiled(fn, *args, backward=False, **options):
    """Checks `fn` against eager, and gives the programs that ran."""
    with compiled_programs() as programs:
        check(fn, *args, compile=compiler(**options), backward=backward, twice=not backward)
    return programs


def in_chunks(count):
    return {"passes": f"default{{chunks={count}}}"}


def weight(*shape):
    return (torch.randn(shape) / shape[0] ** 0.5).requires_grad_()


@on_every_rank
def producers_write_the_bucket_and_consumers_read_it(rank):
    def fn(xs, w):
        products = [all_reduce(xs[0] @ w), all_reduce(xs[1].t() @ xs[1])]
        return [y.sin() for y in products + [all_reduce(x * 2) for x in xs]]

    xs = [torch.randn(n, 3) for n in (5, 7, 1, 33)]
    (program,) = compiled(fn, xs, torch.randn(3, 2), link=FAR)
    assert (program.report.collectives, program.report.copies) == (1, 0)
    assert re.search(r"irs.all_reduce\(mut %\w+, (op|group) =", program.ir)


@on_every_rank
def results_and_updates_in_place_need_no_copies(rank):
    def fn(xs, ys):
        for x in xs:
            dist.all_reduce(x, dist.ReduceOp.MAX)
        return [all_reduce(y + 1) for y in ys]

    xs, ys = ([torch.randn(n) for n in (3, 1, 9)] for _ in range(2))
    (program,) = compiled(fn, xs, ys, link=FAR, passes="default{coalesces=true}")
    assert (program.report.collectives, program.report.copies) == (2, 0)
    (program,) = compiled(fn, xs, ys, link=FAR, passes="default{coalesces=false}")
    assert program.report.collectives == 2 and not re.search(
        r"all_reduce\(mut %\w+, mut", program.ir
    )


@on_every_rank
def each_kind_and_dtype_has_its_own_bucket(rank):
    def fn(xs):
        kinds = (gather, scatter, exchange, all_reduce, lambda x: all_reduce(x.double()))
        return [kind(x * n).cos() for x in xs for n, kind in enumerate(kinds, 2)], exchange(xs[0])

    xs = [torch.randn(RANKS * n, 3) for n in (1, 5, 2)]
    for coalesces in ("true", "false"):
        (program,) = compiled(fn, xs, link=FAR, passes=f"default{{coalesces={coalesces}}}")
        assert program.report.collectives == 5


@on_every_rank
def a_bucket_of_small_gradients_holds_up_no_large_one(rank):
    def fn(x, ws):
        grads = []
        for w in ws:
            x = (x @ w).tanh()
            grads += scatter(x.sum(0)), scatter(x.t() @ x)
        return grads

    args = torch.randn(3, 512), [weight(512, 512).detach() for _ in range(3)]
    passes = "lower-to-kernels,bucket{coalesces=false}"
    (program,) = compiled(
        fn, *args, link=FAR | {"latency_us": 30, "bus_gb_per_s": 1}, passes=passes
    )
    buckets = ["bucket" in x for x in re.findall(r"irs.reduce_scatter\(mut (%\w+)", program.ir)]
    assert buckets == [False, False, True, False]


@on_every_rank
def a_collective_that_needs_another_stays_apart(rank):
    def fn(a, b):
        first = [all_reduce(a * n) for n in (2, 3, 4)]
        return [all_reduce(b + x) for x in first]

    (program,) = compiled(fn, torch.randn(4), torch.randn(4), link=FAR)
    assert program.report.collectives == 2


@on_every_rank
def weights_are_gathered_early_and_once(rank):
    def fn(x, shards):
        grads = []
        for shard in [*shards, shards[0]]:
            x = (x @ gather(shard * 2)).tanh()
            grads.append(scatter(x.t() @ x))
        return grads

    args = torch.randn(5, 3 * RANKS), [torch.randn(3, 3 * RANKS) for _ in range(3)]
    passes = "irs-cse,lower-to-kernels,estimate-costs,reuse-gathers,prefetch,schedule"
    (program,) = compiled(fn, *args, link=THIN, passes=passes)
    assert program.ir.count("irs.all_gather") == 3
    assert program.ir.rindex("irs.all_gather") < program.ir.index("irs.reduce_scatter")


def wide_products_on_the_cpu():
    """Torch has them only on a GPU. They last as long as what this returns."""

    def product(a, b, dtype, out=None):
        return torch.matmul(a.to(dtype), b.to(dtype), out=out)

    library = torch.library.Library("aten", "IMPL")
    for name in ("mm.dtype", "mm.dtype_out", "bmm.dtype", "bmm.dtype_out"):
        library.impl(name, product, "CPU")
    return library


@on_every_rank
def products_that_are_summed_in_float32_need_no_cast(rank):
    def fn(x, y, batch):
        weight_grad, turned = (x.t() @ y).float(), (y.t() @ x[:, 1:]).t().float()
        dist.all_reduce(batched := (batch.mT @ batch).float())
        rows = scatter((gather(x.t().contiguous()) @ y).float())
        return scatter(weight_grad), all_reduce(turned.t()), batched, rows

    def arguments(depth):  # whose products bfloat16 holds exactly
        shapes = (depth, 6 * RANKS), (depth, 5), (3, depth, 4)
        return [torch.randint(-3, 4, shape).bfloat16() for shape in shapes]

    _library = wide_products_on_the_cpu()
    for options, link in (("", FAR), ("chunks=3", THIN)):
        passes = f"default{{wide_products=true coalesces=false {options}}}"
        (program,) = compiled(fn, *arguments(7), link=link, passes=passes)
        assert "mm.dtype_out" in program.ir and "cast" not in program.schedule
    compiled(fn, *arguments(0), passes=passes)


@on_every_rank
def a_tensor_parallel_block_is_pipelined(rank):
    def fn(x, norm, out, gate, up, down):
        x = x + Scatter.apply(Gather.apply(x).sin() @ out)
        h = Gather.apply(F.rms_norm(x, (6,), norm))
        return x + Scatter.apply((F.silu(h @ gate) * (h @ up)) @ down)

    args = weight(7, 6), weight(6), weight(6, 6), weight(6, 10), weight(6, 10), weight(10, 6)
    for program in compiled(fn, *args, backward=True, **in_chunks(3)):
        assert program.report.collectives == 12


@on_every_rank
def experts_are_pipelined(rank):
    def fn(x, order, into, out):
        got = Exchange.apply(x[order]).view(RANKS, 3, 2, 4).transpose(0, 1).reshape(3, -1, 4)
        done = torch.bmm(torch.bmm(got, into).relu(), out)
        return Exchange.apply(done.view(3, RANKS, 2, 4).transpose(0, 1).reshape(-1, 4)) * 2

    args = weight(5, 4), torch.randint(5, (6 * RANKS,)), weight(3, 4, 7), weight(3, 7, 4)
    forward, _ = compiled(fn, *args, backward=True, link=THIN, **in_chunks(2))
    assert (forward.report.collectives, forward.ir.count("aten.bmm.out")) == (4, 4)


@on_every_rank
def columns_biases_and_inputs_are_cut(rank):
    def fn(x, shard, bias, total):
        y = F.linear(x, gather(shard), bias)
        total.add_(all_reduce(F.linear(y, y[:3], bias[:3])))
        dist.all_reduce(total)
        return y

    args = torch.randn(5, 4), torch.randn(7, 4), torch.randn(7 * RANKS), torch.randn(5, 3)
    (program,) = compiled(fn, *args, link=THIN, **in_chunks(4))
    assert program.report.collectives == 12


@on_every_rank
def a_collective_on_reinterpreted_bits_is_cut_as_those(rank):
    def fn(x):
        bits = all_reduce((x * 2).view(torch.int32), "max")
        return bits, gather((x * 3).view(torch.uint8)), exchange((x * 4).view(torch.int32))

    (program,) = compiled(fn, torch.randn(RANKS * 2, 4), link=THIN, **in_chunks(2))
    assert program.report.collectives == 5  # bytes are not elements of the storage


@on_every_rank
def one_kernel_may_read_a_gather_and_its_repeat(rank):
    def fn(x):
        one, two = (c10d.all_gather_into_tensor(x, RANKS, "0") for _ in range(2))
        return c10d.wait_tensor(two).flip(0) + c10d.wait_tensor(one)

    args = (torch.randn(3, 4),)
    program = irsched.lower(fn, args, link=FAR)
    check(fn, *args, compile=lambda fn: program)
    assert program.report.collectives == 1


def random_chain(chance):
    """Collectives among work along rows, across rows and in place, with values used again."""
    steps = [
        *[all_reduce, exchange, lambda x: scatter(gather(x).sin()), lambda x: gather(scatter(x))],
        *[torch.tanh, lambda x: x.softmax(1), lambda x: x.softmax(0), lambda x: x.flip(0)],
        *[lambda x: x.roll(1, 1), lambda x: x - x.mean(0), lambda x: x.t().contiguous().t() * 2],
        lambda x: x.view(RANKS, -1, 4).transpose(0, 1).reshape(-1, 4).cos(),
        *[lambda x: x + all_reduce(x.mean()), lambda x: torch.cat([x, gather(x[:0])])],
        *[lambda x: x * exchange(x > 0.1), lambda x: gather(x)[: len(x)] - gather(x)[-len(x) :]],
        *[lambda x: x + torch.rand_like(x), lambda x: x + (x > 0.1).sum().item()],
        lambda x: exchange(x.view(torch.int32)).view(torch.float32).clone(),
        lambda x: sum(all_reduce(x * n / 8) for n in range(3)),
    ]
    pairs = [
        *[torch.add, lambda x, y: x @ y[:4].tanh() / 4, lambda x, y: x.mul_(y.cos())],
        lambda x, y: torch.addmm(y[0], x, y[-4:].t().cos(), alpha=0.25),
        lambda x, y: x.index_add(0, y[:, 0].argsort() // 2, y),
        lambda x, y: torch.cat([x[:, :1], y[:, 1:]], 1),
        lambda x, y: x[:, ::2] @ y[:2].cos() + y @ x[:4].t().tanh(),
    ]
    plan = [(chance.choice(steps + pairs + steps[:4]), chance.random()) for _ in range(10)]

    def fn(*inputs):
        values = list(inputs)
        for step, pick in plan:
            other = [values[int(pick * (len(values) - 1))]] if step in pairs else []
            values.append(step(values[-1].contiguous(), *other))
        return [values[-1], *values[2 :: int(4 + 8 * plan[0][1])]]

    return fn


@on_every_rank
def random_chains_are_cut(rank, seeds=range(8)):
    cut = 0
    for seed in seeds:
        chance = random.Random(seed)
        fn, rows = random_chain(chance), RANKS * chance.choice([2, 5, 6])
        args = torch.randn(rows, 4), torch.randn(rows, 4)
        passes = f"default{{chunks={2 + seed % 3}}},shuffle{{seed={seed * 8 + rank}}}"
        program = irsched.lower(fn, args, passes=passes, link=chance.choice([THIN, FAR]))
        check(fn, *args, compile=lambda fn, program=program: program, rtol=1e-3, atol=1e-3)
        cut += "rewritten" in program.ir
    assert cut > len(seeds) / 2


def averaged(x, ws, group="0"):
    return [all_reduce((x.t() @ x) * w, "avg", group) + 1 for w in ws]


def averaged_args(batch):
    return torch.randn(batch, 3), [torch.randn(3) for _ in range(4)]


def calls_agree(rank, run, batches):
    """Gives the number of collectives that each call started."""
    counts, world = [], dist.group.WORLD
    for batch in batches:
        args, before = averaged_args(batch), world._get_sequence_number_for_group()
        got = run(*args)
        counts.append(world._get_sequence_number_for_group() - before)
        torch.testing.assert_close(got, averaged(*args))
    return counts


@on_every_rank
def ranks_with_other_batch_sizes_and_recompiles_share_buckets(rank):
    batches = [4 + rank, 4 + rank, 9 if rank == 1 else 4 + rank, 4 + rank]
    with mock.patch.object(rendezvous, "PATIENCE_S", 100):
        assert calls_agree(rank, compiler(link=FAR)(averaged), batches) == [1] * 4
    return False


@on_every_rank
def one_rank_may_run_eagerly_for_a_while(rank):
    program = irsched.lower(averaged, averaged_args(4), link=FAR)
    for eager, patience in ((False, 100), (True, 0.2), (False, 400)):
        with mock.patch.object(rendezvous, "PATIENCE_S", patience):
            run = averaged if eager and rank == 0 else program
            assert calls_agree(rank, run, [4]) == [4 if eager else 1]


@on_every_rank
def a_call_that_raises_may_be_repeated(rank):
    def load_failing(*args):
        def failing(inputs):
            if failures:
                raise failures.pop()
            return run(inputs)

        run = load(*args)
        return failing

    program, failures = irsched.lower(averaged, averaged_args(4), link=FAR), []
    aside = dist.new_group(backend="gloo")

    def fail():
        failures.append(torch.OutOfMemoryError())
        with (
            mock.patch.object(rendezvous, "PATIENCE_S", 100),
            pytest.raises(torch.OutOfMemoryError),
        ):
            program(*averaged_args(4))

    with mock.patch("irsched.program.load", load_failing):
        if rank == 0:  # while the others wait in the bucket
            fail()
        with mock.patch.object(rendezvous, "PATIENCE_S", 100 if rank else 0.2):
            assert calls_agree(rank, program, [4]) == [1]
        fail()  # on all ranks, and one of them turns to eager
        dist.barrier(aside)
        with mock.patch.object(rendezvous, "PATIENCE_S", 0.2):
            assert calls_agree(rank, program if rank else averaged, [4]) == [4]
    return False


@on_every_rank
def one_rank_may_replay_while_another_records(rank):
    count, unseen, calls = dist.ProcessGroup._get_sequence_number_for_group, [0], []

    def load_replaying(*args):
        def replaying(inputs):
            # As a CUDA graph would, it hides its one collective from the backend's count.
            unseen[0] += rank == 0 and bool(calls)
            calls.append(None)
            return run(inputs)

        run = load(*args)
        return replaying

    def seen(group):
        return count(group) - unseen[0]

    program = irsched.lower(averaged, averaged_args(4), link=FAR, cuda_graphs=True)
    with (
        mock.patch("irsched.program.load", lambda graph, device, _: load_replaying(graph, device)),
        mock.patch.object(dist.ProcessGroup, count.__name__, seen),
        mock.patch.object(rendezvous, "PATIENCE_S", 30),
        mock.patch.object(rendezvous, "_histories", {}),
    ):
        for _ in range(4):
            got = program(*(args := averaged_args(4)))
            torch.testing.assert_close(got, averaged(*args))
            assert program.report.collectives == 1


@on_every_rank
def a_late_rank_runs_what_the_others_settled_on(rank):
    program = irsched.lower(averaged, averaged_args(4), link=FAR)
    dist.barrier()
    store = dist.group.WORLD.get_group_store()
    with mock.patch.object(rendezvous, "PATIENCE_S", 0.05):
        time.sleep(3 if rank == 1 else 0)
        assert calls_agree(rank, program, [4]) == [4]
    assert program.report.collectives == 4
    with mock.patch.object(rendezvous, "PATIENCE_S", 400):
        calls_agree(rank, program, [4])
        dist.barrier()
        keys = store.num_keys()
        assert calls_agree(rank, program, [4] * 20) == [1] * 20
    dist.barrier()
    assert store.num_keys() <= keys + 1


@on_every_rank
def ranks_whose_collectives_depend_differently_give_up(rank):
    def fn(xs):
        total = all_reduce(xs[0] * 2)
        return total, [all_reduce(x + total if rank else x + 1) for x in xs]

    args = ([torch.randn(3) for _ in range(3)],)
    program = irsched.lower(fn, args, link=FAR)
    with mock.patch.object(rendezvous, "PATIENCE_S", 0), warnings.catch_warnings(record=True) as w:
        warnings.simplefilter("always")
        check(fn, *args, compile=lambda fn: program, then=[args] * rendezvous.MAX_MISSES)
    assert program.report.collectives == 4
    assert sum("other ranks" in str(warning.message) for warning in w) == 1


@on_every_rank
def both_axes_of_a_mesh_are_bucketed(rank):
    mesh = init_device_mesh(torch.empty(0).device.type, (RANKS // 2, 2))
    rows, columns = (mesh.get_group(n).group_name for n in (1, 0))

    def fn(x, ws):
        return averaged(x, averaged(x, ws, rows), columns)

    (program,) = compiled(fn, *averaged_args(4 + rank), link=FAR)
    assert program.report.collectives == (2 if RANKS > 2 else 5)
    assert ("stride = 2" in program.ir) == (RANKS > 2)


def run_check(name, device):
    global RANKS
    RANKS = dist.get_world_size()
    torch.manual_seed(dist.get_rank())
    with torch.device(device):
        return CHECKS[name](dist.get_rank())


@pytest.mark.spawns
@pytest.mark.xdist_group("rewrites")
@pytest.mark.parametrize(
    ("mode", "name"),
    [
        *(("aten", name) for name in CHECKS),
        *(
            pytest.param("triton", name, marks=pytest.mark.slow)
            for name in CHECKS
            if name.startswith(("producers", "experts", "columns"))
        ),
        *(pytest.param("cuda", name, marks=pytest.mark.gpu) for name in CHECKS),
    ],
    indirect=["mode"],
)
def test_on_two_ranks(name, mode, request):
    assert_passes(request, run_check, 2, mode)


@pytest.mark.slow
@pytest.mark.xdist_group("rewrites")
@pytest.mark.parametrize("mode", ["aten"], indirect=True)
@pytest.mark.parametrize("name", CHECKS)
def test_on_four_ranks(name, mode, request):
    assert_passes(request, run_check, 4, mode)
