"""The `irs` dialect, and its text."""

from __future__ import annotations

import re
from bisect import bisect_right
from io import StringIO

from xdsl.context import Context
from xdsl.dialects.builtin import Builtin, FileLineColLoc, IntAttr, ModuleOp, StringAttr
from xdsl.ir import Dialect, Operation
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import DiagnosticException, MultipleSpansParseError, ParseError

from irsched.dialects import collectives, ops, step, types
from irsched.dialects.arguments import ArgumentsAttr
from irsched.dialects.errors import IRError, place
from irsched.dialects.graph import GraphOp, ReturnOp
from irsched.dialects.nest_syntax import BodyAttr
from irsched.dialects.verifier import verify

IRS = Dialect(
    "irs",
    [
        GraphOp,
        ReturnOp,
        step.ViewOp,
        step.EmptyOp,
        step.ConstantOp,
        ops.CallOp,
        ops.KernelOp,
        ops.MutateOp,
        ops.ControlDepsOp,
        ops.ItemOp,
        ops.AssertOp,
        ops.FreeOp,
        collectives.AllReduceOp,
        collectives.AllGatherOp,
        collectives.ReduceScatterOp,
        collectives.AllToAllOp,
        collectives.BroadcastOp,
        collectives.SendOp,
        collectives.RecvOp,
        collectives.WaitOp,
    ],
    [
        types.TensorType,
        types.FutureType,
        types.IntType,
        types.ObjectType,
        types.TokenType,
        ArgumentsAttr,
        BodyAttr,
    ],
)


def context() -> Context:
    loaded = Context()
    loaded.load_dialect(Builtin)
    loaded.load_dialect(IRS)
    return loaded


def source_location(file: str, line: int, column: int = 0) -> FileLineColLoc:
    return FileLineColLoc(StringAttr(file), IntAttr(line), IntAttr(column))


class _Parser(Parser):
    """Gives an op without a location its place in the text."""

    def __init__(self, text: str, file: str, first_line: int) -> None:
        self.file, self.first_line = file, first_line
        self.line_starts = [0, *(match.end() for match in re.finditer("\n", text))]

    def location_at(self, position: int) -> FileLineColLoc:
        line = bisect_right(self.line_starts, position) - 1
        column = position - self.line_starts[line] + 1
        return source_location(self.file, line + self.first_line, column)

    def parse(self, text: str) -> ModuleOp:
        super().__init__(context(), text, self.file)
        return self.parse_module()

    def parse_operation(self) -> Operation:
        position, op = self.pos, super().parse_operation()
        if not isinstance(op.location, FileLineColLoc):
            op.location = self.location_at(position)
        return op

    def parse_optional_str_literal(self) -> str | None:
        # xDSL takes a string with both escapes and accents for bytes.
        if (raw := self.parse_optional_bytes_literal()) is not None:
            return raw.decode(errors="replace")
        return super().parse_optional_str_literal()


def graphs_in(module: ModuleOp) -> list[GraphOp]:
    return [op for op in module.ops if isinstance(op, GraphOp)]


def parse(text: str, file: str = "<text>", first_line: int = 1) -> ModuleOp:
    """Reads and verifies graphs. Raises `IRError`."""
    text = text.removeprefix("\ufeff")
    parser = _Parser(text, file, first_line)
    try:
        module = parser.parse(text)
        for op in module.ops:
            if not isinstance(op, GraphOp):
                raise IRError(f"expected irs.graph, not {op.name}", place(op.location))
            for inner in op.walk():
                # Ops in the generic syntax may lack what the verifier takes for granted.
                type(inner).get_irdl_definition().verify(inner)  # type: ignore[attr-defined]
            verify(op)
    except IRError:
        raise
    except ParseError as error:
        span = error.span
        if isinstance(error, MultipleSpansParseError) and error.refs:
            span = error.refs[-1][0]
        raise IRError(error.msg, place(parser.location_at(span.start))) from None
    except DiagnosticException as error:
        raise IRError(str(error).strip().splitlines()[0], file) from None
    except RecursionError:
        at = place(parser.location_at(parser.pos))
        raise IRError("this is nested too deeply to read", at) from None
    return module


class _Printer(Printer):
    own_file: str | None = None

    def print_op(self, op: Operation) -> None:
        outer, location = self.print_debuginfo, op.location
        known = isinstance(location, FileLineColLoc) and location.filename.data != self.own_file
        self.print_debuginfo = known
        super().print_op(op)
        self.print_debuginfo = outer

    def print_string_literal(self, string: str) -> None:
        escaped = re.sub(r'[\x00-\x1f"\\\x7f]', lambda found: f"\\{ord(found[0]):02X}", string)
        self.print_string(f'"{escaped}"')


def to_text(*graphs: GraphOp, own_file: str | None = None, generic: bool = False) -> str:
    """Locations in `own_file`, the file that the graphs were read from, are left out."""
    printer = _Printer(stream := StringIO(), print_generic_format=generic)
    printer.own_file = own_file
    for graph in graphs:
        printer.print_op(graph)
        printer.print_string("\n")
    return stream.getvalue()
