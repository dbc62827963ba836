"""What all ops that execute have in common, and the ops that only name storage.

A *version* is the whole of one storage at one time. A step that overwrites a version, through any
of its views, yields the next version as a result.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self, cast

from xdsl.dialects.builtin import LocationAttr, StringAttr
from xdsl.ir import Attribute, OpResult, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer

from irsched.dialects.arguments import (
    Arguments,
    ArgumentsAttr,
    Mut,
    Tree,
    leaves,
    map_leaves,
    parse_arguments,
    parse_literal,
    parse_tree,
    print_arguments,
    print_literal,
    print_tree,
)
from irsched.dialects.errors import IRError, place
from irsched.dialects.index import Symbol
from irsched.dialects.layout import Layout
from irsched.dialects.types import (
    TOKEN,
    TensorType,
    is_tensor,
    layout_of,
    parse_layout,
    parse_type,
    print_layout,
    print_type,
    symbols_in,
)


def parse_optional_value(parser: Parser) -> SSAValue | None:
    """An operand whose type is not spelled, so it must be defined already."""
    if (operand := parser.parse_optional_unresolved_operand()) is None:
        return None
    values = parser.ssa_values.get(operand.operand_name, ())
    if operand.index >= len(values):
        parser.raise_error(f"{operand.span.text} is not defined before this use", operand.span)
    return values[operand.index]


def parse_value(parser: Parser) -> SSAValue:
    return parser.expect(lambda: parse_optional_value(parser), "expected a value such as %x")


@irdl_op_definition
class ViewOp(IRDLOperation):
    """Other elements of the same version. The layout counts from the start of the storage."""

    name = "irs.view"
    source = operand_def(TensorType)
    result = result_def(TensorType)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        source = parse_value(parser)
        parser.parse_punctuation("->")
        return cls.create(operands=[source], result_types=[TensorType(parse_layout(parser))])

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_ssa_value(self.source)
        printer.print_string(" -> ")
        print_layout(printer, layout_of(self.result))


@irdl_op_definition
class EmptyOp(IRDLOperation):
    """The first version of a new storage. It is allocated when a step first needs it."""

    name = "irs.empty"
    result = result_def(TensorType)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        parser.parse_punctuation("->")
        return cls.create(result_types=[TensorType(parse_layout(parser))])

    def print(self, printer: Printer) -> None:
        printer.print_string(" -> ")
        print_layout(printer, layout_of(self.result))


@irdl_op_definition
class ConstantOp(IRDLOperation):
    """A contiguous tensor that is made once, when the program loads, and never overwritten."""

    name = "irs.constant"
    elements = prop_def(ArgumentsAttr)
    result = result_def(TensorType)

    @classmethod
    def of(cls, elements: Sequence[Any], layout: Layout) -> Self:
        properties = {"elements": ArgumentsAttr(Arguments(tuple(elements)))}
        return cls.create(properties=properties, result_types=[TensorType(layout)])

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        square = parser.Delimiter.SQUARE
        elements = parser.parse_comma_separated_list(square, lambda: parse_literal(parser))
        parser.parse_punctuation("->")
        return cls.of(elements, parse_layout(parser))

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        print_tree(printer, self.elements.data.values, lambda x: print_literal(printer, x))
        printer.print_string(" -> ")
        print_layout(printer, layout_of(self.result))


def version_of(value: SSAValue) -> SSAValue:
    """The version that a value is a view of. Any other value is its own."""
    while isinstance(owner := value.owner, ViewOp):
        value = owner.operands[0]
    return value


def name_value(value: SSAValue, name: str) -> None:
    value.name_hint = SSAValue.extract_valid_name_hint(name)


class Consumer(IRDLOperation):
    """An op with arguments. Its operands are the values among them, and then tokens."""

    all_operands = var_operand_def()
    stored_arguments = prop_def(ArgumentsAttr, prop_name="arguments")

    @property
    def arguments(self) -> Arguments:
        return cast(ArgumentsAttr, self.properties["arguments"]).data

    @property
    def values(self) -> Sequence[SSAValue]:
        return self._operands[: len(self.arguments.slots)]

    def spelled(self, mark: bool = False) -> tuple[tuple[Tree, ...], dict[str, Tree]]:
        """Positional and keyword arguments; with `mark`, the overwritten ones inside `Mut`."""
        values = self._operands
        return self.arguments.join(
            lambda slot: Mut(values[slot.index]) if mark and slot.mut else values[slot.index]
        )

    @property
    def symbols(self) -> frozenset[Symbol]:
        types = [x.type for value in self.values for x in (value, version_of(value))]
        return self.arguments.symbols.union(*map(symbols_in, [*types, *self.result_types]))

    def describe(self) -> str:
        return self.name

    def fail(self, problem: str) -> IRError:
        return IRError(f"{self.describe()} {problem}", place(self.location))

    def check(self) -> None:
        """Raises if the op is malformed in itself."""

    @staticmethod
    def parse_call(parser: Parser) -> tuple[list[Tree], dict[str, Tree]]:
        def operand() -> SSAValue | Mut | None:
            at = parser.pos
            if not parser.parse_optional_keyword("mut"):
                return parse_optional_value(parser)
            if not is_tensor(value := parse_value(parser)):
                parser.raise_error("only a tensor can be overwritten", at)
            return Mut(value)

        return parse_arguments(parser, operand)

    def print_operand(self, printer: Printer, index: int) -> None:
        printer.print_ssa_value(self._operands[index])

    def print_call(self, printer: Printer) -> None:
        print_arguments(printer, self.arguments, lambda n: self.print_operand(printer, n))


class Step(Consumer):
    """An op that executes. Its results are next versions, then new values, then its token."""

    all_results = var_result_def()
    stored_target = opt_prop_def(StringAttr, prop_name="target")
    RETURNS: ClassVar[bool] = False  # whether it may give new values

    @classmethod
    def of(
        cls,
        args: Sequence[Tree] = (),
        kwargs: Mapping[str, Tree] = {},
        *,
        target: str = "",
        returns: Tree = None,
        after: Iterable[SSAValue] = (),
        attributes: Mapping[str, Attribute] = {},
        properties: Mapping[str, Attribute] = {},
        location: LocationAttr | None = None,
    ) -> Self:
        """`returns` holds the type of each new value, and None for what is dropped."""
        shape = map_leaves(lambda leaf: leaf and True, returns)
        arguments, values = Arguments.split(args, kwargs, shape)
        old = dict.fromkeys(version_of(values[index]) for index in arguments.written)
        named = {"target": StringAttr(target)} if target else {}
        return cls.create(
            operands=[*values, *dict.fromkeys(after)],
            result_types=[
                *cls.version_types(list(old), values),
                *filter(None, leaves(returns)),
                TOKEN,
            ],
            properties={"arguments": ArgumentsAttr(arguments), **named, **properties},
            attributes=attributes,
            location=location,
        )

    @classmethod
    def version_types(cls, old: Sequence[SSAValue], values: Sequence[SSAValue]) -> list[Attribute]:
        return [version.type for version in old]

    @property
    def target(self) -> str:
        target = self.properties.get("target")
        return cast(StringAttr, target).data if target else ""

    @property
    def token(self) -> OpResult:
        return self.results[-1]

    @property
    def after(self) -> Sequence[SSAValue]:
        return self._operands[len(self.arguments.slots) :]

    def set_after(self, tokens: Iterable[SSAValue]) -> None:
        kept = tuple(token for token in dict.fromkeys(tokens) if token is not self.token)
        if kept != self.after:
            self.set_operands([*self.values, *kept])

    def follow(self, tokens: Iterable[SSAValue]) -> None:
        self.set_after([*self.after, *tokens])

    @property
    def written(self) -> list[SSAValue]:
        return [self._operands[index] for index in self.arguments.written]

    @property
    def overwritten(self) -> list[SSAValue]:
        """The versions that it ends."""
        return list(dict.fromkeys(map(version_of, self.written)))

    @property
    def finisher(self) -> Step:
        """The step at which it stops reading and writing."""
        return self

    @property
    def next_versions(self) -> dict[SSAValue, SSAValue]:
        old = self.overwritten
        return dict(zip(old, self.finisher.results, strict=False)) if old else {}

    @property
    def fresh(self) -> Sequence[OpResult]:
        """The new values, with storage of their own."""
        number = sum(map(bool, leaves(self.arguments.returns)))
        return self.results[-1 - number : -1]

    @property
    def chains(self) -> tuple[str, ...]:
        """The names of the chains of effects in which it keeps its place."""
        return ()

    @property
    def label(self) -> str:
        """What the user would call it."""
        return self.token.name_hint.removesuffix(".t")

    def set_label(self, label: str) -> None:
        """Names the token and the new values. A version keeps the name of its storage."""
        name_value(self.token, label)
        label = self.token.name_hint or "step"
        for result in self.results[:-1]:
            name_value(result, label)
        for result, old in zip(self.results, self.inherits_from(), strict=False):
            result.name_hint = old.name_hint or label
        self.token.name_hint = f"{label}.t"

    def inherits_from(self) -> list[SSAValue]:
        """The version before each of the leading results."""
        return self.overwritten

    def describe(self) -> str:
        target = f' "{self.target}"' if self.target else ""
        token = self.results and self.token.name_hint
        return self.name + target + (f" (%{token})" if token else "")

    def describe_at(self) -> str:
        at = place(self.location)
        return f"{self.describe()} at {at}" if at else self.describe()

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        def returned() -> Attribute | None:
            return None if parser.parse_optional_keyword("_") else parse_type(parser)

        def token() -> SSAValue:
            return parser.resolve_operand(parser.parse_unresolved_operand(), TOKEN)

        target = parser.parse_optional_str_literal() or ""
        args, kwargs = cls.parse_call(parser)
        returns = parse_tree(parser, returned) if parser.parse_optional_punctuation("->") else None
        after: list[SSAValue] = []
        for word in ("follows", "after"):
            if parser.parse_optional_keyword(word):
                after += parser.parse_comma_separated_list(parser.Delimiter.PAREN, token)
        attributes = parser.parse_optional_attr_dict()
        step = cls.of(args, kwargs, target=target, returns=returns, after=after)
        step.attributes.update(attributes)
        return step

    def print(self, printer: Printer) -> None:
        if self.target:
            printer.print_string(" ")
            printer.print_string_literal(self.target)
        self.print_call(printer)
        if self.arguments.returns is not None:
            types = (value.type for value in self.fresh)
            printer.print_string(" -> ")
            print_tree(
                printer,
                self.arguments.returns,
                lambda kept: (
                    print_type(printer, next(types)) if kept else printer.print_string("_")
                ),
            )
        chains = set(self.chains)
        follows = [t for t in self.after if chains.intersection(getattr(t.owner, "chains", ()))]
        after = [token for token in self.after if token not in follows]
        for word, tokens in ((" follows", follows), (" after", after)):
            if tokens:
                printer.print_string(word)
                printer.print_operands(tokens)
        printer.print_op_attributes(self.attributes)
