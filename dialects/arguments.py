"""An op's arguments as Python would see them: nested lists of operands and literals."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from xdsl.ir import Data, SSAValue
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer
from xdsl.utils.mlir_lexer import MLIRTokenKind

from irsched.dialects.index import Index, Symbol
from irsched.dialects.types import parse_index

# A leaf, or a list or tuple of trees. Leaves are None, numbers, strings, `Index`, and the below.
type Tree = Any


@dataclass(frozen=True)
class Mut:
    """An operand that the op overwrites."""

    value: SSAValue


@dataclass(frozen=True)
class Slot:
    """Stands for an operand where the arguments are stored."""

    index: int
    mut: bool = False


@dataclass(frozen=True)
class TorchName:
    """A dtype, layout or memory format: `torch.<name>`."""

    name: str


@dataclass(frozen=True)
class Device:
    name: str | None = None  # None is the graph's own device


def leaves(tree: Tree) -> Iterator[Any]:
    if isinstance(tree, list | tuple):
        for branch in tree:
            yield from leaves(branch)
    else:
        yield tree


def map_leaves(fn: Callable[[Any], Any], tree: Tree) -> Tree:
    if isinstance(tree, list | tuple):
        return tuple([map_leaves(fn, branch) for branch in tree])
    return fn(tree)


@dataclass(frozen=True)
class Arguments:
    values: tuple[Tree, ...]
    keywords: tuple[str, ...] = ()  # the names of the last values
    returns: Tree = None  # True where the callee returns a result of the op, None elsewhere

    @staticmethod
    def split(
        args: Sequence[Tree], kwargs: Mapping[str, Tree], returns: Tree = None
    ) -> tuple[Arguments, list[SSAValue]]:
        """Takes the operands out."""
        operands: list[SSAValue] = []

        def stored(leaf: Any) -> Any:
            if isinstance(leaf, Mut | SSAValue):
                operands.append(leaf.value if isinstance(leaf, Mut) else leaf)
                return Slot(len(operands) - 1, isinstance(leaf, Mut))
            return leaf.value if isinstance(leaf, Index) and leaf.value is not None else leaf

        values = map_leaves(stored, [*args, *kwargs.values()])
        return Arguments(values, tuple(kwargs), returns), operands

    def join(self, operand: Callable[[Slot], Any]) -> tuple[tuple[Tree, ...], dict[str, Tree]]:
        """Positional and keyword arguments, with the operands put back."""
        values = map_leaves(lambda x: operand(x) if isinstance(x, Slot) else x, self.values)
        first = len(values) - len(self.keywords)
        return values[:first], dict(zip(self.keywords, values[first:], strict=True))

    @cached_property
    def slots(self) -> tuple[Slot, ...]:
        return tuple(leaf for leaf in leaves(self.values) if isinstance(leaf, Slot))

    @cached_property
    def written(self) -> tuple[int, ...]:
        return tuple(slot.index for slot in self.slots if slot.mut)

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset().union(*(x.symbols for x in leaves(self.values) if isinstance(x, Index)))


_WORDS = {"none": None, "true": True, "false": False, "inf": math.inf, "nan": math.nan}


def spell_number(number: float) -> str:
    """As Python does, but with the dot that MLIR's lexer needs."""
    return re.sub(r"^(-?\d+)e", r"\1.0e", repr(number)).lower()


def parse_literal(parser: AttrParser) -> Any:
    if (text := parser.parse_optional_str_literal()) is not None:
        return text
    if word := parser.parse_optional_keyword_in(_WORDS):
        return _WORDS[word]
    start, token = parser.pos, parser._current_token
    if token.kind is MLIRTokenKind.BARE_IDENT and re.fullmatch(r"torch\.\w+", token.text):
        return TorchName(parser.parse_identifier().removeprefix("torch."))
    if parser.parse_optional_keyword("device"):
        if not parser.parse_optional_punctuation("("):
            return Device()
        device = Device(parser.parse_str_literal())
        parser.parse_punctuation(")")
        return device
    if parser.parse_optional_keyword("complex"):
        parts = parser.parse_comma_separated_list(
            parser.Delimiter.PAREN, lambda: parse_literal(parser)
        )
        if len(parts) != 2 or not all(isinstance(part, int | float) for part in parts):
            parser.raise_error("complex takes two numbers", start)
        return complex(*parts)
    sign = -1.0 if parser.parse_optional_punctuation("-") else 1.0
    if parser.parse_optional_keyword("inf"):
        return sign * math.inf
    if parser._current_token.kind is MLIRTokenKind.FLOAT_LIT:
        return sign * parser.parse_float()
    if sign < 0:
        parser._resume_from(start)
    index = parse_index(parser)
    return index if index.value is None else index.value


