"""The steps that start a transfer, and the wait that ends one.

All write into buffers that they are given, `mut` operands first. With several buffers they are one
coalesced transfer.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, cast

from xdsl.ir import Attribute, OpResult, SSAValue
from xdsl.irdl import irdl_op_definition

from irsched.dialects.arguments import Slot
from irsched.dialects.index import Index, total
from irsched.dialects.layout import Layout
from irsched.dialects.ops import expect_operands
from irsched.dialects.ranges import mod
from irsched.dialects.step import Step
from irsched.dialects.types import FutureType, TensorType, is_tensor, layout_of

Keywords = Mapping[str, Any]
REDUCE_OPS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor")


def differ(a: Index, b: Index) -> bool:
    """Whether two sizes surely differ. Sizes that only may are compared at run time."""
    return bool((a - b).value)


class Collective(Step):
    """`group` is the name of a process group, and `ranks` its size."""

    KEYWORDS: ClassVar[Keywords] = {}  # its own, besides those two, with their types
    READS: ClassVar[bool] = False  # whether it takes buffers that it only reads
    WRITES: ClassVar[bool] = True
    COALESCES: ClassVar[bool] = True

    @classmethod
    def version_types(cls, old: Sequence[SSAValue], values: Sequence[SSAValue]) -> list[Attribute]:
        return [FutureType(tuple(map(layout_of, old)))]

    @property
    def future(self) -> OpResult:
        return self.results[0]

    @property
    def finisher(self) -> WaitOp:
        return cast(WaitOp, self.future.get_user_of_unique_use())

    @property
    def chains(self) -> tuple[str, ...]:
        return ("collective",)

    def inherits_from(self) -> list[SSAValue]:
        return []

    @property
    def settings(self) -> dict[str, Any]:
        return self.spelled()[1]

    @property
    def read(self) -> Sequence[SSAValue]:
        return self.values[len(self.arguments.written) :]

    def check(self) -> None:
        wanted, given = {"group": str, "ranks": int, **self.KEYWORDS}, self.settings
        for keyword in (*given, *wanted):
            if keyword not in wanted or not isinstance(given.get(keyword), wanted[keyword]):
                raise self.fail(
                    f"has a missing, unknown or ill-typed {keyword}; it takes {', '.join(wanted)}"
                )
        if given["ranks"] < 1 or not 0 <= given.get("peer", 0) < given["ranks"]:
            raise self.fail("needs at least one rank, and a peer among them")
        if given.get("op", "sum") not in REDUCE_OPS:
            raise self.fail(f'reduces by "{given["op"]}", not one of {", ".join(REDUCE_OPS)}')
        members = max(1, len(self.values) // (self.READS + self.WRITES)) if self.COALESCES else 1
        marks = [True] * members * self.WRITES + [False] * members * self.READS
        if self.arguments.values[: -len(given)] != tuple(map(Slot, range(len(marks)), marks)):
            spelled = ", ".join("mut %buffer" if mut else "%buffer" for mut in marks)
            raise self.fail(f"takes ({spelled}) before its keywords")
        if len(self.values) > len(marks) or not all(map(is_tensor, self.values)):
            raise self.fail("transfers tensors only")
        layouts = [layout_of(value) for value in self.values]
        if len({(layout.dtype, layout.device) for layout in layouts}) > 1:
            raise self.fail("needs one dtype and device for all its buffers")
        if strided := [layout for layout in layouts if not layout.is_contiguous]:
            raise self.fail(f"needs contiguous buffers, not {strided[0]}")
        for out, source in zip(layouts[:members], layouts[members:], strict=False):
            self.check_sizes(out, source, given["ranks"])

    def check_sizes(self, out: Layout, source: Layout, ranks: int) -> None:
        pass


@irdl_op_definition
class AllReduceOp(Collective):
    name = "irs.all_reduce"
    KEYWORDS: ClassVar[Keywords] = {"op": str}


@irdl_op_definition
class AllGatherOp(Collective):
    name = "irs.all_gather"
    READS: ClassVar[bool] = True

    def check_sizes(self, out: Layout, source: Layout, ranks: int) -> None:
        if differ(out.numel, source.numel * ranks):
            raise self.fail(f"cannot gather {source} from {ranks} ranks into {out}")


@irdl_op_definition
class ReduceScatterOp(Collective):
    name = "irs.reduce_scatter"
    KEYWORDS: ClassVar[Keywords] = {"op": str}
    READS: ClassVar[bool] = True

    def check_sizes(self, out: Layout, source: Layout, ranks: int) -> None:
        if differ(out.numel * ranks, source.numel):
            raise self.fail(f"cannot scatter {source} over {ranks} ranks into {out}")


@irdl_op_definition
class AllToAllOp(Collective):
    """Exchanges rows. Splits that are absent mean equal parts."""

    name = "irs.all_to_all"
    KEYWORDS: ClassVar[Keywords] = {"output_splits": tuple | None, "input_splits": tuple | None}
    READS: ClassVar[bool] = True
    COALESCES: ClassVar[bool] = False

    def check_sizes(self, out: Layout, source: Layout, ranks: int) -> None:
        if (
            not out.rank
            or out.rank != source.rank
            or any(map(differ, out.shape[1:], source.shape[1:]))
        ):
            raise self.fail(f"needs rows of one shape, not {source} and {out}")
        for keyword, layout in (("output_splits", out), ("input_splits", source)):
            splits, rows = self.settings.get(keyword), layout.shape[0]
            if splits is None:
                if mod(rows, ranks).value:
                    raise self.fail(f"cannot cut {rows} rows into {ranks} equal parts")
            elif len(splits) != ranks or not all(
                isinstance(x, Index) or (isinstance(x, int) and x >= 0) for x in splits
            ):
                raise self.fail(f"needs {ranks} sizes as {keyword}")
            elif differ(total(splits), rows):
                raise self.fail(f"has {keyword} that add up to {total(splits)}, not {rows} rows")


@irdl_op_definition
class BroadcastOp(Collective):
    """`peer` is the sender's rank within the group."""

    name = "irs.broadcast"
    KEYWORDS: ClassVar[Keywords] = {"peer": int}
    COALESCES: ClassVar[bool] = False


class PointToPoint(Collective):
    KEYWORDS: ClassVar[Keywords] = {"peer": int, "tag": int | None}
    COALESCES: ClassVar[bool] = False


@irdl_op_definition
class SendOp(PointToPoint):
    name = "irs.send"
    READS: ClassVar[bool] = True
    WRITES: ClassVar[bool] = False


@irdl_op_definition
class RecvOp(PointToPoint):
    name = "irs.recv"


@irdl_op_definition
class WaitOp(Step):
    """Gives the next versions of what a collective overwrites."""

    name = "irs.wait"

    @classmethod
    def version_types(cls, old: Sequence[SSAValue], values: Sequence[SSAValue]) -> list[Attribute]:
        futures = [value.type for value in values if isinstance(value.type, FutureType)]
        return [TensorType(layout) for future in futures for layout in future.data]

    @property
    def start(self) -> Collective:
        return cast(Collective, self._operands[0].owner)

    def inherits_from(self) -> list[SSAValue]:
        return self.start.overwritten

    def check(self) -> None:
        expect_operands(self, False)
        if not isinstance(self.start, Collective) or self.values[0] is not self.start.future:
            raise self.fail("takes the future of a collective")
