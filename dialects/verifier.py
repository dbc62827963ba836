"""The rules under which every topological order of a graph computes the same result.

1. A version has at most one overwriter.
2. The overwriter lists the token of every other reader of that version.
3. A collective reads and writes until its wait, so it is the wait's token that must be listed.
4. A future has exactly one wait.
5. What is overwritten is writable and does not overlap itself, and its old version is not returned.
6. Collectives form one chain. So do random calls, and calls with other effects.

Besides, values and symbols are defined before their use, so there is no cycle, and no step races
with itself.
"""

from __future__ import annotations

from collections.abc import Container
from itertools import combinations
from typing import cast

from xdsl.dialects.builtin import IntAttr
from xdsl.ir import Operation, SSAValue

from irsched.dialects.addresses import count
from irsched.dialects.arguments import leaves
from irsched.dialects.collectives import Collective, WaitOp
from irsched.dialects.errors import IRError, place
from irsched.dialects.graph import (
    GraphOp,
    ReturnOp,
    Storages,
    is_lent,
    is_returned,
    users_of,
)
from irsched.dialects.index import ZERO, Index, Loop, Symbol
from irsched.dialects.ops import FreeOp, KernelOp, MutateOp, passed_by_value
from irsched.dialects.races import find_race
from irsched.dialects.ranges import bounds, less
from irsched.dialects.step import ConstantOp, Consumer, EmptyOp, Step, ViewOp, version_of
from irsched.dialects.types import (
    SYMBOL_NAME,
    TOKEN,
    FutureType,
    IntType,
    ObjectType,
    TensorType,
    is_tensor,
    layout_of,
    symbols_in,
)

MAX_NESTING = 32  # of brackets, and of views of views
SIZE_BITS = 52  # leaves room to add up the sizes of many tensors in 64 bits
_VALUE_TYPES = (TensorType, IntType, ObjectType)
_NUMBERS: dict[str, tuple[type, ...]] = {
    "bool": (int,),
    "int": (int,),
    "float": (int, float),
    "opaque": (int, float, complex),
}


def verify(graph: GraphOp) -> None:
    """Raises `IRError` for the first rule that is broken."""
    _check_structure(graph)
    _check_symbols(graph)
    steps = graph.steps
    for step in steps:
        if isinstance(step, Collective):
            _check_waited_once(step, steps)
    storages, writable = Storages(), set(graph.writable)
    overwriters: dict[SSAValue, Step] = {}
    for step in steps:
        for version in step.overwritten:
            if (first := overwriters.setdefault(version, step)) is not step:
                raise step.fail(
                    f"overwrites {_name(version)}, which {first.describe_at()} overwrites too: "
                    "a version has at most one overwriter"
                )
    for version, step in overwriters.items():
        _check_writable(step, version, storages[version], writable)
        _check_readers_come_first(step, version)
    for step in steps:
        _check_no_race(step)
    _check_chains(steps)


def check_limits(graph: GraphOp) -> None:
    """Raises for what no real program reaches, and the passes therefore do not expect."""
    depths: dict[SSAValue, int] = {}
    for op in (graph, *graph.block.ops):
        if isinstance(op, ViewOp):
            depths[op.result] = depths.get(op.source, 0) + 1
            if depths[op.result] > MAX_NESTING:
                raise _fail(op, f"ends a chain of more than {MAX_NESTING} views")
        layouts = map(layout_of, filter(is_tensor, graph.inputs if op is graph else op.results))
        sizes = [size for x in layouts for size in (x.numel, x.span, *x.shape)]
        sizes += [count(nest.loops) for nest in op.nests] if isinstance(op, KernelOp) else []
        if any(graph.estimate(size).bit_length() > SIZE_BITS for size in sizes):
            raise _fail(op, f"has a size beyond the limit of 2^{SIZE_BITS} elements")


def _name(value: SSAValue) -> str:
    return f"%{value.name_hint}" if value.name_hint else "a value"


def _fail(op: Operation, problem: str) -> IRError:
    if isinstance(op, Consumer):
        return op.fail(problem)
    return IRError(f"{op.name} {problem}", place(op.location))


