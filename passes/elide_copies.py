"""Removes a copy by giving its two sides one storage.

Either the copy's destination, a new buffer, takes over the source; or the source, a temporary, is
built in the destination from the start. Together they turn functional updates back into in-place
ones. The graph is right without this pass, which refuses whatever it cannot prove.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from xdsl.ir import SSAValue

from irsched.dialects.arguments import Mut
from irsched.dialects.collectives import Collective
from irsched.dialects.graph import (
    GraphOp,
    is_lent,
    is_returned,
    overwriter_of,
    previous_version,
    producer_of,
    readers_of,
    users_of,
    uses_of,
)
from irsched.dialects.index import ZERO
from irsched.dialects.layout import Layout
from irsched.dialects.ops import CallOp, KernelOp, MutateOp
from irsched.dialects.step import Consumer, EmptyOp, Step, version_of
from irsched.dialects.types import FutureType, layout_of
from irsched.passes.editor import Editor, GraphPass, add_remarks, order_readers
from irsched.passes.relocation import Move, Refused, Relocation

# Library calls that can write their result into a given buffer, at no cost.
OUT_VARIANTS = {f"aten.{op}.default": f"aten.{op}.out" for op in ("mm", "addmm", "bmm", "baddbmm")}
OUT_VARIANTS |= {f"aten.{op}.dtype": f"aten.{op}.dtype_out" for op in ("mm", "bmm")}


def fills_storage(value: SSAValue) -> bool:
    view, owner = layout_of(value), layout_of(version_of(value))
    if view.same_elements(owner):
        return view.is_injective
    return view.offset == ZERO and view.is_dense and owner.is_dense and view.nbytes == owner.nbytes


def _history(version: SSAValue) -> list[SSAValue]:
    """The versions of a storage up to this one."""
    versions = [version]
    while earlier := previous_version(versions[-1]):
        versions.append(earlier)
    return versions[::-1]


def _future(version: SSAValue) -> list[SSAValue]:
    """The versions of a storage from this one on."""
    versions = [version]
    while writer := overwriter_of(versions[-1]):
        if versions[-1] not in (following := writer.next_versions):
            raise Refused("the buffer is freed already")
        versions.append(following[versions[-1]])
    return versions


class _Elider:
    def __init__(self, editor: Editor, any_size: bool) -> None:
        self.editor, self.graph, self.any_size = editor, editor.graph, any_size

    def elide(self, copy: MutateOp) -> None:
        into, source = version_of(copy.destination), version_of(copy.source)
        if layout_of(copy.source).numel == ZERO:
            return self.drop_idle(copy)
        if into is source:
            if not layout_of(copy.destination).same_elements(layout_of(copy.source)):
                raise Refused("it moves elements within one buffer")
            return self.drop_idle(copy)
        if not (isinstance(into.owner, EmptyOp) and fills_storage(copy.destination)):
            return self.build_in_destination(copy)
        try:
            return self.take_over_source(copy)
        except Refused:
            with suppress(Refused):
                return self.build_in_destination(copy)
            raise

    def drop_idle(self, copy: MutateOp) -> None:
        """Removes a copy that changes nothing."""
        (old, new), *_ = copy.next_versions.items()
        self.retire(copy)
        new.replace_all_uses_with(old)
        self.editor.settle(filter(None, [order_readers(old)]))

    def take_over_source(self, copy: MutateOp) -> None:
        source, chain = version_of(copy.source), _future(copy.results[0])
        view, whole, storage = (
            layout_of(copy.source),
            layout_of(copy.destination),
            _history(source)[0],
        )
        if not view.is_injective:
            raise Refused("the source repeats elements")
        if len(chain) > 1 or is_returned(chain[-1]):
            fate = "overwritten" if len(chain) > 1 else "returned"
            if is_lent(storage):
                raise Refused(f"the copy is {fate}, and its source belongs to the caller")
            if is_returned(source) or overwriter_of(source):
                raise Refused(f"the copy is {fate}, and its source lives on")
        if not is_lent(storage):
            spare = self.graph.estimate(layout_of(source).nbytes) / max(
                1, self.graph.estimate(whole.nbytes)
            )
            if (spare > 2 and not self.any_size) or (
                is_returned(chain[-1]) and not fills_storage(copy.source)
            ):
                raise Refused("it would keep a larger buffer alive")
        writer = overwriter_of(chain[0]) or overwriter_of(source)
        readers = [x for x in (*readers_of(source), *readers_of(chain[0])) if x is not copy]
        self.check_order(writer, readers)
        self.merge(Relocation(whole, view), chain, {chain[0]: source}, [copy])

    def build_in_destination(self, copy: MutateOp) -> None:
        into, view, whole = (
            version_of(copy.destination),
            layout_of(copy.destination),
            layout_of(copy.source),
        )
        chain = _history(version_of(copy.source))
        if is_lent(chain[0]) or not fills_storage(copy.source) or not view.is_injective:
            raise Refused("its source is not a whole temporary")
        if is_returned(chain[-1]) or overwriter_of(chain[-1]):
            raise Refused("its source lives on")
        if (call := producer_of(chain[0])) is not None:
            if call.target not in OUT_VARIANTS or not isinstance(call, CallOp):
                raise Refused(f"{call.describe_at()} allocates its own result")
            self.give_buffer(call)
            chain = _history(version_of(copy.source))
        relocation, removed = Relocation(whole, view), [copy]
        first = overwriter_of(chain[0])
        if readers_of(chain[0]) and first:
            raise Refused("its source is read before it is written")
        if isinstance(first, MutateOp) and self.copies_back(first, into, relocation):
            chain, removed = chain[1:], [first, copy]
        first, later = overwriter_of(chain[0]), overwriter_of(copy.results[0])
        readers = [x for x in (*readers_of(into), *readers_of(chain[0])) if x not in removed]
        if first:
            before = [*self.editor.binders_of(copy), *filter(None, map(producer_of, copy.after))]
            if (producer := producer_of(into)) and self.editor.reaches([first], [producer]):
                raise Refused("its destination is not ready when the source is first written")
            self.check_order(first, [*readers, *(x for x in before if x not in removed)])
        self.check_order(later, [x for x in readers_of(chain[-1]) if x is not copy])
        same = {chain[0]: into, copy.results[0]: chain[-1] if first else into}
        self.merge(relocation, chain, same, removed, first)

    @staticmethod
    def copies_back(first: MutateOp, into: SSAValue, relocation: Relocation) -> bool:
        """Whether `first` fills the temporary with just the elements that it will replace."""
        return version_of(first.source) is into and relocation.layout(
            layout_of(first.destination)
        ).same_elements(layout_of(first.source))

    def give_buffer(self, call: CallOp) -> None:
        (args, kwargs), result = call.spelled(), call.fresh[0]
        out = Mut(self.graph.empty(layout_of(result), result.name_hint))
        new = CallOp.of(
            args, {**kwargs, "out": out}, target=OUT_VARIANTS[call.target], location=call.location
        )
        new.set_label(call.label)
        result.replace_all_uses_with(new.results[0])
        self.editor.replace([call], new, near=call)

    def check_order(self, writer: Step | None, earlier: Iterable[Step]) -> None:
        if writer is None:
            return
        steps = [x.finisher for x in earlier if x is not writer and x is not writer.finisher]
        if self.editor.reaches([writer], steps):
            last = self.editor.in_order(steps)[-1]
            raise Refused(f"{last.describe_at()} needs the old value after the new one is made")

    def retire(self, copy: Step) -> None:
        """Removes a copy. What came after it keeps what it came after."""
        producers = [step.token for step in map(producer_of, copy.values) if step]
        for user in users_of(copy.results[0]):
            user.follow(copy.after)
        self.editor.remove(copy, [*copy.after, *producers])

    def merge(
        self,
        relocation: Relocation,
        chain: Sequence[SSAValue],
        same: dict[SSAValue, SSAValue],
        removed: Sequence[Step],
        first: Step | None = None,
    ) -> None:
        move = Move(relocation, frozenset(chain), same)
        users = {
            user: None for version in chain for user, _ in uses_of(version) if user not in removed
        }
        kernels = {user: move.nests(user) for user in users if isinstance(user, KernelOp)}
        others = {user: move.layouts(user) for user in users if not isinstance(user, KernelOp)}

        # Nothing refuses from here on.
        home = same[chain[0]]
        if first:
            first.follow(t for t in removed[-1].after if t.owner not in (first.finisher, *removed))
        for copy in reversed(removed):  # the later one may hand on the token of the earlier
            self.retire(copy)
        for version in chain[1:]:
            version._type, version.name_hint = home.type, home.name_hint
        for user, layouts in others.items():
            self.move_operands(user, layouts, move)
        for old, new in same.items():
            old.replace_all_uses_with(new)
        joints = [overwriter_of(version) for version in dict.fromkeys(same.values())]
        for version in same.values():
            order_readers(version)
        self.editor.settle(filter(None, [*joints, *(x for x in users if isinstance(x, Step))]))
        for kernel, nests in kernels.items():
            rebuilt = KernelOp.running(
                nests, kernel.values, kernel.target, location=kernel.location
            )
            rebuilt.set_label(kernel.label)
            rebuilt.attributes.update(kernel.attributes)
            self.editor.replace([kernel], rebuilt, near=kernel)

    def move_operands(self, user: Consumer, layouts: dict[int, Layout], move: Move) -> None:
        operands, versions = list(user.operands), move.versions(user)
        for slot, layout in layouts.items():
            operands[slot] = self.graph.view(versions[slot], layout)
        user.set_operands(operands)
        if isinstance(user, Collective):
            user.future._type = FutureType(tuple(map(layout_of, user.overwritten)))


def elide(graph: GraphOp, copies: Iterable[MutateOp], any_size: bool = False) -> None:
    """With `any_size`, a small tensor may keep a large buffer alive."""
    with Editor(graph) as editor:
        elider = _Elider(editor, any_size)
        # Removing one copy can make another stay, so the largest go first.
        left = sorted(copies, key=lambda copy: -graph.estimate(layout_of(copy.source).nbytes))
        reasons: dict[MutateOp, str] = {}
        while left:
            reasons = {}
            for copy in left:
                try:
                    if copy in editor:
                        elider.elide(copy)
                except Refused as refusal:
                    reasons[copy] = str(refusal)
            left = list(reasons) if len(reasons) < len(left) else []
        for copy, reason in reasons.items():
            add_remarks(copy, [f"the copy stays: {reason}"])


@dataclass(frozen=True)
class ElideCopies(GraphPass):
    """Write in place, and straight into destinations, wherever that is provably the same."""

    name = "elide-copies"

    def run(self, graph: GraphOp) -> None:
        elide(graph, [step for step in graph.steps if isinstance(step, MutateOp)])
