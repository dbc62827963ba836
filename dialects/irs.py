"""The `irs` dialect, and its text."""

from __future__ import annotations

import re
from bisect import bisect_right
from io import StringIO
from typing import cast

from xdsl.context import Context
from xdsl.dialects.builtin import Builtin, FileLineColLoc, IntAttr, ModuleOp, StringAttr
from xdsl.ir import AttributeInvT, Dialect, Operation, SSAValue
from xdsl.irdl import IRDLOperation
from xdsl.parser import Parser, UnresolvedOperand
from xdsl.printer import Printer
from xdsl.utils.exceptions import DiagnosticException, MultipleSpansParseError, ParseError
from xdsl.utils.mlir_lexer import MLIRTokenKind

from irsched.dialects import collectives, ops, step, types
from irsched.dialects.arguments import ArgumentsAttr
from irsched.dialects.errors import IRError, place, suggestion
from irsched.dialects.graph import GraphOp, ReturnOp
from irsched.dialects.nest_syntax import BodyAttr
from irsched.dialects.verifier import MAX_NESTING, check_limits, verify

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

_SCREENED = re.compile(
    r"//.*|(?P<open>[(\[{])|(?P<close>[)\]}])|"
    r'"(?:[^"\\\n\v\f]|\\["nt\\]|\\[0-9A-Fa-f]{2})*+(?P<quote>"?)'
)


def context() -> Context:
    loaded = Context()
    loaded.load_dialect(Builtin)
    loaded.load_dialect(IRS)
    return loaded


def source_location(file: str, line: int, column: int = 0) -> FileLineColLoc:
    return FileLineColLoc(StringAttr(file), IntAttr(line), IntAttr(column))


class _Parser(Parser):
    """Gives every error a place, and an op without a location its place in the text."""

    def __init__(self, text: str, file: str, first_line: int) -> None:
        self.text, self.file, self.first_line = text, file, first_line
        self.line_starts = [0, *(match.end() for match in re.finditer("\n", text))]
        self.early_uses: dict[str, int] = {}

    def location_at(self, position: int) -> FileLineColLoc:
        line = bisect_right(self.line_starts, position) - 1
        column = position - self.line_starts[line] + 1
        return source_location(self.file, line + self.first_line, column)

    def error(self, message: str, position: int) -> IRError:
        return IRError(message, place(self.location_at(position)))

    def screen(self) -> None:
        """Refuses what xDSL copes badly with: an open string takes its lexer exponential time."""
        depth = 0
        for found in _SCREENED.finditer(self.text):
            depth += bool(found["open"]) - bool(found["close"])
            if depth > MAX_NESTING:
                raise self.error(f"brackets nest deeper than {MAX_NESTING}", found.start())
            if found["quote"] == "":
                raise self.error("this string is not closed, or has a bad escape", found.start())

    def parse(self) -> ModuleOp:
        self.screen()
        try:
            super().__init__(context(), self.text, self.file)
            if self._current_token.kind is MLIRTokenKind.EOF:
                return ModuleOp([])
            return self.parse_module()
        except IRError:
            raise
        except ParseError as error:
            span = error.span
            if isinstance(error, MultipleSpansParseError) and error.refs:
                span = error.refs[-1][0]
            raise self.error(error.msg, span.start) from None
        except RecursionError:
            raise self.error("this is nested too deeply to read", self.pos) from None
        except (DiagnosticException, ValueError, OverflowError, NotImplementedError) as error:
            # Raised by xDSL for numbers and builtin attributes that it cannot represent.
            raise self.error(_first_line(error), self.pos) from None

    def parse_operation(self) -> Operation:
        position, op = self.pos, super().parse_operation()
        if not isinstance(op.location, FileLineColLoc):
            op.location = self.location_at(position)
        if isinstance(op, GraphOp):
            for name in self.forward_ssa_references:
                raise self.error(f"%{name} is not defined", self.early_uses[name])
        return op

    def _get_op_by_name(self, name: str) -> type[Operation]:
        try:
            return super()._get_op_by_name(name)
        except ParseError:
            nearest = suggestion(name, (op.name for op in IRS.operations))
            at = max(0, self.text.rfind(name, 0, self.pos))
            raise self.error(f"unknown op {name}.{nearest}", at) from None

    def _parse_generic_operation(self, op_type: type[Operation]) -> Operation:
        # Such an op may lack what the ops after it, and the verifier, take for granted.
        position, op = self.pos, super()._parse_generic_operation(op_type)
        try:
            cast(IRDLOperation, op).get_irdl_definition().verify(op)
        except DiagnosticException as error:
            raise self.error(f"{op.name} is malformed: {_first_line(error)}", position) from None
        return op

    def resolve_operand(
        self, operand: UnresolvedOperand, type: AttributeInvT
    ) -> SSAValue[AttributeInvT]:
        # A token may be used early, so that the verifier can name both ends of the edge.
        if (name := operand.operand_name) not in self.ssa_values:
            if type != types.TOKEN:
                self.raise_error(f"%{name} is not defined before this use", operand.span)
            self.early_uses.setdefault(name, operand.span.start)
        return super().resolve_operand(operand, type)

    def parse_optional_str_literal(self) -> str | None:
        # xDSL takes a string with both escapes and accents for bytes.
        if (raw := self.parse_optional_bytes_literal()) is not None:
            return raw.decode(errors="replace")
        return super().parse_optional_str_literal()


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or "cannot read this"


def graphs_in(module: ModuleOp) -> list[GraphOp]:
    return [op for op in module.ops if isinstance(op, GraphOp)]


def parse(text: str, file: str = "<text>", first_line: int = 1) -> ModuleOp:
    """Reads and verifies graphs, of which there is at least one. Raises `IRError`."""
    parser = _Parser(text.removeprefix("\ufeff"), file, first_line)
    module = parser.parse()
    if len(module.body.blocks) != 1 or not module.ops:
        raise parser.error("there is no irs.graph here", 0)
    for op in module.ops:
        if not isinstance(op, GraphOp):
            raise IRError(f"expected irs.graph, not {op.name}", place(op.location))
        verify(op)
        check_limits(op)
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
        escaped = re.sub(r'["\\]', r"\\\g<0>", string)
        escaped = re.sub(r"[\x00-\x1f\x7f]", lambda found: f"\\{ord(found[0]):02X}", escaped)
        self.print_string(f'"{escaped}"')


def to_text(*graphs: GraphOp, own_file: str | None = None, generic: bool = False) -> str:
    """Locations in `own_file`, the file that the graphs were read from, are left out."""
    printer = _Printer(stream := StringIO(), print_generic_format=generic)
    printer.own_file = own_file
    for graph in graphs:
        printer.print_op(graph)
        printer.print_string("\n")
    return stream.getvalue()
