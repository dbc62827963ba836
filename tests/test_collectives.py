"""Every collective, on three ranks with different data."""

import multiprocessing
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import irsched
from against_eager import check, compiler
from programs import compiled_programs, not_interpreted
from ranks import assert_passes

c10d = torch.ops._c10d_functional
wait = c10d.wait_tensor
RANKS = 3
CHECKS = {}


def on_every_rank(fn):
    CHECKS[fn.__name__] = fn
    return fn


def world():
    return dist.group.WORLD.group_name


def both_ways(fn, *args, **how):
    check(fn, *args, **how)
    check(fn, *args, compile=lambda fn: irsched.lower(fn, args), **how)


@on_every_rank
def every_reduction(rank):
    group, on_cpu = world(), torch.empty(0).is_cpu

    def fn(x, bits):
        floats = [c10d.all_reduce(x, op, group) for op in ("sum", "avg", "product", "min", "max")]
        # NCCL has no bitwise reductions.
        ints = [c10d.all_reduce(bits, op, group) for op in ("band", "bor", "bxor") * on_cpu]
        parts = [c10d.reduce_scatter_tensor(x, op, RANKS, group) for op in ("sum", "max")]
        return list(map(wait, floats + ints + parts))

    both_ways(fn, torch.randn(6, 2), torch.randint(16, (4,)))


@on_every_rank
def coalesced_and_out_forms(rank):
    group = world()

    def coalesced(a, b):
        gathered = c10d.all_gather_into_tensor_coalesced([a, b * 2], RANKS, group)
        scattered = c10d.reduce_scatter_tensor_coalesced([a + 1, b], "sum", RANKS, group)
        return list(map(wait, gathered + scattered))

    def into_buffers(a, b):
        wait(c10d.all_gather_into_tensor_out(a[:2, 0].contiguous(), RANKS, group, out=b[:6]))
        wait(c10d.reduce_scatter_tensor_out(b[:6], "sum", RANKS, group, out=a[1]))
        for result in c10d.all_reduce_coalesced_([a, b[3:]], "max", group):
            wait(result)
        wait(c10d.broadcast_(b[1:4], 2, group))

    args = torch.randn(3, 2), torch.randn(9)
    both_ways(coalesced, *args)
    check(into_buffers, *args, compile=lambda fn: irsched.lower(fn, args))


@on_every_rank
def strided_empty_and_scalar_tensors(rank):
    def fn(x):
        dist.all_reduce(x[0, 0])
        dist.all_reduce(x[:0])
        return wait(c10d.all_reduce(x[:, 1], "sum", world()))

    both_ways(fn, torch.randn(3, 4))
    x = torch.full((2, 2), rank + 1.0)
    irsched.lower(lambda x: dist.all_reduce(x[:, 0]), (x,))(x)
    assert x.tolist() == [[6, rank + 1]] * 2


@on_every_rank
def the_calls_of_torch_distributed(rank):
    def fn(x, whole, part):
        dist.all_gather_into_tensor(whole, x * 2)
        dist.reduce_scatter_tensor(part, whole + 1)
        dist.all_to_all_single(x, part.exp())

    both_ways(fn, torch.randn(3, 2), torch.zeros(9, 2), torch.zeros(3, 2))


@on_every_rank
def copies_around_all_reduce(rank):
    def copies(fn):
        with compiled_programs() as programs:
            check(fn, torch.randn(4, 4))
        return programs[0].report.copies

    assert copies(lambda x: wait(c10d.all_reduce(x @ x, "sum", world())) + 1) == 0
    assert copies(lambda x: wait(c10d.all_reduce(x, "sum", world())) + x) == 1
    assert copies(lambda x: dist.all_reduce(x[1:3])) == 0


@on_every_rank
def gradients(rank):
    def fn(x, w):
        whole = funcol.all_gather_tensor_autograd(x.sin(), 0, dist.group.WORLD)
        return funcol.reduce_scatter_tensor_autograd(whole @ w, "sum", 0, dist.group.WORLD).cos()

    check(fn, torch.randn(2, 4).requires_grad_(), torch.randn(4, 4).requires_grad_(), backward=True)


@on_every_rank
def subgroups_of_a_mesh(rank):
    mesh = init_device_mesh(torch.empty(0).device.type, (1, RANKS), mesh_dim_names=("dp", "tp"))
    pair = dist.new_group([0, 2])

    def fn(x):
        y = DTensor.from_local(x, mesh, [Shard(0), Partial()], run_check=False)
        y = (y.redistribute(mesh, [Replicate(), Shard(1)]) * 2).full_tensor()
        return y if rank == 1 else funcol.all_reduce(y + x, "max", pair)

    check(fn, torch.randn(2, 6))


