"""Rewrites a graph while keeping a topological order of its steps."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass

from irsched.dialects.graph import GraphOp, overwriter_of, producer_of, readers_of, users_of
from irsched.dialects.irs import graphs_in
from irsched.dialects.ops import ControlDepsOp, string_array, strings
from irsched.dialects.step import Step

SEARCH_LIMIT = 4000  # steps that one question about paths may visit, to keep passes linear
_SPACING = 1 << 32


@dataclass(frozen=True)
class GraphPass(ModulePass):
    """A pass that takes a graph that verifies, and leaves one."""

    def run(self, graph: GraphOp) -> None:
        raise NotImplementedError

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for graph in graphs_in(op):
            self.run(graph)


class Dependencies:
    """The edges between steps: values, tokens and symbols."""

    def __init__(self, graph: GraphOp) -> None:
        self.graph = graph
        self.binders = graph.late_binders()

    def binders_of(self, step: Step) -> list[Step]:
        if not self.binders:
            return []
        used = sorted(step.symbols.intersection(self.binders), key=repr)
        return [binder for symbol in used if (binder := self.binders[symbol]) is not step]

    def predecessors(self, step: Step) -> list[Step]:
        producers = filter(None, map(producer_of, step.operands))
        return list(dict.fromkeys([*producers, *self.binders_of(step)]))

    def numbered(self, steps: Sequence[Step]) -> tuple[list[list[int]], list[list[int]]]:
        """The predecessors and the successors of each step, by their places in `steps`."""
        number = {step: n for n, step in enumerate(steps)}
        before = [[number[other] for other in self.predecessors(step)] for step in steps]
        after: list[list[int]] = [[] for _ in steps]
        for n, predecessors in enumerate(before):
            for other in predecessors:
                after[other].append(n)
        return before, after


class Editor(Dependencies):
    """Steps may be added anywhere in the block, which is put in order on leaving the `with`."""

    def __init__(self, graph: GraphOp) -> None:
        super().__init__(graph)
        self.position = {step: n * _SPACING for n, step in enumerate(graph.steps)}
        self._serial = 0
        self._bound: dict[Step, dict[Step, None]] = {}
        for step in self.position:
            self._note_symbols(step)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *details: object) -> None:
        if error is None:
            arrange(self.graph, self.steps())

    def __contains__(self, step: object) -> bool:
        return step in self.position

    def steps(self) -> list[Step]:
        return self.in_order(self.position)

    def in_order(self, steps: Iterable[Step]) -> list[Step]:
        return sorted(steps, key=self.position.__getitem__)

    def distance(self, a: Step, b: Step) -> int:
        """Roughly how many steps stood between the two when editing began."""
        return abs(self.position[a] - self.position[b]) // _SPACING

    def _note_symbols(self, step: Step) -> None:
        for binder in self.binders_of(step):
            self._bound.setdefault(binder, {})[step] = None

    def successors(self, step: Step) -> list[Step]:
        users = [user for result in step.results for user in users_of(result)]
        return [
            user for user in dict.fromkeys([*users, *self._bound.get(step, ())]) if user in self
        ]

    def reaches(self, sources: Iterable[Step], targets: Collection[Step]) -> bool:
        """Whether a source is a target or leads to one. True also if the search is too long."""
        limit = max(map(self.position.__getitem__, targets), default=-1)
        pending = [step for step in sources if self.position[step] <= limit]
        seen, wanted = set(pending), set(targets)
        while pending:
            if (step := pending.pop()) in wanted or len(seen) > SEARCH_LIMIT:
                return True
            for other in self.successors(step):
                if other not in seen and self.position[other] <= limit:
                    seen.add(other)
                    pending.append(other)
        return False

    def add(self, step: Step, near: Step) -> None:
        """Places a step right after `near`. Call `settle` if its edges may disagree."""
        self._serial += 1
        self.position[self.graph.add(step)] = (
            self.position[near] // _SPACING * _SPACING + self._serial
        )
        self._note_symbols(step)

    def remove(self, step: Step, heirs: Sequence[SSAValue]) -> None:
        """What came after the step's token comes after the tokens `heirs` instead."""
        for user in users_of(step.token):
            user.set_after(new for t in user.after for new in (heirs if t is step.token else [t]))
        del self.position[step]
        self.graph.block.detach_op(step)
        step.drop_all_references()

    def replace(self, old: Sequence[Step], new: Step, near: Step) -> None:
        """`new` takes over the edges of `old`, and the versions that lead on from its own."""
        later = {a: b for step in old for a, b in step.next_versions.items()}
        self.add(new, near)
        for version, result in new.next_versions.items():
            while version in later:
                (version := later.pop(version)).replace_all_uses_with(result)
        for version, dropped in reversed(later.items()):
            dropped.replace_all_uses_with(version)
        new.follow(token for step in old for token in step.after)
        for step in old:
            self.remove(step, [new.token])
        self.settle([new])

    def settle(self, changed: Iterable[Step]) -> None:
        """Restores the order after edges were added to or from these steps."""
        for step in changed:
            self._note_symbols(step)
            for before in self.predecessors(step):
                self._put_before(before, step)
            for after in self.successors(step):
                self._put_before(step, after)

    def _put_before(self, first: Step, second: Step) -> None:
        """Pearce and Kelly's step, over the edges that already agree with the order."""
        position = self.position
        low, high = position[second], position[first]
        if high < low:
            return

        def closure(start: Step, neighbours: Callable[[Step], list[Step]], sign: int) -> list[Step]:
            found, pending = {start}, [start]
            while pending:
                step = pending.pop()
                for other in neighbours(step):
                    agrees = sign * (position[other] - position[step]) > 0
                    if agrees and low <= position[other] <= high and other not in found:
                        found.add(other)
                        pending.append(other)
            return self.in_order(found)

        later = closure(second, self.successors, 1)
        assert first not in later, f"a cycle through {first.describe_at()}"
        moved = closure(first, self.predecessors, -1) + later
        position.update(zip(moved, sorted(position[step] for step in moved), strict=True))


def arrange(graph: GraphOp, steps: Iterable[Step]) -> None:
    """Orders the block. Views and allocations stand before their first use, or are dropped."""
    block, terminator = graph.block, graph.terminator
    order: dict[Operation, None] = {}

    def named_by(op: Operation) -> Iterator[Operation]:
        for owner in (operand.owner for operand in op.operands):
            if not isinstance(owner, Step | Block) and owner not in order:
                yield from named_by(owner)
                yield owner

    for op in (*steps, terminator):
        for needed in named_by(op):
            order[needed] = None
        order[op] = None
    for old in list(block.ops):
        block.detach_op(old)
        if old not in order:
            old.drop_all_references()
    block.add_ops(order)


def order_readers(version: SSAValue) -> Step | None:
    """Adds the write-after-read edges of a version, and gives its overwriter."""
    if overwriter := overwriter_of(version):
        overwriter.follow(reader.finisher.token for reader in reversed(readers_of(version)))
    return overwriter


def is_awaited(step: Step) -> bool:
    """Whether someone asked for an order that names this step."""
    return any(isinstance(user, ControlDepsOp) for user in users_of(step.token))


def remarks_on(step: Step) -> tuple[str, ...]:
    return strings(step.attributes.get("remarks"))


def add_remarks(step: Step, remarks: Iterable[str]) -> None:
    if kept := dict.fromkeys([*remarks_on(step), *remarks]):
        step.attributes["remarks"] = string_array(kept)
