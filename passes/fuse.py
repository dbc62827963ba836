"""Merges kernels in pairs, over as many rounds as find something.

A merged kernel takes over every edge of both, so a write-after-read edge holds in later rounds, and
the race predicate is asked again for the whole of it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, takewhile

from irsched.dialects.addresses import count
from irsched.dialects.collectives import Collective, WaitOp
from irsched.dialects.graph import (
    GraphOp,
    Storages,
    is_lent,
    is_returned,
    overwriter_of,
    producer_of,
    users_of,
    uses_of,
)
from irsched.dialects.index import Loop
from irsched.dialects.nest import (
    Nest,
    Store,
    column_totals,
    is_plain_matmul,
    rows_per_total,
    runs_along_rows,
)
from irsched.dialects.ops import KernelOp
from irsched.dialects.races import find_race
from irsched.dialects.scalar import OPERATIONS, const
from irsched.dialects.step import EmptyOp, Step
from irsched.dialects.types import layout_of
from irsched.passes.column_sums import MAX_SUMS, sums_chunks, turned
from irsched.passes.combining import Operands, combine, is_pure_copy
from irsched.passes.editor import Editor, GraphPass, add_remarks, is_awaited, remarks_on
from irsched.passes.merging import covers, inlined, joined, patched

MAX_VALUES, MAX_BUFFERS = 400, 48  # beyond these, registers spill
MAX_DIVISIONS = 64  # in one address, where each shuffle of a chain doubles them
SLOW_OP = 8  # in plain operations
CHEAP, AFFORDABLE = 8, 48  # operations that may be repeated any number of times, or a few times
DUPLICATIONS = 3  # in a row, since inlining one copy can make the next kernel worth copying
MAX_TWINS, SMALL = 16, 4096  # more copies of a kernel that stores so few bytes save nothing
NEARBY = 128  # steps; merging siblings that are further apart would hold memory for long


def _is_fusible(step: object) -> bool:
    return isinstance(step, KernelOp) and len(step.nests) == 1


def _work(nest: Nest) -> int:
    real = [value.op for value in nest.values if value.op not in ("const", "cast", "index")]
    return sum(SLOW_OP if op in OPERATIONS and OPERATIONS[op].slow else 1 for op in real)


def _flaw(nest: Nest) -> str | None:
    if len(nest.values) > MAX_VALUES or len({x.buffer for x in nest.accesses}) > MAX_BUFFERS:
        return "the kernel would be too large"
    if any(index.divisions > MAX_DIVISIONS for index in nest.indices):
        return "an address would take too long to compute"
    if nest.multiplies and not is_plain_matmul(nest):
        return "a matmul would no longer stream its operands"
    return f"the kernel would race, as {race.reason}" if (race := find_race([nest])) else None


class _Pair:
    """Two kernels that might merge, and the ways in which they can."""

    def __init__(self, fusion: _Fusion, first: KernelOp, second: KernelOp) -> None:
        self.fusion, self.kernels, self.operands = fusion, (first, second), Operands()
        (self.first,), (self.second,) = map(self.operands.admit, self.kernels)
        buffers = self.operands.buffers
        self.blank = frozenset(
            n for n in self.first.written if isinstance(buffers[n].owner, EmptyOp)
        )

    @cached_property
    def dead(self) -> frozenset[int]:
        """The buffers that the first kernel writes only for the second to read."""
        first, second = self.kernels
        return frozenset(
            self.operands.numbers[old]
            for old, new in first.next_versions.items()
            if all(user is second for user, _ in uses_of(new))
            and not (overwriter_of(new) or is_lent(self.fusion.storages[old]))
        )

    def repeats(self) -> float:
        """How often the second kernel would compute each element of the first."""
        estimate, second = self.fusion.graph.estimate, self.second
        loads = [load for load in second.loads if load.buffer in self.first.written]
        reads = {(load.address, estimate(count(second.loops_of(load)))) for load in loads}
        return sum(size for _, size in reads) / max(1, estimate(count(self.first.loops)))

    def _inlined(self) -> Iterator[Nest]:
        if all(
            store.buffer in self.dead or any(covers(x, store) for x in self.second.stores)
            for store in self.first.stores
        ) and (nest := inlined(self.first, self.second, self.blank)):
            yield nest

    def inline(self) -> Iterator[Nest]:
        if self.repeats() <= 1 or _work(self.first) <= 1:
            yield from self._inlined()

    def recompute(self) -> Iterator[Nest]:
        if _work(self.first) <= (AFFORDABLE if self.repeats() <= 4 else CHEAP):
            yield from self._inlined()

    def join(self) -> Iterator[Nest]:
        yield from joined(self.first, self.second, self.blank, self.dead)
        if not self.second.columns and self.second.written <= self.first.written:
            if nest := patched(self.first, self.second, self.blank):
                yield nest

    def cross(self) -> Iterator[Nest]:
        first, second = self.first, self.second
        sums, rows = (first, second) if sums_chunks(first) else (second, first)
        buffers, width = self.operands.buffers, count(rows.columns).value
        onto = [buffers[store.buffer] for store in sums.stores if not store.per_column]
        if width and all(isinstance(x.owner, EmptyOp) for x in onto):
            if adding := turned(sums, count(rows.rows)):
                pair = (adding, second) if sums is first else (first, adding)
                for nest in joined(*pair, self.blank, self.dead):
                    if rows_per_total(nest) and len(column_totals(nest)) * width <= MAX_SUMS:
                        yield nest


Method = Callable[[_Pair], Iterator[Nest]]


class _Fusion:
    def __init__(self, editor: Editor) -> None:
        self.editor, self.graph, self.storages = editor, editor.graph, Storages()
        self.refusals: dict[tuple[Step, Step], str] = {}
        # By their places in the chain: the last collective that a step waits for, and the last
        # that is waited for by the first collective that needs the step.
        self.waited: dict[Step, int] = {}
        self.allowed: dict[Step, float] = {}
        steps = editor.steps()
        starts = {step: n for n, step in enumerate(steps) if isinstance(step, Collective)}
        for step in steps if starts else ():
            own = starts[step.start] if isinstance(step, WaitOp) else -1
            self.waited[step] = max([own, *map(self.waited.__getitem__, editor.predecessors(step))])
        for step in reversed(steps) if starts else ():
            limit = [self.waited[step]] if step in starts else []
            later = map(self.allowed.__getitem__, editor.successors(step))
            self.allowed[step] = min([float("inf"), *limit, *later])

    def kernels(self) -> Iterator[KernelOp]:
        for step in self.editor.steps():
            if isinstance(step, KernelOp) and _is_fusible(step) and step in self.editor:
                yield step

    def obstacle(self, first: KernelOp, second: KernelOp) -> str | None:
        others = [step for step in self.editor.successors(first) if step is not second]
        if self.editor.reaches(others, [second]):
            return "another step has to run between them"
        if self.waited and any(
            self.waited[a] > self.allowed[b] for a, b in ((first, second), (second, first))
        ):
            return "a collective would have to wait for another"
        return None

    def choose(self, pair: _Pair, method: Method) -> Nest | None:
        for nest in method(pair):
            if flaw := _flaw(nest):
                self.refusals[pair.kernels] = flaw
            elif obstacle := self.obstacle(*pair.kernels):
                self.refusals[pair.kernels] = obstacle
                return None
            else:
                return nest
        return None

    def merge(self, first: KernelOp, second: KernelOp, method: Method) -> KernelOp | None:
        editor, pair = self.editor, _Pair(self, first, second)
        if (nest := self.choose(pair, method)) is None:
            return None
        inputs = [step for step in editor.predecessors(second) if step is not first]
        early = method is _Pair.join and editor.in_order([first, *inputs])[-1] is first
        new = combine(editor, pair.kernels, [nest], pair.operands, first if early else second)
        if is_pure_copy(nest):
            add_remarks(new, [*remarks_on(first), *remarks_on(second)])
        self.inherit(new, first, second)
        return new

    def inherit(self, new: Step, *old: Step) -> None:
        if self.waited:
            self.waited[new] = max(self.waited[step] for step in old)
            self.allowed[new] = min(self.allowed[step] for step in old)

    def producers(self, kernel: KernelOp) -> list[KernelOp]:
        found = {step for step in map(producer_of, kernel.values) if step and _is_fusible(step)}
        return [x for x in reversed(self.editor.in_order(found)) if isinstance(x, KernelOp)]

    def vertically(self, method: Method) -> bool:
        changed = False
        for kernel in self.kernels():
            while new := next(
                filter(None, (self.merge(x, kernel, method) for x in self.producers(kernel))), None
            ):
                kernel, changed = new, True
        return changed

    def horizontally(self) -> bool:
        """Merges kernels that read the same memory."""
        changed = False
        for version in dict.fromkeys(value for kernel in self.kernels() for value in kernel.values):
            readers = self.editor.in_order(filter(_is_fusible, users_of(version)))
            for first, second in pairwise(readers):
                assert isinstance(first, KernelOp) and isinstance(second, KernelOp)
                if first in self.editor and second in self.editor:
                    first, second = sorted((first, second), key=self.editor.position.__getitem__)
                    if self.editor.distance(first, second) <= NEARBY and self.share_much(
                        first, second
                    ):
                        changed |= self.merge(first, second, _Pair.join) is not None
        return changed

    def traffic(self, kernel: KernelOp, loads: bool = True) -> dict[object, int]:
        (nest,), found = kernel.nests, dict[object, int]()
        for access in nest.loads if loads else nest.stores:
            value = kernel.values[access.buffer]
            found[value] = max(found.get(value, 0), self.graph.estimate(nest.traffic(access)))
        return found

    def share_much(self, first: KernelOp, second: KernelOp) -> bool:
        a, b = self.traffic(first), self.traffic(second)
        shared = sum(min(size, b.get(value, 0)) for value, size in a.items())
        return 8 * shared >= min(sum(a.values()), sum(b.values()))

    def duplicate_cheap(self, growth: float = 16 / 17) -> bool:
        """Gives each reader its own copy of a kernel that writes `growth` times what it reads.

        By default it may read a little more, such as a number for each row.
        """
        changed, editor = False, self.editor
        for kernel in self.kernels():
            (nest,), (old, new), *rest = kernel.nests, *kernel.next_versions.items()
            if rest or not isinstance(old.owner, EmptyOp) or nest.columns:
                continue
            readers = editor.in_order(users_of(new))
            if _work(nest) > CHEAP and _work(nest) * len(readers) > AFFORDABLE:
                continue
            if len(readers) < 2 or is_returned(new) or overwriter_of(new) or is_awaited(kernel):
                continue
            read, stored = (sum(self.traffic(kernel, loads).values()) for loads in (True, False))
            if read * growth > stored or (stored < SMALL and len(readers) > MAX_TWINS):
                continue
            if editor.reaches(users_of(kernel.token), readers) or not all(
                isinstance(x, KernelOp) and _is_fusible(x) and self.inlines(kernel, x)
                for x in readers
            ):
                continue
            for reader in readers[1:]:
                self.duplicate(kernel, reader)
            changed = True
        return changed

    def inlines(self, first: KernelOp, second: KernelOp) -> bool:
        pair = _Pair(self, first, second)
        if _work(pair.first) > CHEAP and pair.repeats() > 1:
            return False
        nest = inlined(pair.first, pair.second, pair.blank)
        return nest is not None and not _flaw(nest)

    def duplicate(self, kernel: KernelOp, reader: Step) -> None:
        (old, new), *_ = kernel.next_versions.items()
        buffer = self.graph.empty(layout_of(old), old.name_hint)
        buffers = [buffer if value is old else value for value in kernel.values]
        twin = KernelOp.running(kernel.nests, buffers, kernel.target, kernel.after, kernel.location)
        twin.set_label(kernel.label)
        self.editor.add(twin, near=kernel)
        reader.set_operands([twin.results[0] if x is new else x for x in reader.operands])
        for user in users_of(kernel.token):
            user.follow([twin.token])
        self.editor.settle([twin])
        if self.waited:
            self.waited[twin] = self.waited[kernel]
            self.allowed[twin] = min(self.allowed[step] for step in self.editor.successors(twin))

    def crosswise(self) -> None:
        """Merges sums over columns into kernels that reduce the rows of the same data."""
        for sums in self.kernels():
            if not sums_chunks(sums.nests[0]):
                continue
            traffic = self.traffic(sums)
            large = [
                x for x in sums.values if 2 * traffic.get(x, 0) >= max(traffic.values(), default=1)
            ]
            if any(isinstance(x.owner, WaitOp) for x in large):
                continue  # pipelining that collective would leave too few chunks in each kernel
            near = {step for x in large for step in (producer_of(x), *users_of(x)) if step}
            for other in self.editor.in_order(filter(_is_fusible, near)):
                assert isinstance(other, KernelOp)
                if other.nests[0].reductions and not runs_along_rows(other.nests[0]):
                    first, second = sorted((sums, other), key=self.editor.position.__getitem__)
                    if new := self.merge(first, second, _Pair.cross):
                        self.start_from_zero(new)
                        break

    def start_from_zero(self, kernel: KernelOp) -> None:
        for store in column_totals(kernel.nests[0]):
            if isinstance((blank := kernel.values[store.buffer]).owner, EmptyOp):
                loop = Loop(0, layout_of(blank).span)
                nest = Nest([loop], (), [Store(0, loop.index, const(0, store.dtype))])
                zeros = KernelOp.running([nest], [blank], "zeros", location=kernel.location)
                zeros.set_label("zeros")
                self.editor.add(zeros, near=kernel)
                kernel.set_operands(
                    [zeros.results[0] if x is blank else x for x in kernel.operands]
                )
                self.editor.settle([zeros])
                self.inherit(zeros, kernel)

    def explain(self) -> None:
        for kernel in self.kernels():
            for first in self.producers(kernel):
                reason = self.refusals.get((first, kernel), "their loops do not line up")
                add_remarks(kernel, [f"not fused with {first.describe_at()}: {reason}"])


@dataclass(frozen=True)
class Fuse(GraphPass):
    """Merge kernels with their producers and with others that read the same memory."""

    name = "fuse"
    rounds: int = 10

    def run(self, graph: GraphOp) -> None:
        with Editor(graph) as editor:
            fusion = _Fusion(editor)
            # Once a widening cast has taken in its producer, the wide form would be stored.
            fusion.duplicate_cheap(growth=2)
            for _ in range(self.rounds):
                # First what saves a buffer at no cost, and last what repeats work.
                changes = [fusion.vertically(_Pair.inline)]
                for _ in takewhile(lambda _: fusion.duplicate_cheap(), range(DUPLICATIONS)):
                    changes += [fusion.vertically(_Pair.inline), True]
                changes += [fusion.vertically(_Pair.join), fusion.vertically(_Pair.recompute)]
                if not fusion.horizontally() and not any(changes):
                    break
            fusion.crosswise()
            fusion.explain()