def print_literal(printer: Printer, leaf: Any) -> None:
    match leaf:
        case str():
            printer.print_string_literal(leaf)
        case Device(name=str(name)):
            with printer.delimited("device(", ")"):
                printer.print_string_literal(name)
        case Device():
            printer.print_string("device")
        case TorchName():
            printer.print_string(f"torch.{leaf.name}")
        case complex():
            printer.print_string(f"complex({spell_number(leaf.real)}, {spell_number(leaf.imag)})")
        case Index():
            printer.print_string(str(leaf))
        case _:
            printer.print_string(spell_number(leaf))


def parse_tree(parser: AttrParser, leaf: Callable[[], Any]) -> Tree:
    square = parser.Delimiter.SQUARE
    items = parser.parse_optional_comma_separated_list(square, lambda: parse_tree(parser, leaf))
    return leaf() if items is None else tuple(items)


def print_tree(printer: Printer, tree: Tree, leaf: Callable[[Any], object]) -> None:
    if isinstance(tree, tuple):
        with printer.in_square_brackets():
            printer.print_list(tree, lambda branch: print_tree(printer, branch, leaf))
    else:
        leaf(tree)


def parse_arguments(
    parser: AttrParser, optional_operand: Callable[[], Any]
) -> tuple[list[Tree], dict[str, Tree]]:
    args: list[Tree] = []
    kwargs: dict[str, Tree] = {}

    def leaf() -> Any:
        operand = optional_operand()
        return parse_literal(parser) if operand is None else operand

    def argument() -> None:
        start, name = parser.pos, parser.parse_optional_identifier()
        if name is not None and parser.parse_optional_punctuation("="):
            if name in kwargs or not name.isidentifier():
                parser.raise_error(f"the keyword {name} is repeated or misspelt", start)
            kwargs[name] = parse_tree(parser, leaf)
            return
        if kwargs:
            parser.raise_error("a positional argument cannot follow a keyword argument", start)
        if name is not None:
            parser._resume_from(start)
        args.append(parse_tree(parser, leaf))

    parser.parse_comma_separated_list(parser.Delimiter.PAREN, argument)
    return args, kwargs


def print_arguments(
    printer: Printer, arguments: Arguments, operand: Callable[[int], object]
) -> None:
    def leaf(x: Any) -> None:
        if isinstance(x, Slot):
            printer.print_string("mut " * x.mut)
            operand(x.index)
        else:
            print_literal(printer, x)

    def argument(pair: tuple[str, Tree]) -> None:
        printer.print_string(pair[0] and f"{pair[0]} = ")
        print_tree(printer, pair[1], leaf)

    names = ("",) * (len(arguments.values) - len(arguments.keywords)) + arguments.keywords
    with printer.in_parens():
        printer.print_list(zip(names, arguments.values, strict=True), argument)


@irdl_attr_definition
class ArgumentsAttr(Data[Arguments]):
    """Spelled out only in MLIR's generic syntax, where `operand 0` names an operand."""

    name = "irs.arguments"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Arguments:
        def slot() -> Slot | None:
            mut = bool(parser.parse_optional_keyword("mut"))
            named = (parser.parse_keyword if mut else parser.parse_optional_keyword)("operand")
            return Slot(parser.parse_integer(allow_boolean=False), mut) if named else None

        with parser.in_angle_brackets():
            args, kwargs = parse_arguments(parser, slot)
            parser.parse_punctuation("->")
            returns = parse_tree(parser, lambda: parse_literal(parser) or None)
            return Arguments.split(args, kwargs, returns)[0]

    def print_parameter(self, printer: Printer) -> None:
        with printer.in_angle_brackets():
            print_arguments(printer, self.data, lambda n: printer.print_string(f"operand {n}"))
            printer.print_string(" -> ")
            print_tree(printer, self.data.returns, lambda leaf: print_literal(printer, leaf))
