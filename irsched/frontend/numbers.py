"""Imports what happens on the host: sizes, numbers read from tensors, and checks on them."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from xdsl.ir import SSAValue

from irsched.dialects.arguments import leaves
from irsched.dialects.index import Index, Symbol
from irsched.dialects.ops import AssertOp, ItemOp
from irsched.dialects.ranges import floordiv, maximum, mod
from irsched.dialects.types import IntType
from irsched.frontend.higher_order import call_opaque
from irsched.frontend.importer import Importer, Operation, handles
from irsched.runtime.operators import ON_NUMBERS

_EXACT: dict[str, Callable[..., Index]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
}
_BY_POSITIVE: dict[str, Callable[..., Index]] = {"floordiv": floordiv, "mod": mod}
_NAMES = {function: name for name, function in ON_NUMBERS.items()}


def _mentioned(importer: Importer, args: Any) -> frozenset[Symbol]:
    found = (
        x.symbols if isinstance(x, Index) else importer.mentions.get(x, ()) for x in leaves(args)
    )
    return frozenset().union(*found)


def _fits_64_bits(index: Index) -> bool:
    """Sums and products may wrap in a kernel and still end right, but a quotient's operand may not.

    Memory bounds modest products of sizes. Any other integer may fill its 64 bits by itself.
    """
    if any(symbol.signed for symbol in index.symbols):
        return [factor for _, factor in index.terms] == [1] and len(index.terms[0][0]) == 1
    return all(abs(factor) < 2 ** (32 // max(1, len(atoms))) for atoms, factor in index.terms)


@handles("python", "*")
def _python(importer: Importer, op: Operation) -> Any:
    if op.target is operator.getitem and isinstance(op.args[0], list | tuple | dict):
        return op.args[0][op.args[1]]
    if (name := _NAMES.get(op.target)) is None:
        return call_opaque(importer, op)
    if all(isinstance(x, Index) or type(x) is int for x in op.args):
        args = list(map(Index.of, op.args))
        if name in _EXACT:
            return _EXACT[name](*args)
        fits = all(map(_fits_64_bits, args))
        if fits and name in _BY_POSITIVE and (args[1].value or 0) > 0:
            return _BY_POSITIVE[name](*args)
        if fits and name in ("sym_max", "sym_min"):
            return maximum(*args) if name == "sym_max" else -maximum(-args[0], -args[1])
    result = importer.invoke(
        f"python.{name}", op.args, {}, op.fake if op.fake is not None else True
    )
    if isinstance(result, SSAValue):
        importer.mentions[result] = _mentioned(importer, op.args)
    return result


@handles("aten", "sym_size size")
def _size(importer: Importer, op: Operation) -> Any:
    shape = op.args[0].layout.shape
    return shape[op.args[1]] if len(op.args) > 1 else shape


@handles("aten", "sym_stride sym_numel sym_storage_offset")
def _traced_size(importer: Importer, op: Operation) -> Any:
    return importer.literals(op.fake)


@handles("aten", "_local_scalar_dense item")
def _item(importer: Importer, op: Operation) -> Any:
    returns = importer.result_type(op.fake if op.fake is not None else 0.0)
    (value,) = importer.builder.step(ItemOp, op.args, returns=returns).fresh
    return value.type.data if isinstance(value.type, IntType) else value


@handles("aten", "_assert_scalar")
def _assert(importer: Importer, op: Operation) -> None:
    condition, message = op.args
    check = importer.builder.step(
        AssertOp, [condition if isinstance(condition, SSAValue) else bool(condition), message]
    )
    for symbol in _mentioned(importer, [condition]):
        importer.builder.assertions.setdefault(symbol, []).append(check.token)


@handles("aten", "_assert_tensor_metadata sym_constrain_range sym_constrain_range_for_size")
def _for_tracing_only(importer: Importer, op: Operation) -> None:
    return None