def _check_structure(graph: GraphOp) -> None:
    if len(graph.regions[0].blocks) != 1 or not isinstance(graph.block.last_op, ReturnOp):
        raise _fail(graph, "must be one block that ends in irs.return")
    if not all(0 <= index.data < len(graph.inputs) for index in graph.writable_inputs):
        raise _fail(graph, "lists as writable an input that it does not have")
    if not all(isinstance(value.type, _VALUE_TYPES) for value in graph.inputs):
        raise _fail(graph, "takes only tensors, ints and objects")
    for name, hint in graph.hints.data.items():
        known = SYMBOL_NAME.fullmatch(name) and isinstance(hint, IntAttr)
        if not known or (cast(IntAttr, hint).data < 0 and not Symbol(name).signed):
            raise _fail(graph, f"has a hint for {name}, which must be a value of a symbol like s0")
    defined: set[SSAValue] = set(graph.inputs)
    for op in graph.block.ops:
        if not isinstance(op, Step | ViewOp | EmptyOp | ConstantOp) and op is not graph.terminator:
            raise _fail(op, "cannot stand here")
        for operand in op.operands:
            if operand not in defined:
                owner = operand.owner
                by = f" by {owner.describe_at()}" if isinstance(owner, Step) else ""
                raise _fail(op, f"uses {_name(operand)} before it is defined{by}")
        if isinstance(op, Consumer):
            _check_consumer(op)
        elif isinstance(op, ViewOp):
            _check_view(op)
        elif isinstance(op, ConstantOp):
            layout, elements = layout_of(op.result), op.elements.data.values
            numbers = all(isinstance(x, _NUMBERS[layout.dtype.kind]) for x in elements)
            if not numbers or layout.numel.value != len(elements) or not layout.is_contiguous:
                raise _fail(op, f"needs a number for each element of a contiguous {layout}")
        for value in op.results if not isinstance(op, ViewOp) else ():
            if is_tensor(value) and layout_of(value).offset != ZERO:
                raise _fail(op, "makes a storage, which starts at offset 0")
        defined.update(op.results)
    if any(is_tensor(value) and layout_of(value).offset != ZERO for value in graph.inputs):
        raise _fail(graph, "has an input with an offset: offsets count from each input's start")


def _check_consumer(op: Consumer) -> None:
    slots = op.arguments.slots
    if [slot.index for slot in slots] != list(range(len(slots))) or len(slots) > len(op.operands):
        raise op.fail("must name each of its value operands once, in order")
    for value in op.values:
        if value.type == TOKEN or (isinstance(value.type, FutureType) and type(op) is not WaitOp):
            raise op.fail(f"takes {_name(value)}, which is a token or a future, as a value")
    if isinstance(op, Step):
        if not all(map(is_tensor, op.written)) or any(x.type != TOKEN for x in op.after):
            raise op.fail("can overwrite only tensors, and come after only tokens")
        if op.arguments.returns is not None and not op.RETURNS:
            raise op.fail("gives no new values, so it takes no `->`")
        versions = op.version_types(op.overwritten, op.values)
        fresh = [value.type for value in op.fresh if isinstance(value.type, _VALUE_TYPES)]
        promised = sum(map(bool, leaves(op.arguments.returns)))
        if list(op.result_types) != [*versions, *fresh, TOKEN] or len(fresh) != promised:
            raise op.fail("must give the next versions, its new values and a token")
    elif len(slots) < len(op.operands):
        raise op.fail("takes no tokens")
    op.check()


def _leaves_storage(address: Index, element_bytes: int, version: SSAValue) -> bool:
    """Whether an affine address surely reaches outside the storage."""
    affine = not address.symbols and all(isinstance(atom, Loop) for atom in address.atoms)
    if not affine or (known := bounds(address)) is None:
        return False
    owner = layout_of(version)
    return less(known[0], 0) or less(owner.span * owner.dtype.bytes, (known[1] + 1) * element_bytes)


def _check_view(op: ViewOp) -> None:
    source = version_of(op.result)
    if not is_tensor(source):
        raise _fail(op, "needs a tensor")
    view, owner = layout_of(op.result), layout_of(source)
    if view.device != owner.device:
        raise _fail(op, "cannot change the device")
    if view.numel != ZERO and _leaves_storage(view.addresses, view.dtype.bytes, source):
        raise _fail(op, f"to {view} reaches outside {_name(source)}, which is {owner}")


