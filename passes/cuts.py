"""The ways to cut one step into chunks that need nothing of each other.

A cut sees each storage as repeats of some *period*, and gives a chunk the same fraction of every
repeat. That one notion covers rows, columns, batches and each rank's part of a collective's buffer,
and views do not matter to it. Two steps can share a cut if they agree on the periods.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property

from xdsl.ir import SSAValue

from irsched.dialects.arguments import Mut
from irsched.dialects.collectives import BroadcastOp, Collective
from irsched.dialects.graph import GraphOp
from irsched.dialects.index import ZERO, Index, Loop
from irsched.dialects.layout import Layout
from irsched.dialects.nest import Nest, normalised
from irsched.dialects.ops import CallOp, KernelOp
from irsched.dialects.races import find_race
from irsched.dialects.ranges import floordiv, mod, within
from irsched.dialects.step import Step, version_of
from irsched.dialects.types import is_tensor, layout_of
from irsched.passes.chain import has_equal_parts, in_place_of, is_free
from irsched.passes.elide_copies import OUT_VARIANTS, fills_storage
from irsched.passes.lower_to_kernels import operator_name
from irsched.passes.relocation import Readdressing, Refused

# A letter for each dimension of the operands, and then of the result.
_MATMULS = {
    "mm": ("mk", "kn", "mn"),
    "addmm": ("mn", "mk", "kn", "mn"),
    "bmm": ("bmk", "bkn", "bmn"),
    "baddbmm": ("bmn", "bmk", "bkn", "bmn"),
}
_BATCHED = {"mm": "bmm", "addmm": "baddbmm"}
_CUTTABLE = {*OUT_VARIANTS, *OUT_VARIANTS.values()}


def span_of(value: SSAValue) -> int:
    """The elements of a value's storage, or 0 if they are not known."""
    return layout_of(version_of(value)).span.value or 0


