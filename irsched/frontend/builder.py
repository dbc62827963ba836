"""Builds a graph from operations in program order, adding the edges that the order stood for."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Attribute, Block, Region, SSAValue

from irsched.dialects.arguments import Mut, TorchName, Tree, leaves, map_leaves
from irsched.dialects.collectives import Collective, PointToPoint, WaitOp
from irsched.dialects.graph import GraphOp, ReturnOp
from irsched.dialects.index import Symbol
from irsched.dialects.layout import Layout
from irsched.dialects.ops import CallOp, ControlDepsOp, MutateOp, string_array
from irsched.dialects.step import ConstantOp, Step, name_value
from irsched.dialects.types import TensorType, is_tensor, layout_of
from irsched.frontend.symbols import Unsupported


@dataclass(eq=False)
class Storage:
    version: SSAValue
    input: int | None = None
    readers: list[Step] = field(default_factory=list)
    arrival: list[SSAValue] = field(default_factory=list)  # tokens that any use must follow
    filler: Collective | None = None  # the last collective to write it
    detached: bool = False  # whether its tensor has been pointed at another storage


@dataclass(frozen=True)
class Ref:
    """A tensor of the user's program. What it holds is its storage's current version."""

    storage: Storage
    layout: Layout
    unwaited: Collective | None = None  # the collective whose raw result this is

    def seen_as(self, layout: Layout) -> Ref:
        return replace(self, layout=layout)


@dataclass(frozen=True)
class Write:
    ref: Ref


class Builder:
    def __init__(self, name: str) -> None:
        self.graph = GraphOp.of(name, Region(Block()))
        self.location: LocationAttr | None = None
        self.label = ""
        self.scopes: list[SSAValue] = []  # tokens of the control_deps that new steps follow
        self.chains: dict[str, Step] = {}
        self.last_send_or_recv: Step | None = None
        self.in_flight: dict[Collective, list[Storage]] = {}  # with the storages that each writes
        self.assertions: dict[Symbol, list[SSAValue]] = {}
        self.writable: set[int] = set()

    def argument(self, type: Attribute, name: str) -> Any:
        value = self.graph.block.insert_arg(type, len(self.graph.inputs))
        name_value(value, name)
        return (
            Ref(Storage(value, value.index), type.data) if isinstance(type, TensorType) else value
        )

    def empty(self, layout: Layout) -> Ref:
        return Ref(Storage(self.graph.empty(layout, self.label)), layout)

    def constant(self, elements: Sequence[Any], layout: Layout) -> Ref:
        return Ref(Storage(self.graph.add(ConstantOp.of(elements, layout)).results[0]), layout)

    def value(self, ref: Ref) -> SSAValue:
        if ref.storage.detached:
            raise Unsupported("it uses a tensor's old storage after set_")
        self.settle(ref.storage)
        return self.graph.view(ref.storage.version, ref.layout)

    def settle(self, storage: Storage) -> None:
        if storage.filler in self.in_flight:
            self.wait(storage.filler)

    def step[AnyStep: Step](
        self,
        kind: type[AnyStep],
        args: Sequence[Tree],
        kwargs: Mapping[str, Tree] = {},
        *,
        effects: Iterable[str] = (),
        **details: Any,
    ) -> AnyStep:
        """Arguments hold `Ref` for what is read and `Write` for what is overwritten."""
        given = [x for x in leaves([args, list(kwargs.values())]) if isinstance(x, Ref | Write)]
        used = list(dict.fromkeys((x.ref if isinstance(x, Write) else x).storage for x in given))
        written = list(dict.fromkeys(x.ref.storage for x in given if isinstance(x, Write)))
        after = [*self.scopes, *(token for storage in used for token in storage.arrival)]
        for storage in written:
            for reader in storage.readers:
                after.append(
                    (self.wait(reader) if isinstance(reader, Collective) else reader).token
                )

        def operand(leaf: Any) -> Any:
            if isinstance(leaf, Write):
                if not leaf.ref.layout.is_writable:
                    raise Unsupported("it writes to a tensor whose elements overlap")
                return Mut(self.value(leaf.ref))
            return self.value(leaf) if isinstance(leaf, Ref) else leaf

        step = kind.of(
            map_leaves(operand, args),
            {name: map_leaves(operand, value) for name, value in kwargs.items()},
            after=after,
            attributes={"effects": string_array(listed)} if (listed := list(effects)) else {},
            location=self.location,
            **details,
        )
        self.graph.add(step).set_label(self.label)
        step.follow(self.chains[chain].token for chain in step.chains if chain in self.chains)
        self.chains |= dict.fromkeys(step.chains, step)
        if self.assertions and any(map(is_tensor, (*step.values, *step.results))):
            symbols = sorted(step.symbols, key=repr)
            step.follow(token for symbol in symbols for token in self.assertions.get(symbol, ()))
        for storage in used:
            storage.readers.append(step)
        for storage in written:
            storage.readers.clear()
        self.writable.update(storage.input for storage in written if storage.input is not None)
        if isinstance(step, Collective):
            self.in_flight[step] = written
            self.last_send_or_recv = (
                step if isinstance(step, PointToPoint) else self.last_send_or_recv
            )
            for storage in written:
                storage.filler = step
        else:
            for storage, version in zip(written, step.results, strict=False):
                storage.version = version
        return step

    def wait(self, start: Collective) -> WaitOp:
        if start in self.in_flight:
            # A peer may be unable to go on until a later send or recv of ours has started.
            needed = (
                self.chains["collective"]
                if isinstance(start, PointToPoint)
                else self.last_send_or_recv
            )
            after = [needed.token] if needed and needed is not start else []
            wait = WaitOp.of([start.future], after=[*self.scopes, *after], location=self.location)
            self.graph.add(wait).set_label(f"{start.label}_wait")
            for storage, version in zip(self.in_flight.pop(start), wait.results, strict=False):
                storage.version = version
        return start.finisher

    def wait_here(self, start: Collective) -> None:
        """Torch often waits at once. A later wait inside control_deps says where it belongs."""
        waited, wait = start not in self.in_flight, self.wait(start)
        if waited and self.scopes and not any(result.uses for result in wait.results):
            self.graph.block.detach_op(wait)
            self.graph.add(wait).follow(self.scopes)

    def call(
        self,
        target: str,
        args: Sequence[Tree],
        kwargs: Mapping[str, Tree] = {},
        returns: Tree = None,
        effects: Iterable[str] = (),
    ) -> Tree:
        """Gives `returns` with each type replaced by its value."""
        call = self.step(CallOp, args, kwargs, target=target, returns=returns, effects=effects)
        results = iter(call.fresh)

        def result(type: Attribute | None) -> Any:
            value = next(results) if type else None
            return Ref(Storage(value), layout_of(value)) if value and is_tensor(value) else value

        return map_leaves(result, returns)

    def copy(self, into: Ref, source: Ref) -> None:
        """As `copy_` does: with broadcasting and conversion."""
        to, of = into.layout, source.layout
        if to.device != of.device:
            self.call("aten.copy_.default", [Write(into), source])
            return
        if to.dtype is not of.dtype:
            converted = replace(of.packed(), dtype=to.dtype)
            dtype = {"dtype": TorchName(to.dtype.torch_name)}
            source = self.call("aten._to_copy.default", [source], dtype, TensorType(converted))
        elif into.storage is source.storage and not to.apart_from(of):
            source = self.clone(source, of.packed())
        self.step(MutateOp, [Write(into), source.seen_as(source.layout.broadcast(to.shape))])

    def clone(self, source: Ref, layout: Layout) -> Ref:
        self.copy(result := self.empty(layout), source)
        return result

    def enter(self, tokens: Iterable[SSAValue]) -> None:
        join = self.graph.add(ControlDepsOp.of(after=tokens, location=self.location))
        join.set_label("order")
        self.scopes.append(join.token)

    def finish(self, outputs: Sequence[Tree], hints: Mapping[str, int]) -> GraphOp:
        for start in list(self.in_flight):
            self.wait(start)
        values = map_leaves(lambda x: self.value(x) if isinstance(x, Ref) else x, outputs)
        self.graph.add(ReturnOp.of(values))
        self.graph.declare(self.writable, hints)
        return self.graph
