"""Single-process cases: mutation, views and aliasing."""

import torch
from torch import Tensor

from cases import BIG, Cases

CASES = Cases()


@torch.library.custom_op("cases::rotate_rows", mutates_args={"out"})
def rotate_rows(rows: Tensor, out: Tensor) -> None:
    """Writes in two steps, so it is wrong if `rows` and `out` share memory."""
    out[:3] = rows[-3:]
    out[3:] = rows[:-3].clone()


@torch.library.custom_op("cases::axpy", mutates_args={"y"})
def axpy(y: Tensor, x: Tensor, a: float) -> None:
    y.add_(x, alpha=a)


@CASES.add()
def index_put_then_blend_with_mirror(g):
    """After an indexed write, the write-back must not fuse with a mirrored read.

    See pytorch#198270.
    """

    def fn(grid, rows, fresh):
        grid[rows] = fresh
        grid.sub_(grid.flip(0), alpha=0.5)

    return fn, (g.randn(*BIG), g.distinct(BIG[0], 7), g.randn(7, BIG[1]))


@CASES.add(twice=True)
def snapshot_then_update_source(g):
    """A copy taken through a full slice must hold the source's old values (pytorch#198131)."""

    def fn(previous, current):
        previous[0:, :] = current[0:, :]
        current.mul_(0.75)
        return current

    return fn, (g.randn(6, 10), g.randn(6, 10))


@CASES.add()
def clone_feeds_op_that_mutates_original(g):
    """A clone that separates an opaque op's source from its target must stay (pytorch#198031)."""

    def fn(ring):
        rotate_rows(ring.clone(), ring)
        return ring.sum(1)

    return fn, (g.randn(10, 4),)


@CASES.add()
def transpose_tiles_in_place(g):
    """Reordering loops must not hide that a write-back reads transposed positions.

    See pytorch#198280.
    """

    def fn(tiles):
        tiles.copy_(tiles.mT - 2)

    return fn, (g.randn(60000, 7, 7),)


@CASES.add(twice=True)
def sliding_window_cache(g):
    """Roll, patch and write back: the hazard must outlive several rounds of fusion.

    See pytorch#159855.
    """

    def fn(keys, values, token):
        for cache, entry in ((keys, token), (values, token.tanh())):
            window = cache.roll(-1, 1)
            window[:, -1] = entry
            cache.copy_(window)
        return (keys * values).mean(1)

    return fn, (g.randn(8, 1024, 128), g.randn(8, 1024, 128), g.randn(8, 128))


@CASES.add(dynamic=True)
def shift_between_overlapping_slices(g):
    """A shift by way of a clone must not become a copy over overlapping memory (pytorch#197829)."""

    def fn(history):
        history[2:] = history[:-2].clone()

    return fn, (g.randn(*BIG),), (g.randn(9, 5),)


@CASES.add(twice=True)
def custom_op_mutates_view_of_input(g):
    """An opaque op writes one layer of a cache; the rest of the base is untouched.

    See pytorch#131192.
    """

    def fn(cache, delta):
        before = cache[2].sum(0)
        axpy(cache[2, :, 1:], delta, 0.5)
        return before, cache[2]

    return fn, (g.randn(5, 6, 9)[1:], g.randn(6, 8))


@CASES.add()
def custom_op_mutates_dtype_view(g):
    """An opaque op's write through a dtype view must reach the input's bits (pytorch#173177)."""

    def fn(raw, delta):
        axpy(raw.view(torch.float32), delta, 2.0)
        return raw & 0xFF

    return fn, (g.randn(8, 16).view(torch.int32), g.randn(8, 16))


@CASES.add(twice=True)
def custom_ops_on_inputs_sharing_a_base(g):
    """Two inputs are views of one tensor, and opaque ops write and read both (pytorch#153389)."""

    def fn(left, right, total):
        axpy(left, right, 1.5)
        axpy(right, left, -1.0)
        axpy(total, left[1] * right[2], 1.0)

    base = g.randn(3, 4, 5)
    return fn, (base[0], base[2], g.randn(5))


@CASES.add()
def copy_into_dtype_view(g):
    """A copy into a dtype view stores bits and does not convert values (pytorch#151156)."""

    def fn(weights, bits):
        weights.view(torch.int32).copy_(bits)
        return weights + 1

    return fn, (g.randn(12, 8), g.randn(12, 8).view(torch.int32))


