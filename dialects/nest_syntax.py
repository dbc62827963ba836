"""The text form of loop nests."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from xdsl.ir import Data
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from irsched.dialects import scalar
from irsched.dialects.arguments import parse_literal, spell_number
from irsched.dialects.dtypes import BOOL, DType
from irsched.dialects.index import Index, Loop, spell_atom
from irsched.dialects.nest import ATOMICS, Nest, Store
from irsched.dialects.ranges import less
from irsched.dialects.scalar import OPERATIONS, REDUCTIONS, Scalar
from irsched.dialects.types import MAX_RANK, check_product, parse_dtype, parse_index


def print_nests(printer: Printer, nests: Sequence[Nest], buffer: Callable[[int], object]) -> None:
    for nest in nests:
        _print_nest(printer, nest, buffer)


def _print_nest(printer: Printer, nest: Nest, buffer: Callable[[int], object]) -> None:
    names = {value.key: f"v{n}" for n, value in enumerate(nest.values)}
    write = printer.print_string

    def index(x: Index) -> str:
        return x.format(lambda atom: spell_atom(atom, lambda data: names[data.key]))

    def loops(word: str, group: Sequence[Loop]) -> str:
        return " ".join([word, ", ".join(f"{x.name} < {x.extent}" for x in group)]).strip()

    write(f" {loops('for', nest.rows)}")
    write(f" {loops('reduce', nest.columns)} {{" if nest.columns else " {")
    with printer.indented():
        for value in nest.values:
            typed = f" {value.dtype}" if value.op in ("const", "load", "cast") else ""
            write(f"\n{names[value.key]} = {value.op}{typed} ")
            if value.op == "load":
                buffer(value.buffer)
                write(f"[{index(value.address)}]")
            elif value.op == "const":
                write(spell_number(value.number))
            else:
                write(", ".join([*(names[x.key] for x in value.args), *map(index, value.indices)]))
        for store in nest.stores:
            write(f"\nstore {store.atomic} " if store.atomic else "\nstore ")
            buffer(store.buffer)
            write(f"[{index(store.address)}] = {names[store.value.key]}")
    write("\n}")


def parse_nests(parser: AttrParser, buffer: Callable[[], int]) -> tuple[Nest, ...]:
    nests = []
    while parser.parse_optional_keyword("for"):
        nests.append(_NestParser(parser, buffer).nest())
    return tuple(nests)


class _NestParser:
    def __init__(self, parser: AttrParser, buffer: Callable[[], int]) -> None:
        self.parser, self.buffer = parser, buffer
        self.loops: dict[str, Loop] = {}
        self.values: dict[str, Scalar] = {}

    def nest(self) -> Nest:
        parser, at, stores = self.parser, self.parser.pos, []
        rows = self.loop_list(inner=False)
        columns = self.loop_list(inner=True) if parser.parse_optional_keyword("reduce") else []
        if len(self.loops) > MAX_RANK:
            parser.raise_error(f"a nest may have at most {MAX_RANK} loops", at)
        check_product(parser, (loop.extent for loop in self.loops.values()), at)
        parser.parse_punctuation("{", " or a loop such as i0 < 8")
        while not parser.parse_optional_punctuation("}"):
            if parser.parse_optional_keyword("store"):
                atomic = parser.parse_optional_keyword_in(ATOMICS)
                buffer, address = self.buffer(), self.address()
                parser.parse_punctuation("=")
                stores.append(Store(buffer, address, self.value(), atomic))
            else:
                name = parser.expect(parser.parse_optional_identifier, "expected a value or store")
                parser.parse_punctuation("=")
                self.values[name] = self.definition(reduces=bool(columns))
        return Nest(rows, columns, stores)

    def loop_list(self, inner: bool) -> list[Loop]:
        loops, parser = [], self.parser
        while re.fullmatch(r"r[0-9]{1,4}" if inner else r"i[0-9]{1,4}", parser._current_token.text):
            at, name = parser.pos, parser.parse_identifier()
            parser.parse_punctuation("<")
            loops.append(Loop(int(name[1:]), parse_index(parser), inner))
            if less(loops[-1].extent, 0):
                parser.raise_error(f"the extent of {name} cannot be negative", at)
            if loops[-1].name != name or self.loops.setdefault(name, loops[-1]) is not loops[-1]:
                parser.raise_error(f"the loop {name} is repeated or misspelt", at)
            parser.parse_optional_punctuation(",")
        return loops

    def value(self) -> Scalar:
        at, name = self.parser.pos, self.parser.parse_identifier()
        return self.values.get(name) or self.parser.raise_error(f"{name} is not defined", at)

    def index(self) -> Index:
        return parse_index(self.parser, self.atom)

    def atom(self, name: str) -> Index | None:
        if name != "lookup":
            return self.loops[name].index if name in self.loops else None
        with self.parser.in_parens():
            at, value = self.parser.pos, self.value()
            if value.dtype.kind != "int":
                self.parser.raise_error(f"an index must be an integer, not {value.dtype}", at)
            self.parser.parse_punctuation(",")
            return scalar.lookup(value, parse_index(self.parser))

    def address(self) -> Index:
        with self.parser.in_square_brackets():
            return self.index()

    def dtype(self) -> DType:
        at, dtype = self.parser.pos, parse_dtype(self.parser)
        if dtype.kind == "opaque":
            self.parser.raise_error(f"kernels do not compute with {dtype}", at)
        return dtype

    def definition(self, reduces: bool) -> Scalar:
        parser = self.parser
        at, op = parser.pos, parser.parse_identifier()
        match op:
            case "const":
                dtype, number = self.dtype(), parse_literal(parser)
                if not isinstance(number, int | float if dtype.kind == "float" else int):
                    parser.raise_error(f"expected a number of type {dtype}", at)
                return scalar.const(number, dtype)
            case "load":
                dtype = self.dtype()
                return scalar.load(self.buffer(), dtype, self.address())
            case "cast":
                dtype = self.dtype()
                return scalar.cast(self.value(), dtype)
            case "index":
                return scalar.of_index(self.index())
            case "inside":
                index = self.index()
                parser.parse_punctuation(",")
                return scalar.inside(index, parse_index(parser))
        if op != "where" and op not in OPERATIONS:
            parser.raise_error(f"unknown operation {op}", at)
        args = parser.parse_comma_separated_list(parser.Delimiter.NONE, self.value)
        if op == "where":
            if len(args) != 3 or args[0].dtype is not BOOL or args[1].dtype is not args[2].dtype:
                parser.raise_error("where takes an i1 and two values of one type", at)
            return scalar.where(*args)
        operation, dtype = OPERATIONS[op], args[0].dtype
        if len(args) != operation.arity or any(arg.dtype is not dtype for arg in args):
            parser.raise_error(f"{op} takes {operation.arity} of one type", at)
        narrow = dtype.arithmetic is not dtype
        if dtype.kind not in operation.kinds or narrow != (op == "product"):
            parser.raise_error(f"{op} does not take {dtype}: cast it first", at)
        if op in REDUCTIONS and not reduces:
            parser.raise_error(f"{op} needs a loop to reduce over", at)
        return scalar.apply(op, *args)


@irdl_attr_definition
class BodyAttr(Data[tuple[Nest, ...]]):
    name = "irs.body"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> tuple[Nest, ...]:
        def buffer() -> int:
            parser.parse_keyword("operand")
            return parser.parse_integer()

        with parser.in_angle_brackets():
            return parse_nests(parser, buffer)

    def print_parameter(self, printer: Printer) -> None:
        with printer.in_angle_brackets():
            print_nests(printer, self.data, lambda n: printer.print_string(f"operand {n}"))