@on_every_rank
def collectives_that_cross_the_graphs_edge(rank):
    x, finish = torch.full((4,), rank + 1.0), compiler()(lambda y: wait(y) * 2)
    assert finish(c10d.all_reduce(x, "sum", world())).tolist() == [12] * 4
    assert compiler()(torch.neg)(funcol.all_reduce(x, "sum", dist.group.WORLD)).tolist() == [-6] * 4
    assert wait(compiler()(lambda x: c10d.all_reduce(x, "max", world()))(x)).tolist() == [3] * 4


@on_every_rank
def a_ring_of_sends(rank):
    def transfer(kind, buffer, peer):
        settings = f'peer = {peer % RANKS}, group = "{world()}", ranks = {RANKS}'
        return f"%{kind}, %{kind}.t = irs.{kind}({buffer}, {settings})"

    send, recv = transfer("send", "%x", rank + 1), transfer("recv", "mut %y", rank - 1)
    first, second = (
        (send, recv + " follows(%send.t)") if rank else (recv, send + " follows(%recv.t)")
    )
    text = f"""irs.graph @ring(%x: f32[2]) {{
        %y = irs.empty -> f32[2]
        {first}
        {second}
        %sent = irs.wait(%send)
        %got, %t = irs.wait(%recv)
        irs.return(%got)
    }}"""
    program = irsched.lower(text, passes=f"default,shuffle{{seed={rank}}}")
    assert program(torch.full((2,), float(rank))).tolist() == [(rank - 1) % RANKS] * 2


@on_every_rank
def sends_and_receives_in_python(rank):
    if not hasattr(c10d, "isend"):  # older torch cannot trace them
        return

    def fn(x):
        if rank == 0:
            dist.send(x * 2, 2)
        elif rank == 2:
            dist.recv(x[1], 0)
        return x + 1

    x = torch.randn(3) if rank == 0 else torch.randn(2, 3)
    check(fn, x, compile=lambda fn: irsched.lower(fn, (x,)))


@on_every_rank
def sends_within_a_subgroup(rank):
    group = dist.new_group([1, 2])
    if not hasattr(c10d, "isend") or rank == 0:
        return False

    def fn(x):
        got = torch.empty_like(x)
        starts = [
            lambda: dist.isend(x * 2, 3 - rank, group),
            lambda: dist.irecv(got, 3 - rank, group),
        ]
        for start in starts if rank == 1 else starts[::-1]:
            start().wait()
        return got + 1

    check(fn, x := torch.randn(3), compile=lambda fn: irsched.lower(fn, (x,)))
    with torch._dynamo.config.patch(enable_p2p_compilation=True):
        check(fn, x)
    return False


@on_every_rank
def rows_of_one_tensor_are_exchanged_around_a_ring(rank):
    if not hasattr(c10d, "isend") or torch.empty(0).is_cuda:  # NCCL would need them batched
        return False

    def fn(x):
        left, right = (rank - 1) % RANKS, (rank + 1) % RANKS
        works = [dist.irecv(x[0], left), dist.isend(x[1], right)]
        x[2].mul_(2)
        works += [dist.isend(x[2], left), dist.irecv(x[3], right)]
        for work in works:
            work.wait()
        return x + 1

    check(fn, x := torch.randn(4, 3) + rank, compile=lambda fn: irsched.lower(fn, (x,)))
    return False


@on_every_rank
def a_result_that_autograd_saved_is_reduced_in_place(rank):
    def fn(x):
        dist.all_reduce(y := x.exp())
        return y * 2

    check(fn, torch.randn(3, requires_grad=True), backward=True)


@on_every_rank
def equal_collectives_stay_two_beside_an_eager_rank(rank):
    def fn(x, w):
        one, two = (wait(c10d.all_reduce(x, "sum", "0")) for _ in range(2))
        return (one * w).sin() * two

    compile = compiler(rewrite_collectives="never") if rank else lambda fn: fn
    check(fn, torch.randn(3), torch.randn(3, requires_grad=True), compile=compile, backward=True)
    return False


@on_every_rank
def gradients_pass_collectives_in_place_unchanged(rank):
    def fn(x, w):
        dist.all_reduce(y := x @ w)
        dist.all_reduce((z := y * y)[1], dist.ReduceOp.MAX)
        dist.all_to_all_single(got := torch.empty_like(z), z)
        return z.sin() * got

    def after_a_break(x, w):
        y = x @ w
        torch._dynamo.graph_break()
        dist.all_reduce(y)
        return y.sin()

    args = torch.randn(RANKS, 2), torch.randn(2, 4, requires_grad=True)
    check(fn, *args, backward=True)
    check(after_a_break, *args, compile=torch.compile(backend="irsched"), backward=True)