@CASES.add()
def indexed_update_of_expanded_tensor(g):
    """Out-of-place indexed updates must not run in place on a stride-0 tensor (pytorch#183986)."""

    def fn(bias, rows, extra):
        added = bias.cos().expand(6, -1).index_add(0, rows, extra)
        return added, bias.sin().expand(6, -1).index_fill(0, rows, -1.0)

    return fn, (g.randn(1, 10), torch.tensor([4, 1, 4]), g.randn(3, 10))


@CASES.add()
def repeated_index_reads_old_row(g):
    """With a repeated index, every read precedes every write (pytorch#174074)."""

    def fn(table, rows):
        table[rows] = table[rows] * 3 + 1

    return fn, (g.randn(5, 32), torch.tensor([3, 1, 3, 3]))


@CASES.add()
def neutral_arithmetic_returns_new_tensor(g):
    """Simplifying a multiplication by one must not hand the input back (pytorch#197893)."""

    def fn(scores, offsets):
        return scores * torch.ones_like(scores), offsets - 0

    return fn, (g.randn(4, 7), g.randn(7))


@CASES.add()
def scatter_result_outlives_reset_of_input(g):
    """A functional scatter may not borrow an input that is overwritten later (pytorch#198094)."""

    def fn(pending, column):
        flushed = pending.select_scatter(column, 1, 2)
        pending.fill_(-1)
        return flushed

    return fn, (g.randn(6, 5), g.randn(6))


@CASES.add(twice=True)
def update_through_as_strided(g):
    """An update of an offset as_strided window touches only that window (pytorch#195437)."""

    def fn(field, flux):
        interior = field.as_strided((6, 8), (10, 1), 11)
        interior.addcmul_(flux[1:], flux[:-1], value=0.1)

    return fn, (g.randn(8, 10), g.randn(7, 8))


@CASES.add()
def write_to_slice_bounded_by_data(g):
    """The bounds of a 2-D slice that is written come from a tensor (pytorch#183259)."""

    def fn(canvas, extent):
        height, width = extent.tolist()
        for size, limit in ((height, 8), (width, 12)):
            torch._check(size >= 0)
            torch._check(size <= limit)
        canvas[:height, :width].mul_(-2)
        return canvas.sum(0)

    return fn, *((g.randn(8, 12), torch.tensor(extent)) for extent in ([3, 5], [8, 1], [0, 4]))


@CASES.add()
def bernoulli_between_reads(g):
    """In-place sampling is ordered after earlier reads and before later ones (pytorch#189080)."""

    def fn(mask, certain):
        before = mask * 2
        mask[1:].bernoulli_(certain)  # probabilities of 0 and 1, so any generator agrees
        first, second = (torch.empty_like(mask).bernoulli_(0.5) for _ in range(2))
        return before, mask + 1, (first != second).any()

    return fn, (g.randn(17, 16), g.randint(2, 16, 16).float())


@CASES.add(twice=True)
def scalar_tensor_read_then_mutated(g):
    """A value computed from a 0-dim input must not see the later update of it (pytorch#94777)."""

    def fn(step):
        rate = step.sigmoid()
        step.sigmoid_()
        return rate

    return fn, (g.randn(),)


@CASES.add()
def scatter_with_no_indices(g):
    """Scatters with an empty index compile and change nothing (pytorch#188213)."""

    def fn(counts, index, updates):
        counts.scatter_(0, index, updates)
        counts.index_add_(0, index[:, 0], updates)
        return counts * 2, updates.neg_()

    return fn, (g.randn(5, 3), g.randint(5, 0, 3), g.randn(0, 3))


@CASES.add(twice=True)
def foreach_state_updated_then_read(g):
    """Optimizer state that a later kernel only reads must not be reused as scratch.

    See pytorch#183575.
    """

    def fn(params, moments, grads):
        torch._foreach_lerp_(moments, [grad.float() for grad in grads], 0.2)
        torch._foreach_sub_(params, moments, alpha=0.1)
        return [grad.float() @ param for grad, param in zip(grads, params, strict=True)]

    params, moments, grads = ([g.randn(n, n) for n in (16, 16, 5)] for _ in range(3))
    return fn, (params, moments, [grad.bfloat16() for grad in grads])


@CASES.add(backward=True, twice=True)
def gradient_scattered_into_broadcast(g):
    """Backward scatters into a broadcast gradient, then accumulates into .grad (pytorch#188084)."""

    def fn(table, shift, picks):
        shifted = table + shift
        return shifted.sum(0) + shifted.index_select(0, picks).square().sum(0)

    return fn, (g.randn(6, 4, grad=True), g.randn(6, 4, grad=True), torch.tensor([5, 0, 5]))