@dataclass(frozen=True)
class Piece(Readdressing):
    """A storage of its own for the elements that a chunk has of a larger one."""

    period: int
    first: int
    width: int

    def address(self, address: Index, element_bytes: int) -> Index:
        shifted = address - self.first
        return shifted - floordiv(shifted, self.period) * (self.period - self.width)

    def within(self, whole: SSAValue) -> Layout:
        """Those elements, where they lie in the larger storage."""
        layout = layout_of(whole)
        repeats = [span_of(whole) // self.period, self.period]
        flat = Layout.contiguous(layout.dtype, repeats, layout.device)
        return flat.narrow(1, Index.of(self.first), Index.of(self.width))


@dataclass(frozen=True)
class Chunk:
    start: Fraction
    end: Fraction

    def piece(self, period: int) -> Piece:
        return Piece(period, int(self.start * period), int((self.end - self.start) * period))


Operand = tuple[SSAValue, Piece | None]  # a version, and which piece it is if it is not the whole


def operands_of(step: Step) -> list[SSAValue]:
    return [*step.values, *step.fresh]


class Cut:
    """`periods` has one for each operand, or None if any chunk may touch any of its elements."""

    step: Step
    length: int  # the most chunks that it allows
    periods: Sequence[int | None]

    @cached_property
    def written(self) -> set[int]:
        return {*self.step.arguments.written, *range(len(self.step.values), len(self.periods))}

    def build(self, graph: GraphOp, chunk: Chunk, operands: Sequence[Operand]) -> Step:
        raise NotImplementedError


def _period(value: SSAValue, axis: Loop, accesses: Iterable[tuple[Index, object]]) -> int | None:
    """Of addresses in which the axis is one digit. Each comes with its dtype."""
    found: set[int | None] = set()
    for address, dtype in accesses:
        stride = address.stride(axis)
        rest, period = address - axis.index * stride, (stride * axis.extent).value or 0
        digit = period > 0 and axis not in rest.loops and within(mod(rest, period), stride)
        fits = digit and span_of(value) and not span_of(value) % period
        found.add(period if fits and dtype is layout_of(version_of(value)).dtype else None)
    return found.pop() if len(found) == 1 else None


def _digits(stride: Index, extent: Index, period: int) -> tuple[int, int] | None:
    """How often a loop runs through a period, and in how many iterations."""
    if (stride.value or 0) <= 0 or not extent.value or period % (stride.value or 1):
        return None
    length = period // (stride.value or 1)
    return None if length < 2 or extent.value % length else (extent.value // length, length)


@dataclass(eq=False)
class _KernelCut(Cut):
    step: KernelOp
    nest: Nest
    axis: Loop

    def __post_init__(self) -> None:
        self.length, accesses = self.axis.extent.value or 0, self.nest.accesses
        self.periods = [
            _period(value, self.axis, [(x.address, x.dtype) for x in accesses if x.buffer == slot])
            if is_tensor(value)
            else None
            for slot, value in enumerate(self.step.values)
        ]

    @property
    def is_sound(self) -> bool:
        """No chunk may load what another stores, and none may repeat another's stores."""
        loaded = {load.buffer for load in self.nest.loads}
        scattered = {store.buffer for store in self.nest.stores if not store.direct} - loaded
        return all(self.periods[slot] or slot in scattered for slot in self.written)

    def build(self, graph: GraphOp, chunk: Chunk, operands: Sequence[Operand]) -> Step:
        part = chunk.piece(self.length)
        loops = [Loop(self.axis.axis, Index.of(part.width))] * (part.width > 1)
        at = sum((loop.index for loop in loops), Index.of(part.first))
        nest = self.nest.replacing([self.axis], loops, [at])
        for slot, (_, piece) in enumerate(operands):
            nest = piece.nest(nest, frozenset([slot])) if piece else nest
        if race := find_race([nest := normalised(nest)]):
            raise Refused(race.reason)
        buffers = [version for version, _ in operands]
        return KernelOp.running([nest], buffers, self.step.target, location=self.step.location)


def _kernel_cuts(kernel: KernelOp, slot: int, period: int) -> Iterator[Cut]:
    (nest,) = kernel.nests
    address = next(access.address for access in nest.accesses if access.buffer == slot)
    for loop in nest.rows:
        if digits := _digits(address.stride(loop), loop.extent, period):
            split = nest if digits[0] == 1 else nest.split(loop, *map(Index.of, digits))
            cut = _KernelCut(kernel, split, split.rows[nest.rows.index(loop) + (digits[0] > 1)])
            if cut.is_sound:
                yield cut


@dataclass(eq=False)
class _MatmulCut(Cut):
    """Each layout gets a leading dimension that counts the repeats of the period."""

    step: CallOp
    layouts: Sequence[Layout]
    dims: Sequence[int]  # the one that is cut in each operand, or -1
    repeats: int
    length: int

    def __post_init__(self) -> None:
        periods: list[int | None] = [None] * len(self.dims)
        self.periods = periods
        for slot, value in enumerate(operands_of(self.step)):
            if self.dims[slot] >= 0:
                layout = self.repeated(slot)
                axis = Loop(self.dims[slot] + 1, Index.of(self.length))
                periods[slot] = _period(value, axis, [(layout.addresses, layout.dtype)])

    def repeated(self, slot: int) -> Layout:
        layout, dim = self.layouts[slot], self.dims[slot]
        step = layout.strides[dim] * self.length if dim >= 0 else ZERO
        one = layout.narrow(dim, ZERO, Index.of(self.length)) if dim >= 0 else layout
        return replace(
            one, shape=(Index.of(self.repeats), *one.shape), strides=(step, *one.strides)
        )

    def build(self, graph: GraphOp, chunk: Chunk, operands: Sequence[Operand]) -> Step:
        part, layouts = chunk.piece(self.length), []
        for slot, (dim, (_, piece)) in enumerate(zip(self.dims, operands, strict=True)):
            layout = self.repeated(slot)
            if dim >= 0:
                layout = layout.narrow(dim + 1, Index.of(part.first), Index.of(part.width))
            layouts.append(piece.layout(layout) if piece else layout)
        name, plain = operator_name(self.step), list(map(self.joined, layouts, self.dims))
        if all(plain):
            layouts = list(filter(None, plain))
            layouts[0] = _unbroadcast(layouts[0], layout_of(self.step.values[0]).rank)
        else:
            name = _BATCHED[name]
        *args, out = (
            graph.view(x, layout) for (x, _), layout in zip(operands, layouts, strict=True)
        )
        given, kwargs = self.step.spelled()
        dtype = given[len(args) :]  # of the product, where that is not the operands'
        return CallOp.of(
            [*args, *dtype],
            {**kwargs, "out": Mut(out)},
            target=OUT_VARIANTS[f"aten.{name}.{'dtype' if dtype else 'default'}"],
            location=self.step.location,
        )

    def joined(self, layout: Layout, dim: int) -> Layout | None:
        """With the repeats back in their dimension, if one stride can say that."""
        shape, strides = list(layout.shape[1:]), list(layout.strides[1:])
        if dim >= 0 and self.repeats > 1:
            if shape[dim].value == 1:
                strides[dim] = layout.strides[0]
            elif layout.strides[0] != strides[dim] * shape[dim]:
                return None
            shape[dim] *= self.repeats
        return replace(layout, shape=tuple(shape), strides=tuple(strides))


def _unbroadcast(bias: Layout, rank: int) -> Layout:
    """cuBLAS adds a bias for free only if it has one dimension."""
    return replace(
        bias, shape=bias.shape[bias.rank - rank :], strides=bias.strides[bias.rank - rank :]
    )


def _matmul_cuts(call: CallOp, slot: int, period: int) -> Iterator[Cut]:
    values, letters = operands_of(call), _MATMULS.get(name := operator_name(call), ())
    plain = call.target in _CUTTABLE and not call.effects
    plain &= set(call.arguments.keywords) <= {"alpha", "beta", "out"}
    if not plain or len(values) != len(letters) or not all(map(is_tensor, values)):
        return
    layouts = list(map(layout_of, values))
    layouts[0] = layouts[0].broadcast(layouts[-1].shape) if len(letters) > 3 else layouts[0]
    if any(x.rank != len(dims) or x.device for x, dims in zip(layouts, letters, strict=True)):
        return
    for dim, letter in enumerate(letters[slot]):
        digits = _digits(layouts[slot].strides[dim], layouts[slot].shape[dim], period)
        if digits and letter in letters[-1] and (digits[0] == 1 or name in _BATCHED):
            cut = _MatmulCut(call, layouts, [dims.find(letter) for dims in letters], *digits)
            if cut.periods[-1]:
                yield cut


@dataclass(eq=False)
class _TransferCut(Cut):
    step: Collective
    length: int

    def __post_init__(self) -> None:
        self.periods = [self.length] * len(self.step.values)

    def build(self, graph: GraphOp, chunk: Chunk, operands: Sequence[Operand]) -> Step:
        views, dtype = [], layout_of(self.step.values[0]).dtype  # which need not be the storage's
        for version, piece in operands:
            part = layout_of(version) if piece else chunk.piece(self.length).within(version)
            flat = replace(part, dtype=dtype, shape=(part.numel,), strides=(Index.of(1),))
            views.append(graph.view(version, flat))
        return in_place_of(self.step, [Mut(views[0]), *views[1:]])


def transfer_cut(start: Collective) -> Cut | None:
    """Along each rank's part."""
    single = len(start.written) == 1 and all(map(fills_storage, start.values))
    if not (single and is_free(start) and has_equal_parts(start)) or isinstance(start, BroadcastOp):
        return None
    if any(span_of(x) != layout_of(x).numel.value for x in start.values):
        return None  # it sees the storage as elements of another size
    length = min(map(span_of, start.values)) // (1 if start.COALESCES else start.settings["ranks"])
    return _TransferCut(start, length) if length > 1 else None


def cut_of(step: Step, slot: int, period: int) -> Cut | None:
    """The cut that gives one operand this period."""
    cuts: Iterable[Cut | None] = ()
    if isinstance(step, Collective):
        cuts = [transfer_cut(step)]
    elif isinstance(step, KernelOp) and len(step.nests) == 1 and not step.symbols:
        cuts = _kernel_cuts(step, slot, period)
    elif isinstance(step, CallOp) and not step.symbols:
        cuts = _matmul_cuts(step, slot, period)
    return next((cut for cut in cuts if cut and cut.periods[slot] == period), None)