def routing(form, seed):
    """`rows[i][j]` go from rank i to rank j, as unevenly as the form allows."""
    chance = torch.Generator("cpu").manual_seed(seed)
    free = (
        torch.randint(5, (RANKS, RANKS), generator=chance, device="cpu")
        + 2 * torch.eye(RANKS, device="cpu").long()
    )
    even = torch.full_like(free, seed + 2)
    # An absent list means equal parts: for what a rank sends, or for what it gets.
    sizes = free.diagonal()
    return {
        "both": free,
        "output": sizes[:, None].expand(-1, RANKS),
        "input": even,
        "neither": even,
    }[form]


def all_to_all_in_the_form(form, rank):
    def arguments(seed):
        rows = routing(form, seed)
        received = rows[:, rank].clone() if form in ("both", "output") else None
        sent = rows[rank].clone() if form in ("both", "input") else None
        return torch.randn(int(rows[rank].sum()), 4, requires_grad=True), received, sent

    def fn(x, received, sent):
        splits = (None if t is None else t.tolist() for t in (received, sent))
        return irsched.all_to_all_single(x.sin(), *splits, dist.group.WORLD) * 2

    def eager(x, received, sent):
        out = x.new_empty(len(x) if received is None else int(received.sum()), 4)
        dist.all_to_all_single(
            out, x, *(None if t is None else t.tolist() for t in (received, sent))
        )
        return out

    compiled = compiler(dynamic=True)(fn)
    with compiled_programs() as programs:
        for seed in range(10):
            x, received, sent = arguments(seed)
            result = compiled(x, received, sent)
            torch.testing.assert_close(result, eager(x.detach().sin(), received, sent) * 2)
            result.backward(grad := torch.randn_like(result))
            rows = routing(form, seed)
            torch.testing.assert_close(x.grad, eager(grad * 2, rows[rank], rows[:, rank]) * x.cos())
    assert len(programs) == 2  # one forward and one backward


for _form in ("both", "output", "input", "neither"):
    CHECKS[f"all_to_all_with_{_form}_splits"] = lambda rank, form=_form: all_to_all_in_the_form(
        form, rank
    )


@on_every_rank
def ranks_differ_in_batch_size_and_one_recompiles_alone(rank):
    def fn(x, w):
        grads = [
            funcol.all_reduce(t, "sum", dist.group.WORLD) for t in (x.t() @ x, x.sum(0), w * 2)
        ]
        return grads[0] @ w + grads[1] if rank else grads[2] + 1

    sizes = [(4, 4, 4), (2, 2, 300), (1, 7, 0)][rank]
    first, *rest = ((torch.randn(rows, 5), torch.randn(5, 5)) for rows in sizes)
    check(fn, *first, then=rest, atol=1e-2)
    return False  # the ranks compiled different numbers of graphs


@on_every_rank
def bad_splits_and_groups_are_errors(rank):
    def fn(x, sizes):
        return wait(c10d.all_to_all_single(x, sizes.tolist(), sizes.tolist(), world()))

    compiled, x = compiler()(fn), torch.ones(3, 2)
    compiled(x, torch.tensor([1, 1, 1]))
    for sizes in ([1, 1, 2], [4, -1, 0]):
        with pytest.raises(RuntimeError, match=r"splits|assertion failed"):
            compiled(x, torch.tensor(sizes))
    with pytest.raises(irsched.IRError, match="add up to 4, not 3"):
        irsched.lower(lambda x: c10d.all_to_all_single(x, [1] * 3, [1, 1, 2], world()), (x,))
    with pytest.raises(irsched.IRError, match="no process group named 'nobody'"):
        irsched.lower(lambda x: c10d.all_reduce(x, "sum", "nobody"), (x,))
    text = irsched.lower(lambda x: dist.all_reduce(x.neg_()), (x,)).ir
    for old, new, message in [
        (f'"{world()}"', '"gone"', "no process group"),
        ("= 3", "= 2", "has 3 ranks"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            irsched.lower(text.replace(old, new))(x)
    assert x.eq(1).all()
    return False


def run_check(name, device):
    torch.manual_seed(rank := dist.get_rank())
    torch.set_default_device(device if device == "cuda" else None)
    return CHECKS[name](rank)


@pytest.mark.xdist_group("collectives")
@not_interpreted
@pytest.mark.parametrize("name", CHECKS)
def test_on_three_ranks(name, mode, request):
    assert_passes(request, run_check, RANKS, mode)


def outlive_the_peer(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(minutes=9)
    )
    program = irsched.lower(lambda x: dist.all_reduce(x.exp_()), (x := torch.ones(4),))
    program(x)
    try:
        if rank == 0:
            program(x)
    except RuntimeError as error:
        (folder / "error").write_text(str(error))
    os._exit(0)


def test_a_dead_peer_is_an_error(tmp_path):
    spawn = multiprocessing.get_context("spawn")
    ranks = [
        spawn.Process(target=outlive_the_peer, args=(n, tmp_path), daemon=True) for n in (0, 1)
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(120)
        process.kill()
    assert "peer" in (tmp_path / "error").read_text()
