"""Turns each call that has a rule into a kernel. The others stay calls."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from xdsl.ir import SSAValue

from irsched.dialects.arguments import Mut, Tree, map_leaves
from irsched.dialects.graph import GraphOp
from irsched.dialects.index import ZERO
from irsched.dialects.nest import Nest, normalised
from irsched.dialects.ops import CallOp, MutateOp
from irsched.dialects.races import find_race
from irsched.dialects.ranges import CACHED
from irsched.dialects.scalar import Rewrite, const
from irsched.dialects.step import ConstantOp, Step
from irsched.dialects.types import is_tensor, layout_of
from irsched.passes.editor import Editor, GraphPass, order_readers
from irsched.passes.expansion import Expansion
from irsched.passes.lowering import RULES
from irsched.passes.lowering.rule import Declined, require

_SHORT = {"_to_copy": "cast", "convert_element_type": "cast", "linalg_vector_norm": "norm"}


def operator_name(call: Step) -> str:
    """`add` for `aten.add.Tensor`, and nothing for an operator that is not torch's own."""
    namespace, name, *_ = f"{call.target}.".split(".")
    return name if namespace in ("aten", "prims") else ""


@dataclass(frozen=True)
class _Application:
    """A rule with its arguments. `spelled` tells apart numbers that compare equal."""

    name: str
    args: tuple[Tree, ...]
    kwargs: tuple[tuple[str, Tree], ...]
    spelled: str


@lru_cache(maxsize=CACHED)
def _nest_for(application: _Application) -> Nest | None:
    try:
        nest = normalised(RULES[application.name](*application.args, **dict(application.kwargs)))
    except Declined:
        return None
    except (TypeError, AttributeError, ValueError, IndexError):
        return None  # another overload's arguments, or wrong ones, which torch will explain
    return None if find_race([nest]) else nest


class _Lowering:
    """One call on its way to a kernel."""

    def __init__(self, editor: Editor, call: CallOp) -> None:
        self.editor, self.call, self.expansion = editor, call, Expansion(editor, call)
        self.buffers = self.expansion.buffers

    def run(self, atomics: bool) -> None:
        call, name = self.call, operator_name(self.call)
        args, kwargs = call.spelled()
        in_place = name.endswith("_") and not name.startswith("__")
        require(call.arguments.written == ((0,) if in_place else ()))
        require(all(map(is_tensor, call.fresh)) and bool(call.fresh) != in_place)
        # An in-place operator with no rule of its own is its functional form and then a copy.
        via_copy = in_place and name not in RULES
        name = name.removesuffix("_") if via_copy else name
        require(name in RULES)
        args, values = map_leaves(
            lambda x: self.expansion.tensor(x) if isinstance(x, SSAValue) else x,
            (args, (*kwargs.values(),)),
        )
        layouts = [layout_of(call.values[0]).packed()] if via_copy else map(layout_of, call.fresh)
        outs = tuple(map(self.expansion.new, layouts))
        if outs:
            args = (outs[0] if len(outs) == 1 else outs, *args)
        keywords = tuple(zip(kwargs, values, strict=True))
        nest = _nest_for(_Application(name, args, keywords, repr(call.arguments.values)))
        if not nest or (not atomics and any(not store.direct for store in nest.stores)):
            raise Declined
        self.replace(self.folded(nest), [self.buffers[out.buffer] for out in outs], name)

    def folded(self, nest: Nest) -> Nest:
        """Writes constants of one element into the code."""
        known: dict[int, Any] = {}
        for slot, value in enumerate(self.buffers):
            if isinstance(owner := value.owner, ConstantOp) and layout_of(value).numel.value == 1:
                known[slot] = (layout_of(value).dtype, owner.elements.data.values[0])
        if not known:
            return nest

        def fold(load: Any) -> Any:
            dtype, number = known.get(load.buffer, (None, 0))
            exact = dtype is load.dtype and dtype is dtype.arithmetic and not load.address.lookups
            return const(number, load.dtype) if exact else load

        rewrite = Rewrite({}, fold)
        folded = normalised(nest.with_stores([store.rewritten(rewrite) for store in nest.stores]))
        return nest if find_race([folded]) else folded

    def replace(self, nest: Nest, outputs: Sequence[SSAValue], name: str) -> None:
        editor, call = self.editor, self.call
        kernel = self.expansion.kernel(nest, _SHORT.get(name, name.strip("_")))
        results = [kernel.next_versions[output] for output in outputs]
        if call.written and results:
            editor.add(kernel, near=call)
            copy = MutateOp.of([Mut(call.values[0]), results[0]], location=call.location)
            copy.set_label(call.label)
            editor.replace([call], copy, near=call)
            order_readers(copy.overwritten[0])
            return
        for old, new in zip(call.fresh, results, strict=True):
            old.replace_all_uses_with(new)
        editor.replace([call], kernel, near=call)


def _cat_by_copies(editor: Editor, call: CallOp) -> None:
    """Too many pieces for one kernel. Their producers may yet write straight into the result."""
    args, kwargs = call.spelled()
    dim, pieces = args[1] if len(args) > 1 else kwargs.get("dim", 0), call.values
    if call.written or len(call.fresh) != 1 or not all(map(is_tensor, (*pieces, *call.fresh))):
        return
    whole, start, parts = layout_of(call.fresh[0]), ZERO, []
    for layout in map(layout_of, pieces):
        if not isinstance(dim, int) or not whole.rank or layout.rank != whole.rank:
            return
        parts.append(part := whole.narrow(dim % whole.rank, start, layout.shape[dim % whole.rank]))
        start += layout.shape[dim % whole.rank]
        if (part.dtype, part.shape, part.device) != (layout.dtype, layout.shape, layout.device):
            return
    version, copies = editor.graph.empty(whole, call.label), []
    for piece, part in zip(pieces, parts, strict=True):
        into = Mut(editor.graph.view(version, part))
        copies.append(copy := MutateOp.of([into, piece], after=call.after, location=call.location))
        copy.set_label(call.label)
        editor.add(copy, near=call)
        version = copy.results[0]
    call.fresh[0].replace_all_uses_with(version)
    editor.remove(call, [copy.token for copy in copies])


@dataclass(frozen=True)
class LowerToKernels(GraphPass):
    """Turn pointwise ops, reductions, cat, gather and scatter into kernels."""

    name = "lower-to-kernels"
    deterministic: bool = False  # leaves scatters to torch, which can make them repeatable

    def run(self, graph: GraphOp) -> None:
        with Editor(graph) as editor:
            binders = set(editor.binders.values())
            for call in editor.steps():
                if isinstance(call, CallOp) and not call.effects and call not in binders:
                    try:
                        _Lowering(editor, call).run(atomics=not self.deterministic)
                    except Declined:
                        if operator_name(call) == "cat":
                            _cat_by_copies(editor, call)
