"""Merges narrow matmuls that each read or write the same large matrix, so that it moves once.

Such are the key and value heads of one tensor-parallel rank, adapters and routers, and their
gradients. Their small operands are copied side by side, if the cost model says that this pays.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from xdsl.ir import SSAValue

from irsched.dialects.arguments import Mut
from irsched.dialects.graph import GraphOp, overwriter_of, uses_of
from irsched.dialects.index import ONE, ZERO, Index
from irsched.dialects.layout import Layout
from irsched.dialects.ops import CallOp, MutateOp
from irsched.dialects.step import Step, version_of
from irsched.dialects.types import TensorType, is_tensor, layout_of
from irsched.passes.editor import Editor, is_awaited, order_readers
from irsched.passes.estimate_costs import CostedPass, Gpu

TILE, ALIGNMENT = 128, 8  # in elements: a library computes whole tiles, and needs aligned rows
REACH = 64  # steps between the first and the last, so that no result is held for long
MIN_SAVING_NS = 10000

# A letter for each dimension of the operands, and then of the result.
_LETTERS = {"aten.mm.default": ("mk", "kn", "mn"), "aten.addmm.default": ("n", "mk", "kn", "mn")}


@dataclass(frozen=True)
class _Matmul:
    call: Step
    target: str
    values: Sequence[SSAValue]  # in the order of its letters

    @property
    def sizes(self) -> dict[str, Index]:
        pairs = zip(_LETTERS[self.target], map(layout_of, self.values), strict=True)
        return {x: n for dims, layout in pairs for x, n in zip(dims, layout.shape, strict=True)}


def _matmul(step: Step | None, onto: SSAValue | None = None) -> _Matmul | None:
    """A plain matmul, or with `onto`, one that only adds its product to that."""
    if not isinstance(step, CallOp) or step.effects or is_awaited(step):
        return None
    target, values = step.target, [*step.values, *step.fresh]
    if onto:
        if target != "aten.addmm.out" or [x is onto for x in values] != [True, False, False, True]:
            return None
        target, values = "aten.mm.default", values[1:]
    letters, simple = _LETTERS.get(target, ()), len(step.arguments.values) == len(step.values)
    simple &= set(step.arguments.keywords) <= {"out"}
    if not simple or len(values) != len(letters) or not all(map(is_tensor, values)):
        return None
    layouts, found = list(map(layout_of, values)), _Matmul(step, target, values)
    if [x.rank for x in layouts] != list(map(len, letters)) or any(x.device for x in layouts):
        return None
    shapes = [tuple(found.sizes[x] for x in dims) for dims in letters]
    alike = all(x.dtype is layouts[0].dtype and x.dtype.kind == "float" for x in layouts)
    return found if alike and shapes == [x.shape for x in layouts] else None


def _terms(first: _Matmul) -> list[_Matmul]:
    """The matmuls that add up to one result, of which nobody sees a partial sum."""
    terms = [first]
    while len(list(uses_of(total := terms[-1].call.results[0]))) == 2:
        if first.target != "aten.mm.default" or not (term := _matmul(overwriter_of(total), total)):
            break
        terms.append(term)
    return terms


def _siblings(editor: Editor, letter: str) -> Iterator[list[_Matmul]]:
    """Neighbours that have the same operands, but for those with this letter."""
    groups: dict[object, list[_Matmul]] = {}
    for matmul in filter(None, map(_matmul, editor.steps())):
        operands = zip(_LETTERS[matmul.target], matmul.values[:-1], strict=False)
        shared = [(version_of(x), x.type) for dims, x in operands if letter not in dims]
        group = groups.setdefault((matmul.target, *shared), [])
        if group and editor.distance(group[0].call, matmul.call) > REACH:
            yield group[:]
            group.clear()
        group.append(matmul)
    yield from groups.values()


def _side_by_side(
    values: Sequence[SSAValue], dim: int, keep_order: bool
) -> tuple[Layout, list[Layout]]:
    """A layout for all of them, and each one's part of it."""
    first, widths = layout_of(values[0]), [layout_of(value).shape[dim] for value in values]
    *starts, end = accumulate(widths, initial=ZERO)
    whole = Layout.contiguous(first.dtype, first.narrow(dim, ZERO, end).shape)
    if keep_order and first.rank == 2 and first.strides[0] == ONE:
        whole = replace(whole, strides=(ONE, whole.shape[0]))
    return whole, [whole.narrow(dim, *part) for part in zip(starts, widths, strict=True)]