def _check_symbols(graph: GraphOp) -> None:
    binders = graph.binders()
    bound_by: dict[object, list[Symbol]] = {}
    for symbol, (value, _) in binders.items():
        bound_by.setdefault(value.owner, []).append(symbol)
    known = set(bound_by.get(graph.block, ()))
    for op in (graph, *graph.block.ops):
        known.update(bound_by.get(op, ()))
        if isinstance(op, Consumer):
            used = op.symbols
        else:
            values = graph.inputs if op is graph else op.results
            used = frozenset().union(*(symbols_in(value.type) for value in values))
        if unknown := sorted(symbol.name for symbol in used - known):
            raise _fail(op, f"uses {unknown[0]}, which no input or earlier result binds")


def _check_waited_once(start: Collective, steps: list[Step]) -> None:
    waits = [use.operation for use in start.future.uses if isinstance(use.operation, WaitOp)]
    if not waits:
        raise start.fail("is never waited for: a future has exactly one wait")
    if len(waits) > 1:
        first, second, *_ = sorted(waits, key=steps.index)
        raise second.fail(
            f"waits for {start.describe_at()}, as {first.describe_at()} does: "
            "a future has exactly one wait"
        )


def _check_writable(
    step: Step, version: SSAValue, storage: SSAValue, writable: Container[SSAValue]
) -> None:
    if is_lent(storage) and (storage not in writable or isinstance(step, FreeOp)):
        why = "is not the graph's to free" if storage in writable else "is not a mut input"
        why = "is a constant" if isinstance(storage.owner, ConstantOp) else why
        raise step.fail(f"overwrites {_name(storage)}, which {why}")
    if is_returned(version):
        raise step.fail(f"overwrites {_name(version)}, whose old version irs.return returns")
    for value in step.written if not isinstance(step, KernelOp | FreeOp) else ():
        layout = layout_of(value)
        if not layout.is_writable:
            raise step.fail(f"overwrites {layout}, whose elements may overlap each other")


def _check_readers_come_first(step: Step, version: SSAValue) -> None:
    listed = set(step.after)
    for reader in users_of(version):
        if reader is not step and (last := reader.finisher).token not in listed:
            until = f" until {last.describe_at()}" if last is not reader else ""
            token = f"%{last.token.name_hint}" if last.token.name_hint else "its token"
            raise step.fail(
                f"overwrites {_name(version)}, which {reader.describe_at()} reads{until}: "
                f"the edge after({token}) is missing"
            )


def _check_no_race(step: Step) -> None:
    values = step.values
    if isinstance(step, KernelOp):
        if race := find_race(step.nests):
            raise step.fail(f"races on {_name(values[race.buffer])}: {race.reason}")
        for nest in step.nests:
            for access in nest.accesses if all(x.extent != ZERO for x in nest.loops) else ():
                value = values[access.buffer]
                if not passed_by_value(value) and _leaves_storage(
                    access.address, access.dtype.bytes, value
                ):
                    raise step.fail(f"reaches outside {_name(value)} at {access.address}")
    elif isinstance(step, MutateOp | Collective):
        # A call is handed what the user's program handed it, and answers for that itself.
        written = len(step.written)
        by_version: dict[SSAValue, list[int]] = {}
        for slot, value in enumerate(values):
            by_version.setdefault(version_of(value), []).append(slot)
        for version, slots in by_version.items():
            for a, b in combinations(slots, 2):
                if a < written and not layout_of(values[a]).apart_from(layout_of(values[b])):
                    raise step.fail(f"has two operands that may overlap in {_name(version)}")


def _check_chains(steps: list[Step]) -> None:
    last: dict[str, Step] = {}
    for step in steps:
        for chain in step.chains:
            if chain in last and (token := last[chain].token) not in step.after:
                raise step.fail(
                    f"is not chained to the {chain} op before it, {last[chain].describe_at()}: "
                    f"the edge follows({_name(token)}) is missing"
                )
            last[chain] = step
