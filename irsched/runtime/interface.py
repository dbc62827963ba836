"""What calling a graph needs to know about it, as plain data that the cache can keep."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from xdsl.ir import BlockArgument, SSAValue

from irsched.dialects.graph import GraphOp, Storages, is_lent
from irsched.dialects.index import Index, Symbol
from irsched.dialects.layout import Layout
from irsched.dialects.ops import CallOp, ItemOp
from irsched.dialects.types import IntType, integers_in, is_tensor, layout_of, symbols_in
from irsched.passes.chain import chain_of, rewrites_of

type Run = Callable[[list[Any]], list[Any]]  # empties its list of arguments

MAX_RESULT_BYTES = 256 << 20  # copying out more would cost more than replaying saves


@dataclass(frozen=True)
class Input:
    name: str | None
    layout: Layout | None  # of a tensor
    integers: tuple[Index, ...]  # an integer itself, or a tensor's sizes and then its strides
    symbolic: bool
    used: bool


@dataclass(frozen=True)
class Interface:
    inputs: tuple[Input, ...]
    written: frozenset[int]
    # Each symbol that an input binds, with the input and the place among its integers.
    binders: tuple[tuple[Symbol, int, int], ...]
    aliased: tuple[int | None, ...]  # for each output, the input that it is a view of
    twins: tuple[tuple[int, int], ...]  # other outputs, each with an earlier one of its storage
    groups: tuple[tuple[str, int], ...]  # names and sizes
    rewrites: str
    replayable: bool

    @staticmethod
    def of(graph: GraphOp) -> Interface:
        storages, outputs = Storages(), graph.terminator.spelled()[0]
        lent: dict[SSAValue, int] = {value: value.index for value in graph.inputs}
        bound = graph.binders().items()
        named = ((x.settings["group"], x.settings["ranks"]) for x in chain_of(graph))
        homes = [storages[x] if isinstance(x, SSAValue) and is_tensor(x) else None for x in outputs]
        first = {home: n for n, home in reversed(list(enumerate(homes)))}
        own = [(n, first[x]) for n, x in enumerate(homes) if x is not None and not is_lent(x)]
        return Interface(
            tuple(map(_input, graph.inputs)),
            frozenset(value.index for value in graph.writable),
            tuple(
                (symbol, x.index, at) for symbol, (x, at) in bound if isinstance(x, BlockArgument)
            ),
            tuple(lent.get(storages[x]) if isinstance(x, SSAValue) else None for x in outputs),
            tuple((n, at) for n, at in own if at != n),
            tuple(dict.fromkeys(named)),
            rewrites_of(graph),
            _can_replay(graph),
        )

    @property
    def with_memory(self) -> list[int]:
        """Without empty tensors, among which are AOTAutograd's tokens, which it passes as None."""
        return [n for n, x in enumerate(self.inputs) if x.layout and x.layout.numel.value != 0]


def _input(value: SSAValue) -> Input:
    layout, kind = layout_of(value) if is_tensor(value) else None, value.type
    return Input(
        value.name_hint, layout, integers_in(kind), bool(symbols_in(kind)), bool(value.uses)
    )


def _can_replay(graph: GraphOp) -> bool:
    """A CUDA graph cannot wait for the device, take numbers from the host, or act on the host."""
    read = {x for step in graph.steps for x in step.values}  # a device mesh only passes through
    on_device = all(
        not layout_of(x).device if is_tensor(x) else isinstance(x.type, IntType) or x not in read
        for x in graph.inputs
    )
    for step in graph.steps:
        acts = isinstance(step, CallOp) and {"ordered", "pinned"}.intersection(step.effects)
        if acts or isinstance(step, ItemOp):
            return False
        # While it is recorded, attention keeps its seed on the device.
        if not (isinstance(step, CallOp) and step.target.startswith("aten._scaled_dot_product")):
            arrays = [x for x in step.values if is_tensor(x) and layout_of(x).rank]
            if any(
                is_tensor(x) and layout_of(x).device for x in (*arrays, *step.written, *step.fresh)
            ):
                return False
    if any(isinstance(output, tuple) for output in graph.terminator.arguments.values):
        return False
    storages = Storages()
    results = {storages[x] for x in graph.terminator.values if is_tensor(x)}
    if any(layout_of(x).device for x in results):
        return False
    size = sum(graph.estimate(layout_of(x).nbytes) for x in results if not is_lent(x))
    return on_device and not graph.late_binders() and size <= MAX_RESULT_BYTES