@dataclass(frozen=True)
class _Merger:
    editor: Editor
    gpu: Gpu
    letter: str  # of the dimension along which they join

    def width(self, matmul: _Matmul) -> int:
        return matmul.sizes[self.letter].value or 0

    def saving(self, group: Sequence[_Matmul]) -> float:
        """In nanoseconds, if no copy were ever elided or fused."""
        estimate, gpu = self.editor.graph.estimate, self.gpu
        element = layout_of(group[0].values[0]).dtype.bytes
        a, b = (estimate(n) for letter, n in group[0].sizes.items() if letter != self.letter)

        def cost(width: int, passes: int = 1) -> float:
            flops = 2 * a * b * -(-width // TILE) * TILE
            return gpu.nanoseconds((passes * a * b + (a + b) * width) * element, flops, element)

        widths = list(map(self.width, group))
        apart = cost(widths[0]) + sum(cost(x, 2 if self.letter == "k" else 1) for x in widths[1:])
        copies = sum(gpu.nanoseconds(2 * (a + b) * x * element, 0, element) for x in widths)
        return apart - cost(sum(widths)) - copies

    def fits(self, matmul: _Matmul) -> bool:
        ordered = self.letter != "k" and matmul.call.after
        return not ordered and self.width(matmul) > 0 and self.width(matmul) % ALIGNMENT == 0

    def merge_best(self, group: Sequence[_Matmul]) -> None:
        """As many of the narrowest as saves most, of those that do not need each other."""
        editor, chosen = self.editor, list[_Matmul]()
        for matmul in sorted(filter(self.fits, group), key=self.width):
            calls = [x.call for x in (*chosen, matmul)]
            if not editor.reaches([y for x in calls for y in editor.successors(x)], calls):
                chosen.append(matmul)
        best = max((chosen[:n] for n in range(2, len(chosen) + 1)), key=self.saving, default=None)
        if best and self.saving(best) >= MIN_SAVING_NS:
            self.merge(sorted(best, key=lambda x: editor.position[x.call]))

    def merge_sum(self, terms: Sequence[_Matmul]) -> None:
        editor, calls = self.editor, [term.call for term in terms]
        others = [y for x in calls[:-1] for y in editor.successors(x) if y not in calls]
        if all(map(self.fits, terms)) and self.saving(terms) >= MIN_SAVING_NS:
            if editor.distance(calls[0], calls[-1]) <= REACH and not editor.reaches(others, calls):
                self.merge(terms)

    def merge(self, group: Sequence[_Matmul]) -> None:
        editor, graph, target = self.editor, self.editor.graph, group[0].target
        calls, made = [x.call for x in group], list[Step]()
        after = [token for call in calls for token in call.after if token.owner not in calls]

        def run(step: Step, origin: Step) -> SSAValue:
            step.location = origin.location
            step.set_label(origin.label)
            step.follow(after)
            editor.add(step, near=calls[-1])
            made.append(step)
            return step.results[0]

        def gathered(dims: str, values: Sequence[SSAValue]) -> SSAValue:
            if self.letter not in dims:
                return values[0]
            whole, parts = _side_by_side(values, dims.index(self.letter), keep_order=True)
            joined = graph.empty(whole, "joined")
            for call, value, part in zip(calls, values, parts, strict=True):
                joined = run(MutateOp.of([Mut(graph.view(joined, part)), value]), call)
            return joined

        columns = zip(*(x.values for x in group), strict=True)
        *inputs, (dims, results) = zip(_LETTERS[target], columns, strict=True)
        whole, parts = layout_of(results[0]), list[Layout]()
        if self.letter in dims:
            whole, parts = _side_by_side(results, dims.index(self.letter), keep_order=False)
        merged = CallOp.of([gathered(*x) for x in inputs], target=target, returns=TensorType(whole))
        product = run(merged, calls[-1])
        for call, result, part in zip(calls, results, parts, strict=False):
            own = Mut(graph.empty(layout_of(result), call.label))
            result.replace_all_uses_with(run(MutateOp.of([own, graph.view(product, part)]), call))
        if not parts:
            calls[-1].results[0].replace_all_uses_with(product)
        for call in reversed(calls):
            editor.remove(call, [merged.token])
        read = dict.fromkeys(version_of(value) for step in made for value in step.values)
        editor.settle([*made, *filter(None, map(order_readers, read))])


@dataclass(frozen=True)
class MergeMatmuls(CostedPass):
    """Merge narrow matmuls that share an input, or whose products are added."""

    name = "merge-matmuls"

    def run(self, graph: GraphOp) -> None:
        gpu = self.model().gpu
        with Editor(graph) as editor:
            for first in filter(None, map(_matmul, editor.steps())):
                if len(terms := _terms(first)) > 1:
                    _Merger(editor, gpu, "k").merge_sum(terms)
            for letter in "nm":
                for group in [x for x in _siblings(editor, letter) if len(x) > 1]:
                    fresh = filter(None, (_matmul(x.call) for x in group))  # after earlier merges
                    _Merger(editor, gpu, letter).merge_best(list(fresh))
