"""Two-rank cases: collectives, their waits and the buffers they hold."""

import functools

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import Tensor

from cases import BIG, Cases

CASES = Cases()

# The raw operators let a case say where each wait goes.
c10d = torch.ops._c10d_functional


def world():
    return dist.group.WORLD.group_name


@functools.cache
def second_group():
    return dist.new_group([0, 1]).group_name


@torch.library.custom_op("cases::decay", mutates_args={"state"})
def decay(state: Tensor) -> None:
    state.mul_(0.5)


@CASES.add(twice=True)
def reduced_buffer_is_not_recycled(g):
    """The result of an all_reduce stays live across same-sized temporaries (pytorch#108811)."""
    group = world()

    def fn(x, w):
        local = x.tanh()
        total = c10d.wait_tensor(c10d.all_reduce(local, "sum", group))
        return (local.abs() @ w).sigmoid() @ w - total

    return fn, (g.randn(16, 16), g.randn(16, 16))


@CASES.add(twice=True)
def inputs_overwritten_around_waits(g):
    """No write may reach memory that a collective in flight still reads (pytorch#112439)."""
    group = world()

    def fn(shard, grad):
        summed = c10d.all_reduce(grad, "sum", group)
        grad.fill_(1)  # legal before the wait: the functional all_reduce works on a copy
        whole = c10d.wait_tensor(c10d.all_gather_into_tensor(shard, 2, group))
        shard.neg_()  # legal only after the wait, so the wait cannot sink below it
        return whole, c10d.wait_tensor(summed)

    return fn, (g.randn(*BIG), g.randn(*BIG))


@CASES.add(backward=True)
def all_to_all_with_exchanged_splits(g):
    """Split sizes come from an earlier exchange and are needed again in backward.

    See pytorch#155205.
    """
    group = dist.group.WORLD

    def fn(tokens, counts):
        incoming = funcol.all_to_all_single(counts, None, None, group)
        send, receive = counts.tolist(), funcol.wait_tensor(incoming).tolist()
        return funcol.all_to_all_single_autograd(tokens * 2, receive, send, group).sin()

    plans = ([[2, 5], [4, 3]], [[6, 1], [2, 5]])
    return fn, *((g.randn(7, 4, grad=True), torch.tensor(plan[g.rank])) for plan in plans)


@CASES.add()
def all_to_all_with_an_idle_rank(g):
    """A rank with nothing to send, or to receive, must still take part (pytorch#146468)."""
    group = world()

    def fn(rows, send, receive):
        got = c10d.all_to_all_single(rows + 1, receive.tolist(), send.tolist(), group)
        got = c10d.wait_tensor(got)
        return got * 3, got.sum(0)

    def arguments(plan):  # plan[i][j] rows go from rank i to rank j
        sizes = torch.tensor(plan)
        return g.randn(sum(plan[g.rank]), 4), sizes[g.rank].clone(), sizes[:, g.rank].clone()

    return fn, arguments([[3, 2], [0, 0]]), arguments([[0, 5], [0, 0]])


@CASES.add()
def result_unused_on_one_rank(g):
    """A collective is not dead code on the rank that ignores its result (pytorch#130918)."""
    group, logs = dist.group.WORLD, g.rank == 0

    def fn(loss):
        mean = funcol.all_reduce(loss, "sum", group) / 2
        return mean if logs else loss.exp()

    return fn, (g.randn(6),)


@CASES.add(strides=True)
def all_reduce_of_permuted_tensor(g):
    """An all_reduce of a non-contiguous tensor has eager's values and strides (pytorch#167430)."""
    group = world()

    def fn(x):
        return c10d.wait_tensor(c10d.all_reduce(x.permute(2, 0, 1), "max", group))

    return fn, (g.randn(3, 4, 5),)


@CASES.add()
def coalesced_all_reduce_with_unused_member(g):
    """A bucket mixes inputs, which must survive, and a result nobody reads (pytorch#97157)."""
    group = world()

    def fn(weight, bias):
        scaled = weight * 0.25
        started = c10d.all_reduce_coalesced([bias, weight, scaled], "sum", group)
        first, _, last = [c10d.wait_tensor(t) for t in started]
        return last + first, scaled

    return fn, (g.randn(5, 8), g.randn(8))


@CASES.add(twice=True)
def in_place_all_reduce_of_a_slice(g):
    """An in-place collective on a view changes that part of the base and no other.

    See pytorch#118333.
    """

    def fn(bucket):
        norm = bucket.square().sum()
        dist.all_reduce(bucket[8:20].view(3, 4))
        return bucket / norm

    return fn, (g.randn(32),)


@CASES.add()
def ranks_wait_in_different_orders(g):
    """Graphs differ by rank, yet each of two groups must see one launch order (pytorch#150074)."""
    group, other, rank = world(), second_group(), g.rank

    def fn(a, b, w):
        slow = a @ w @ w if rank == 0 else a
        started = [
            c10d.all_reduce(slow, "sum", group),
            c10d.broadcast(b.cos(), 1, other),
            c10d.all_reduce(b if rank == 0 else b @ w @ w, "sum", group),
        ]
        return [c10d.wait_tensor(t) * 2 for t in (started if rank == 0 else started[::-1])]

    return fn, (g.randn(8, 8), g.randn(8, 8), g.randn(8, 8))


@CASES.add(twice=True)
def mutating_op_overlaps_all_gather(g):
    """The compute that gets pinned between a start and its wait mutates an input.

    See pytorch#182947.
    """
    group = world()

    def fn(shard, state):
        weight = c10d.all_gather_into_tensor(shard.relu(), 2, group)
        old = state @ state
        decay(state)
        return (state + old) @ c10d.wait_tensor(weight)

    return fn, (g.randn(6, 12), g.randn(12, 12))
