"""The steps that compute, copy and order."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import ClassVar, Self, cast

from xdsl.dialects.builtin import ArrayAttr, LocationAttr, StringAttr
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import irdl_op_definition, prop_def
from xdsl.parser import Parser
from xdsl.printer import Printer

from irsched.dialects.arguments import Mut, Slot
from irsched.dialects.index import ONE, Symbol
from irsched.dialects.nest import Nest, renumber
from irsched.dialects.nest_syntax import BodyAttr, parse_nests, print_nests
from irsched.dialects.step import Step, parse_value, version_of
from irsched.dialects.types import OBJECT, TensorType, is_tensor, layout_of

# Calls with one of the first three effects keep their order among themselves. A pinned call
# depends on the identity of its operands, so it is neither removed nor given other storage.
CHAINS = ("collective", "random", "ordered")
EFFECTS = (*CHAINS, "pinned")


def strings(attribute: Attribute | None) -> tuple[str, ...]:
    """The strings of an array attribute."""
    items = attribute.data if isinstance(attribute, ArrayAttr) else ()
    return tuple(item.data for item in items if isinstance(item, StringAttr))


def string_array(items: Iterable[str]) -> ArrayAttr[StringAttr]:
    return ArrayAttr([StringAttr(item) for item in items])


def expect_operands(step: Step, *mutable: bool) -> None:
    wanted = tuple(Slot(index, mut) for index, mut in enumerate(mutable))
    if step.arguments.values != wanted or step.arguments.keywords:
        spelled = ", ".join("mut %operand" if mut else "%operand" for mut in mutable)
        raise step.fail(f"takes ({spelled})")


@irdl_op_definition
class CallOp(Step):
    """A library or custom operator. Its results share storage with nothing."""

    name = "irs.call"
    RETURNS: ClassVar[bool] = True

    @property
    def effects(self) -> tuple[str, ...]:
        return strings(self.attributes.get("effects"))

    @property
    def chains(self) -> tuple[str, ...]:
        return tuple(effect for effect in self.effects if effect in CHAINS)

    def check(self) -> None:
        if not self.target:
            raise self.fail('needs the name of an operator, such as "aten.mm.default"')
        if "effects" in self.attributes and self.attributes["effects"] != string_array(
            self.effects
        ):
            raise self.fail('needs a list of strings as effects, such as ["random"]')
        if unknown := [effect for effect in self.effects if effect not in EFFECTS]:
            raise self.fail(f'has the effect "{unknown[0]}", not one of {", ".join(EFFECTS)}')


@irdl_op_definition
class KernelOp(Step):
    """One launch that runs loop nests side by side. Buffer `n` of a nest is operand `n`."""

    name = "irs.kernel"
    body = prop_def(BodyAttr)

    @classmethod
    def running(
        cls,
        nests: Sequence[Nest],
        buffers: Sequence[SSAValue],
        target: str,
        after: Iterable[SSAValue] = (),
        location: LocationAttr | None = None,
    ) -> Self:
        """Takes as operands the buffers that the nests use, each once."""
        slots: dict[SSAValue, int] = {}
        body = tuple(
            renumber(nest, lambda old: slots.setdefault(buffers[old], len(slots))) for nest in nests
        )
        written = frozenset().union(*(nest.written for nest in body))
        return cls.of(
            [Mut(value) if slot in written else value for value, slot in slots.items()],
            target=target,
            after=after,
            properties={"body": BodyAttr(body)},
            location=location,
        )

    @property
    def nests(self) -> tuple[Nest, ...]:
        return cast(BodyAttr, self.properties["body"]).data

    @property
    def symbols(self) -> frozenset[Symbol]:
        return super().symbols.union(*(nest.symbols for nest in self.nests))

    def check(self) -> None:
        values, written = self.values, set(self.arguments.written)
        expect_operands(self, *(slot in written for slot in range(len(values))))
        if len(set(values)) < len(values) or any(version_of(x) is not x for x in values):
            raise self.fail("takes whole versions, each once: put a view's layout in the address")
        if not self.nests or not all(nest.stores for nest in self.nests):
            raise self.fail("needs a loop nest, and a store in each")
        if written != frozenset().union(*(nest.written for nest in self.nests)):
            raise self.fail("must mark as mut exactly the operands that it stores to")
        for access in (access for nest in self.nests for access in nest.accesses):
            if not 0 <= access.buffer < len(values):
                raise self.fail(f"has no operand {access.buffer}")
            if passed_by_value(value := values[access.buffer]):
                single = value.type == OBJECT or (is_tensor(value) and layout_of(value).span == ONE)
                if access.buffer in written or not single:
                    raise self.fail("can take from the host only single numbers, to read")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        def buffer() -> int:
            at, value = parser.pos, parse_value(parser)
            if value not in kernel.values:
                parser.raise_error("a kernel can only touch its operands", at)
            return kernel.values.index(value)

        kernel = super().parse(parser)
        kernel.properties["body"] = BodyAttr(parse_nests(parser, buffer))
        return kernel

    def print(self, printer: Printer) -> None:
        super().print(printer)
        print_nests(printer, self.nests, lambda n: self.print_operand(printer, n))


def passed_by_value(operand: SSAValue) -> bool:
    """Whether a kernel's operand is a number on the host."""
    return not isinstance(operand.type, TensorType) or operand.type.data.device is not None


@irdl_op_definition
class MutateOp(Step):
    """Copies a tensor into a view of the same shape and dtype."""

    name = "irs.mutate"

    @property
    def destination(self) -> SSAValue:
        return self._operands[0]

    @property
    def source(self) -> SSAValue:
        return self._operands[1]

    def check(self) -> None:
        expect_operands(self, True, False)
        if not is_tensor(self.source):
            raise self.fail("copies from a tensor")
        into, source = layout_of(self.destination), layout_of(self.source)
        if (into.dtype, into.shape, into.device) != (source.dtype, source.shape, source.device):
            raise self.fail(f"cannot copy {source} into {into}")


@irdl_op_definition
class ControlDepsOp(Step):
    """Joins tokens. What lists its token runs after all of them, and is not fused with them."""

    name = "irs.control_deps"

    def check(self) -> None:
        expect_operands(self)


@irdl_op_definition
class ItemOp(Step):
    """Reads single-element tensors to the host, in one transfer. The host blocks until it ends."""

    name = "irs.item"
    RETURNS: ClassVar[bool] = True

    def check(self) -> None:
        expect_operands(self, *[False] * len(self.fresh))
        if not all(is_tensor(x) and layout_of(x).numel == ONE for x in self.values):
            raise self.fail("reads tensors of one element")
        if not self.fresh or any(map(is_tensor, self.fresh)):
            raise self.fail("gives an int or an object for each operand")


@irdl_op_definition
class AssertOp(Step):
    """Raises with a message unless a value on the host is true."""

    name = "irs.assert"

    def check(self) -> None:
        match self.arguments.values:
            case (Slot(mut=False) | bool(), str()) if not any(map(is_tensor, self.values)):
                return
        raise self.fail('takes (%condition, "message"), with a condition on the host')


@irdl_op_definition
class FreeOp(Step):
    """Releases a storage. It overwrites the last version and yields none."""

    name = "irs.free"

    @classmethod
    def version_types(cls, old: Sequence[SSAValue], values: Sequence[SSAValue]) -> list[Attribute]:
        return []

    @property
    def next_versions(self) -> dict[SSAValue, SSAValue]:
        return {}

    def inherits_from(self) -> list[SSAValue]:
        return []

    def check(self) -> None:
        expect_operands(self, *[True] * max(1, len(self.values)))
