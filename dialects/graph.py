"""The graph, and questions about the versions and symbols in it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Self, cast

from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, IntAttr, IntegerAttr, StringAttr
from xdsl.ir import Block, BlockArgument, Operation, OpResult, Region, SSAValue
from xdsl.irdl import IRDLOperation, irdl_op_definition, prop_def, region_def, traits_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import IsolatedFromAbove, IsTerminator

from irsched.dialects.arguments import Arguments, ArgumentsAttr, Tree
from irsched.dialects.index import Integer, Symbol, evaluate
from irsched.dialects.layout import Layout
from irsched.dialects.step import (
    ConstantOp,
    Consumer,
    EmptyOp,
    Step,
    ViewOp,
    name_value,
    version_of,
)
from irsched.dialects.types import TensorType, integers_in, layout_of, parse_type, print_type

FORMAT = 1  # of the text
DEFAULT_HINT = 1024  # the size assumed for a symbol when estimating


@irdl_op_definition
class ReturnOp(Consumer):
    name = "irs.return"
    traits = traits_def(IsTerminator())

    @classmethod
    def of(cls, outputs: Sequence[Tree]) -> Self:
        arguments, values = Arguments.split(outputs, {})
        return cls.create(operands=values, properties={"arguments": ArgumentsAttr(arguments)})

    def check(self) -> None:
        if self.arguments.written or self.arguments.keywords:
            raise self.fail("takes neither mut nor keywords")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        args, kwargs = cls.parse_call(parser)
        return parser.raise_error("irs.return takes no keywords") if kwargs else cls.of(args)

    def print(self, printer: Printer) -> None:
        self.print_call(printer)


@irdl_op_definition
class GraphOp(IRDLOperation):
    """A function. Inputs that it may overwrite overlap no other input."""

    name = "irs.graph"
    sym_name = prop_def(StringAttr)
    writable_inputs = prop_def(ArrayAttr[IntAttr])
    hints = prop_def(DictionaryAttr)  # typical values of symbols, which only steer estimates
    body = region_def("single_block")
    traits = traits_def(IsolatedFromAbove())

    @classmethod
    def of(
        cls, name: str, body: Region, writable: Collection[int] = (), hints: Mapping[str, int] = {}
    ) -> Self:
        graph = cls.create(properties={"sym_name": StringAttr(name)}, regions=[body])
        graph.declare(writable, hints)
        return graph

    def declare(self, writable: Collection[int], hints: Mapping[str, int]) -> None:
        self.writable_inputs = ArrayAttr(map(IntAttr, sorted(writable)))
        self.hints = DictionaryAttr({name: IntAttr(value) for name, value in hints.items()})

    @property
    def block(self) -> Block:
        return self.regions[0].block

    @property
    def inputs(self) -> Sequence[BlockArgument]:
        return self.block.args

    @property
    def writable(self) -> list[BlockArgument]:
        return [self.inputs[index.data] for index in self.writable_inputs]

    @property
    def released(self) -> list[BlockArgument]:
        """The inputs that the caller lets go of, so that their last use frees them."""
        listed = self.attributes.get("released")
        numbers = set(listed.data) if isinstance(listed, ArrayAttr) else set()
        return [x for x in self.inputs if numbers and IntegerAttr(x.index, 64) in numbers]

    def release(self, inputs: Collection[int]) -> None:
        if inputs:
            self.attributes["released"] = ArrayAttr(IntegerAttr(n, 64) for n in sorted(inputs))

    @property
    def steps(self) -> list[Step]:
        return [op for op in self.block.ops if isinstance(op, Step)]

    @property
    def terminator(self) -> ReturnOp:
        return cast(ReturnOp, self.block.last_op)

    def add[Op: Operation](self, op: Op) -> Op:
        """Puts an op before the return."""
        if isinstance(last := self.block.last_op, ReturnOp):
            self.block.insert_op_before(op, last)
        else:
            self.block.add_op(op)
        return op

    def empty(self, layout: Layout, name: str = "") -> SSAValue:
        value = self.add(EmptyOp.create(result_types=[TensorType(layout)])).results[0]
        name_value(value, name)
        return value

    def view(self, version: SSAValue, layout: Layout) -> SSAValue:
        if layout == layout_of(version):
            return version
        view = self.add(ViewOp.create(operands=[version], result_types=[TensorType(layout)]))
        view.results[0].name_hint = version.name_hint and f"{version.name_hint}.v"
        return view.results[0]

    def estimate(self, size: Integer) -> int:
        """The value with every symbol at its hint."""
        if isinstance(size, int) or size.value is not None:
            return size if isinstance(size, int) else size.value or 0
        hints = cast(Mapping[str, IntAttr], self.hints.data)
        return evaluate(size, lambda s: hints[s.name].data if s.name in hints else DEFAULT_HINT)

    def binders(self) -> dict[Symbol, tuple[SSAValue, int]]:
        """Where each symbol first appears alone: the value, and the place in `integers_in`."""
        found: dict[Symbol, tuple[SSAValue, int]] = {}
        steps = [step for step in self.steps if step.RETURNS]
        for value in (*self.inputs, *(value for step in steps for value in step.fresh)):
            for position, integer in enumerate(integers_in(value.type)):
                if integer.value is None and isinstance(integer.atom, Symbol):
                    found.setdefault(integer.atom, (value, position))
        return found

    def late_binders(self) -> dict[Symbol, Step]:
        """The steps that bind symbols. Whatever uses a symbol depends on its binder."""
        owners = {symbol: value.owner for symbol, (value, _) in self.binders().items()}
        return {symbol: owner for symbol, owner in owners.items() if isinstance(owner, Step)}

    def verify_(self) -> None:
        from irsched.dialects.verifier import verify

        verify(self)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        def argument() -> tuple[bool, Parser.Argument]:
            mut = bool(parser.parse_optional_keyword("mut"))
            name = parser.parse_argument(expect_type=False)
            parser.parse_punctuation(":")
            return mut, name.resolve(parse_type(parser))

        def hint() -> tuple[str, int]:
            name = parser.parse_identifier()
            parser.parse_punctuation("=")
            return name, parser.parse_integer(allow_boolean=False)

        name, parens = parser.parse_symbol_name().data, parser.Delimiter.PAREN
        inputs = parser.parse_comma_separated_list(parens, argument)
        hinted = parser.parse_optional_keyword("hints")
        hints = dict(parser.parse_comma_separated_list(parens, hint)) if hinted else {}
        if parser.parse_optional_keyword("format") and (at := parser.pos):
            if (version := parser.parse_integer()) != FORMAT:
                parser.raise_error(f"this irsched reads format {FORMAT}, not {version}", at)
        attributes = parser.parse_optional_attr_dict_with_keyword()
        body = parser.parse_region([argument for _, argument in inputs])
        graph = cls.of(name, body, [n for n, (mut, _) in enumerate(inputs) if mut], hints)
        graph.attributes.update(attributes.data if attributes else {})
        return graph

    def print(self, printer: Printer) -> None:
        writable = set(self.writable)

        def argument(value: BlockArgument) -> None:
            printer.print_string("mut " * (value in writable))
            printer.print_ssa_value(value)
            printer.print_string(": ")
            print_type(printer, value.type)

        printer.print_string(" ")
        printer.print_symbol_name(self.sym_name.data)
        with printer.in_parens():
            printer.print_list(self.inputs, argument)
        if hints := cast(Mapping[str, IntAttr], self.hints.data):
            spelled = ", ".join(f"{name} = {value.data}" for name, value in hints.items())
            printer.print_string(f" hints({spelled})")
        printer.print_string(f" format {FORMAT}")
        printer.print_op_attributes(self.attributes, print_keyword=True)
        printer.print_string(" ")
        printer.print_region(self.body, print_entry_block_args=False)


def uses_of(version: SSAValue) -> Iterator[tuple[Consumer, int]]:
    """Each operand that is the version or a view of it."""
    pending = [version]
    while pending:
        for use in pending.pop().uses:
            if isinstance(use.operation, ViewOp):
                pending.append(use.operation.results[0])
            else:
                yield cast(Consumer, use.operation), use.index


def users_of(version: SSAValue) -> list[Step]:
    return list({op: None for op, _ in uses_of(version) if isinstance(op, Step)})


def overwriter_of(version: SSAValue) -> Step | None:
    writers = (op for op, slot in uses_of(version) if slot in op.arguments.written)
    return cast(Step | None, next(writers, None))


def readers_of(version: SSAValue) -> list[Step]:
    """The users of a version other than its overwriter."""
    overwriter = overwriter_of(version)
    return [step for step in users_of(version) if step is not overwriter]


def is_returned(version: SSAValue) -> bool:
    return any(isinstance(op, ReturnOp) for op, _ in uses_of(version))


def producer_of(value: SSAValue) -> Step | None:
    owner = version_of(value).owner
    return owner if isinstance(owner, Step) else None


def previous_version(version: SSAValue) -> SSAValue | None:
    if isinstance(version, OpResult) and isinstance(version.op, Step):
        earlier = version.op.inherits_from()
        return earlier[version.index] if version.index < len(earlier) else None
    return None


def is_lent(storage: SSAValue) -> bool:
    """Whether the first version of a storage is not the program's to reuse."""
    return isinstance(storage.owner, Block | ConstantOp)


class Storages(dict[SSAValue, SSAValue]):
    """Maps a value to the first version of its storage, and remembers the way."""

    def __missing__(self, value: SSAValue) -> SSAValue:
        path = [value, version_of(value)]
        while path[-1] not in self and (earlier := previous_version(path[-1])):
            path.append(earlier)
        first = self.get(path[-1], path[-1])
        self.update(dict.fromkeys(path, first))
        return first
