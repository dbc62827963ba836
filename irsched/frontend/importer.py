"""Imports an FX graph of ATen operators. Whatever has no handler becomes a call."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves
from xdsl.ir import Attribute, SSAValue

from irsched.dialects.addresses import rescale
from irsched.dialects.arguments import Device, TorchName, Tree, leaves, map_leaves
from irsched.dialects.graph import GraphOp
from irsched.dialects.index import Index, Symbol
from irsched.dialects.irs import source_location
from irsched.dialects.layout import Layout
from irsched.dialects.types import OBJECT, IntType, TensorType
from irsched.frontend.autocast import casts_around
from irsched.frontend.builder import Builder, Ref, Storage, Write
from irsched.frontend.dynamo_nodes import UPDATING_STATISTICS
from irsched.frontend.symbols import Symbols, Unsupported

MAX_INLINE_CONSTANT = 256  # elements
_FRAME = re.compile(r'File "(.*)", line (\d+)')
LIBRARY = re.compile(
    r"[/\\](torch|irsched[/\\](frontend|runtime))[/\\]|irsched[/\\](ordering|all_to_all|lowering)\.py"
)
_GROUP = re.compile(r"group(_name)?|process_group|pg")


@dataclass(frozen=True)
class Operation:
    """One application of an operator, with both its imported and its fake arguments."""

    target: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    fake_args: Sequence[Any]
    fake_kwargs: dict[str, Any]
    fake: Any  # the result
    effects: tuple[str, ...] = ()

    def bound(self, fake: bool = False) -> dict[str, Any]:
        """Every argument by its name in the schema."""
        args, kwargs = (self.fake_args, self.fake_kwargs) if fake else (self.args, self.kwargs)
        schema = self.target._schema.arguments
        given = dict(zip((x.name for x in schema), args, strict=False)) | kwargs
        return {x.name: given.get(x.name, x.default_value) for x in schema}


type Handler = Callable[[Importer, Operation], Any]
HANDLERS: dict[str, Handler] = {}  # by `namespace.name`, for all overloads


def handles[AnyHandler: Handler](namespace: str, names: str) -> Callable[[AnyHandler], AnyHandler]:
    def register(handler: AnyHandler) -> AnyHandler:
        HANDLERS.update({f"{namespace}.{name}": handler for name in names.split()})
        return handler

    return register


def name_of(target: Any) -> str:
    if isinstance(target, OpOverload):
        return str(target.overloadpacket)
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"higher_order.{target.name()}"
    return f"python.{getattr(target, '__name__', 'call')}"


@dataclass
class Imported:
    graph: GraphOp
    device: torch.device
    bound: list[Any] = field(default_factory=list)  # trailing inputs, the same in every call
    hidden_outputs: int = 0  # trailing outputs, returned only so that nothing reuses them
    offsets: dict[int, int] = field(default_factory=dict)  # storage offsets that inputs must have


def _without_unread_integers(node: fx.Node) -> Any:
    """Such as the lengths that attention returns, which would keep it from being replayed."""
    if any(user.target is not operator.getitem for user in node.users):
        return node.meta["val"]
    read = [user.meta.get("val") for user in node.users if user.users]
    if any(isinstance(x, int | torch.SymInt | list | tuple | None) for x in read):
        return node.meta["val"]
    return tuple(
        None if type(x) is int or (isinstance(x, torch.SymInt) and x.node.has_hint()) else x
        for x in node.meta["val"]
    )


def fake_of(node: fx.Node) -> Any:
    if isinstance(node.target, OpOverload) and isinstance(node.meta.get("val"), list | tuple):
        return _without_unread_integers(node)
    if "val" in node.meta or node.op != "call_function":
        return node.meta.get("val")
    # Some higher-order ops have none of their own, but the parts taken from them do.
    parts: dict[Any, Any] = {
        x.args[1]: fake_of(x) for x in node.users if x.target is operator.getitem
    }
    return [parts.get(n) for n in range(max(parts) + 1)] if parts else None


class Importer:
    def __init__(self, module: fx.GraphModule, name: str, functional: bool) -> None:
        """In a `functional` graph only the final copies write to anything."""
        fakes = tree_leaves([node.meta.get("val") for node in module.graph.nodes])
        devices = [
            x.device
            for x in fakes
            if isinstance(x, Tensor) and x.device.type not in ("cpu", "meta")
        ]
        self.module, self.functional, self.builder = module, functional, Builder(name)
        device = devices[0] if devices else torch.device("cpu")
        # A backward graph is compiled after its guards are in place.
        self.symbols = Symbols(device, may_guard=name != "backward")
        self.result = Imported(self.builder.graph, self.symbols.device)
        self.hidden: list[Ref] = []
        self.input_fakes: list[Any] = []
        self.bound_values: dict[int, Any] = {}
        self.mentions: dict[SSAValue, frozenset[Symbol]] = {}  # the symbols behind each object
        self.write_backs: dict[Storage, tuple[Ref, Ref]] = {}  # by the source's storage
        self.casts: dict[str, Any] = {}  # around the current node

    def run(self, aliases: Collection[int]) -> Imported:
        """The outputs `aliases` may be the inputs that they were copied into."""
        nodes = self.module.graph.find_nodes(op="placeholder")
        fakes = self.input_fakes = [fake_of(node) for node in nodes]
        self.symbols.bind_sizes(fakes, "s", plain_only=True)
        integers = [x for x in fakes if isinstance(x, torch.SymInt)]
        for integer in sorted(integers, key=lambda x: not x.node.expr.is_Symbol):
            if self.symbols.attempt(integer) is None:
                self.symbols.bind_number(integer, "s")
        self.symbols.bind_sizes(fakes, "s")
        inputs = [
            self.argument(fake, node.meta.get("name", node.name))
            for fake, node in zip(fakes, nodes, strict=True)
        ]
        outputs = self.inline(self.module, inputs)
        outputs = self.literals(outputs if isinstance(outputs, list | tuple) else [outputs])
        outputs = [self.home_of(x) if n in aliases else x for n, x in enumerate(outputs)]
        if self.functional and self.builder.graph.sym_name.data == "backward":
            outputs = list(self.unshared(outputs))
        self.builder.finish([*outputs, *self.hidden], self.symbols.hints)
        self.result.hidden_outputs = len(self.hidden)
        return self.result

    def unshared(self, gradients: Sequence[Any]) -> Iterator[Any]:
        """Autograd makes a `.grad` of a tensor as it is, unless it is given that object twice."""
        seen: dict[Storage, list[Layout]] = {}
        for x in gradients:
            if isinstance(x, Ref) and x.layout not in (others := seen.setdefault(x.storage, [])):
                if all(map(x.layout.apart_from, others)):
                    others.append(x.layout)
                else:
                    x = self.builder.clone(x, x.layout.packed())
            yield x

    def home_of(self, ref: Ref) -> Ref:
        into, source = self.write_backs.get(ref.storage, (ref, ref))
        alike = into.layout.same_elements(source.layout)
        return Ref(into.storage, ref.layout) if alike else ref

    def argument(self, fake: Any, name: str) -> Any:
        if isinstance(fake, Tensor):
            return self.builder.argument(TensorType(self.symbols.layout(fake)), name)
        if isinstance(fake, torch.SymInt) or type(fake) is int:
            self.builder.argument(IntType(index := self.symbols.index(fake)), name)
            return index
        return self.builder.argument(OBJECT, name)

    def bind(self, value: Any, name: str, fake: Any = None) -> Any:
        """Makes a Python object, or a tensor that is no argument, a trailing input."""
        if id(value) not in self.bound_values:
            self.result.bound.append(value)
            self.input_fakes.append(fake)
            self.bound_values[id(value)] = self.argument(
                value if isinstance(value, Tensor) else None, name
            )
        return self.bound_values[id(value)]

    def attribute(self, module: fx.GraphModule, node: fx.Node) -> Any:
        value = node.meta.get("original", operator.attrgetter(str(node.target))(module))
        if not isinstance(value, Tensor):
            return value
        literal = all(user.target is torch.ops.aten.lift_fresh_copy.default for user in node.users)
        if (
            literal
            and "original" not in node.meta
            and value.numel() <= MAX_INLINE_CONSTANT
            and value.is_contiguous()
            and not value.is_meta
        ):
            return self.builder.constant(value.flatten().tolist(), self.symbols.layout(value))
        return self.bind(value, node.name, value)

    def inline(self, module: fx.GraphModule, inputs: Iterable[Any]) -> Any:
        values: dict[fx.Node, Any] = {}
        fakes: dict[fx.Node, Any] = {}
        remaining = iter(inputs)
        for node in module.graph.nodes:
            fakes[node] = fake_of(node)
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "placeholder":
                values[node] = next(remaining)
            elif node.op == "get_attr":
                values[node] = self.attribute(module, node)
                if fakes[node] is None and isinstance(values[node], Ref):
                    fakes[node] = operator.attrgetter(str(node.target))(module)
            elif node.op == "output":
                return args[0]
            elif node.op == "call_function":
                self.locate(node)
                self.casts = casts_around(node)
                fake_args, fake_kwargs = fx.node.map_arg(
                    (node.args, node.kwargs), fakes.__getitem__
                )
                operation = Operation(
                    node.target, args, dict(kwargs), fake_args, dict(fake_kwargs), fakes[node]
                )
                values[node] = self.apply(operation)
            else:
                raise Unsupported(f"it has a {node.op} node")
        raise Unsupported("it has no output")

    def locate(self, node: fx.Node) -> None:
        frames = _FRAME.findall(node.meta.get("stack_trace") or "")
        users = [frame for frame in frames if not LIBRARY.search(frame[0])] or frames
        self.builder.location = source_location(users[-1][0], int(users[-1][1])) if users else None
        self.builder.label = node.name.strip("_")

    def apply(self, op: Operation) -> Any:
        name = name_of(op.target)
        family = (
            name.partition("_foreach_")[0] + "_foreach"
            if "._foreach_" in name
            else name.partition(".")[0]
        )
        handler = HANDLERS.get(name) or HANDLERS.get(f"{family}.*")
        result = handler(self, op) if handler else NotImplemented
        return self.call(op) if result is NotImplemented else result

    def literals(self, tree: Tree) -> Tree:
        def literal(x: Any) -> Any:
            if isinstance(x, torch.dtype | torch.layout | torch.memory_format):
                return TorchName(str(x).removeprefix("torch."))
            if isinstance(x, torch.device):
                return Device(self.symbols.device_name(x))
            if isinstance(x, torch.SymInt):
                return self.symbols.index(x)
            known = Ref | Write | SSAValue | Index | int | float | complex | str | None
            return x if isinstance(x, known) else self.bind(x, type(x).__name__.lower())

        return map_leaves(literal, tree)

    def view(self, base: Ref, base_fake: Tensor, fake: Tensor) -> Ref:
        """`fake` lies in the storage of `base` as it lies in that of `base_fake`."""
        shift = (
            fake.storage_offset() * fake.itemsize - base_fake.storage_offset() * base_fake.itemsize
        )
        start = base.layout.offset * base_fake.itemsize + self.symbols.stride(shift)
        if (offset := rescale(start, 1, fake.itemsize)) is None:
            raise Unsupported("it views a tensor as wider elements from the middle of one")
        return base.seen_as(self.symbols.layout(fake, offset))

    def result_type(self, fake: Any) -> Attribute | None:
        if isinstance(fake, Tensor):
            return TensorType(self.symbols.layout(fake))
        if isinstance(fake, torch.SymInt) or type(fake) is int:
            return IntType(self.symbols.bind_number(fake, "u"))
        return None if fake is None else OBJECT

    def invoke(
        self,
        target: str,
        args: Tree,
        kwargs: dict[str, Tree],
        fake: Any,
        effects: Iterable[str] = (),
    ) -> Any:
        """A call whose results are all new."""
        self.symbols.bind_sizes(leaves(fake), "u")
        if casts := self.casts.get(target):
            target, args = "irsched.autocast", [target, casts, *args]
        keywords = {name: self.literals(value) for name, value in kwargs.items()}
        returns = map_leaves(self.result_type, fake)
        results = self.builder.call(target, self.literals(args), keywords, returns, effects)
        return map_leaves(
            lambda x: x.type.data if isinstance(x, SSAValue) and isinstance(x.type, IntType) else x,
            results,
        )

    def effects_of(self, op: Operation, writes: bool) -> list[str]:
        schema, named = op.target._schema, op.bound()
        is_torch = op.target.namespace in ("aten", "prims")
        seeded = torch.Tag.nondeterministic_seeded in op.target.tags and named.get("dropout_p") != 0
        found = {
            # A custom operator may draw random numbers without saying so.
            "random": seeded or not is_torch,
            "collective": not is_torch and any(map(_GROUP.fullmatch, named)),
            "ordered": not (schema.returns or writes),
        }
        return list(dict.fromkeys([*op.effects, *(name for name in found if found[name])]))

    def call(self, op: Operation) -> Any:
        """Stamps what an operator overwrites, and which of its results are views."""
        schema, name = op.target._schema, name_of(op.target)
        written = {x.name for x in schema.arguments if x.alias_info and x.alias_info.is_write}
        if name.removeprefix("aten.") in UPDATING_STATISTICS and op.bound().get("training", True):
            written |= {"running_mean", "running_var"}
        given, given_fakes = (
            list(leaves([a, list(k.values())]))
            for a, k in ((op.args, op.kwargs), (op.fake_args, op.fake_kwargs))
        )
        tensors = [
            pair for pair in zip(given, given_fakes, strict=True) if isinstance(pair[0], Ref)
        ]

        def alias(fake: Any) -> Ref | None:
            if not isinstance(fake, Tensor) or fake.layout != torch.strided:
                return None
            storage = fake.untyped_storage()._cdata
            shared = [pair for pair in tensors if pair[1].untyped_storage()._cdata == storage]
            return self.view(*shared[0], fake) if shared else None

        def marked(argument: str, value: Tree) -> Tree:
            write = argument in written
            return map_leaves(lambda x: Write(x) if write and isinstance(x, Ref) else x, value)

        returns = [x for x in schema.returns if x.alias_info]
        if returns and not written and tensors:  # a view, whether or not the fakes share storage
            return map_leaves(lambda fake: self.view(*tensors[0], fake), op.fake)
        aliases = map_leaves(alias, op.fake)
        for ref in filter(None, leaves(aliases)) if written else ():
            if not any(
                ref.storage is x.storage and ref.layout.same_elements(x.layout) for x, _ in tensors
            ):
                raise Unsupported(f"{op.target} changes the shape of its argument")
        found = iter(list(leaves(aliases)))
        new = map_leaves(lambda fake: None if next(found) else fake, op.fake)
        args = [marked(x.name, value) for x, value in zip(schema.arguments, op.args, strict=False)]
        kwargs = {key: marked(key, value) for key, value in op.kwargs.items()}
        results = iter(
            list(
                leaves(
                    self.invoke(
                        str(op.target), args, kwargs, new, self.effects_of(op, bool(written))
                    )
                )
            )
        )
        return map_leaves(lambda ref: (next(results), ref)[ref is not None], aliases)
