"""The types of values, and their short spelling inside the dialect's ops."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable

from xdsl.ir import Attribute, Data, ParametrizedAttribute, SSAValue, TypeAttribute
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from irsched.dialects.dtypes import DTYPES, DType
from irsched.dialects.index import ZERO, Index, Symbol, Window, symbol
from irsched.dialects.layout import Layout, contiguous_strides
from irsched.dialects.ranges import CONSTRUCTORS, less

MAX_TERMS, MAX_RANK, INTEGER_BITS = 4096, 64, 64
SYMBOL_NAME = re.compile(r"[suz][0-9]+")

# Parses the rest of an atom that starts with the given name, if it knows the name.
type AtomParser = Callable[[str], Index | None]


def check_product(parser: AttrParser, factors: Iterable[Index], at: int) -> None:
    """Call it before multiplying out, which could take for ever."""
    if math.prod(max(1, len(factor.terms)) for factor in factors) > MAX_TERMS:
        parser.raise_error(f"a product may have at most {MAX_TERMS} terms", at)


def parse_index(parser: AttrParser, other_atom: AtomParser | None = None) -> Index:
    """With `other_atom`, it is part of a kernel's iteration, and may have windows."""

    def factor() -> Index:
        at = parser.pos
        if parser.parse_optional_punctuation("-"):
            return -factor()
        if (number := parser.parse_optional_integer(allow_boolean=False)) is not None:
            return Index.of(number)
        if parser.parse_optional_punctuation("("):
            inner = expression()
            parser.parse_punctuation(")")
            return inner
        name = parser.expect(parser.parse_optional_identifier, "expected an integer expression")
        if name in CONSTRUCTORS and (other_atom or name != Window.name):
            operands = parser.parse_comma_separated_list(parser.Delimiter.PAREN, expression)
            if len(operands) != 2 or (name != "max" and less(operands[1], 0)):
                parser.raise_error(f"{name} takes two operands, and no negative divisor", at)
            return CONSTRUCTORS[name](*operands)
        if SYMBOL_NAME.fullmatch(name):
            return symbol(name)
        return (other_atom and other_atom(name)) or parser.raise_error(
            f"unknown name {name}: symbols are spelled like s0, u0 or z0", at
        )

    def term() -> Index:
        at, value = parser.pos, factor()
        while parser.parse_optional_punctuation("*"):
            check_product(parser, [value, other := factor()], at)
            value *= other
        if any(number.bit_length() > INTEGER_BITS for _, number in value.terms):
            parser.raise_error(f"an integer may have at most {INTEGER_BITS} bits", at)
        return value

    def expression() -> Index:
        value = term()
        while True:
            if parser.parse_optional_punctuation("+"):
                value += term()
            elif parser.parse_optional_punctuation("-"):
                value -= term()
            else:
                return value

    return expression()


def parse_dtype(parser: AttrParser) -> DType:
    name = parser.parse_optional_keyword_in(DTYPES)
    return DTYPES[name or parser.raise_error(f"expected a dtype: one of {', '.join(DTYPES)}")]


def parse_layout(parser: AttrParser) -> Layout:
    def indices() -> tuple[Index, ...]:
        square = parser.Delimiter.SQUARE
        return tuple(parser.parse_comma_separated_list(square, lambda: parse_index(parser)))

    at, dtype, shape = parser.pos, parse_dtype(parser), indices()
    if len(shape) > MAX_RANK:
        parser.raise_error(f"a tensor may have at most {MAX_RANK} dimensions", at)
    check_product(parser, shape, at)
    strides = indices() if parser.parse_optional_keyword("strides") else contiguous_strides(shape)
    offset = parse_index(parser) if parser.parse_optional_keyword("offset") else ZERO
    device = parser.parse_str_literal() if parser.parse_optional_keyword("on") else None
    if len(strides) != len(shape):
        parser.raise_error(f"{len(shape)} sizes need as many strides, not {len(strides)}", at)
    if any(less(x, 0) for x in (*shape, *strides, offset)):
        parser.raise_error("sizes, strides and offsets cannot be negative", at)
    return Layout(dtype, shape, strides, offset, device)


def print_layout(printer: Printer, layout: Layout) -> None:
    printer.print_string(str(layout))
    if layout.device:
        printer.print_string(" on ")
        printer.print_string_literal(layout.device)


@irdl_attr_definition
class TensorType(Data[Layout], TypeAttribute):
    name = "irs.tensor"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Layout:
        with parser.in_angle_brackets():
            return parse_layout(parser)

    def print_parameter(self, printer: Printer) -> None:
        with printer.in_angle_brackets():
            print_layout(printer, self.data)


@irdl_attr_definition
class FutureType(Data[tuple[Layout, ...]], TypeAttribute):
    """The storage versions that a collective is producing."""

    name = "irs.future"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> tuple[Layout, ...]:
        angle = parser.Delimiter.ANGLE
        return tuple(parser.parse_comma_separated_list(angle, lambda: parse_layout(parser)))

    def print_parameter(self, printer: Printer) -> None:
        with printer.in_angle_brackets():
            printer.print_list(self.data, lambda layout: print_layout(printer, layout))


@irdl_attr_definition
class IntType(Data[Index], TypeAttribute):
    """An integer. Index expressions refer to it by its symbol."""

    name = "irs.int"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Index:
        with parser.in_angle_brackets():
            return parse_index(parser)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.data}>")


@irdl_attr_definition
class ObjectType(ParametrizedAttribute, TypeAttribute):
    """A Python value that the compiler only hands on: a float, a generator, a device mesh."""

    name = "irs.object"


@irdl_attr_definition
class TokenType(ParametrizedAttribute, TypeAttribute):
    name = "irs.token"


OBJECT, TOKEN = ObjectType(), TokenType()


def is_tensor(value: SSAValue) -> bool:
    return isinstance(value.type, TensorType)


def layout_of(value: SSAValue) -> Layout:
    assert isinstance(value.type, TensorType)
    return value.type.data


def symbols_in(type: Attribute) -> frozenset[Symbol]:
    return type.data.symbols if isinstance(type, TensorType | IntType) else frozenset()


def integers_in(type: Attribute) -> tuple[Index, ...]:
    """What can be read off a value at run time: an integer, or sizes and then strides."""
    if isinstance(type, TensorType):
        return type.data.shape + type.data.strides
    return (type.data,) if isinstance(type, IntType) else ()


def parse_type(parser: AttrParser) -> Attribute:
    if parser.parse_optional_keyword("object"):
        return OBJECT
    if parser.parse_optional_keyword("int"):
        return IntType(IntType.parse_parameter(parser))
    return TensorType(parse_layout(parser))


def print_type(printer: Printer, type: Attribute) -> None:
    if isinstance(type, TensorType):
        print_layout(printer, type.data)
    else:
        printer.print_string(f"int<{type.data}>" if isinstance(type, IntType) else "object")
