"""Imports views, copies, and functional updates.

Every functional update becomes a copy and then an in-place operation on it. That is always right,
and the elide-copies pass removes the copy wherever it can.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from irsched.dialects.index import ONE, ZERO, Index
from irsched.dialects.layout import Layout
from irsched.dialects.ranges import less, maximum, nonnegative
from irsched.dialects.types import layout_of
from irsched.frontend.builder import Ref, Write
from irsched.frontend.importer import Importer, Operation, handles, name_of
from irsched.frontend.symbols import Unsupported
from irsched.passes.lowering import RULES


@handles("aten", "_unsafe_view")
def _view(importer: Importer, op: Operation) -> Ref:
    return importer.view(op.args[0], op.fake_args[0], op.fake)


@handles("aten", "slice select narrow")
def _slice(importer: Importer, op: Operation) -> Any:
    try:
        return _view(importer, op)
    except Unsupported:  # torch cannot tell how bounds that come from data wrap or clamp
        if not importer.functional:
            raise
        target = f"{name_of(op.target)}_copy.{op.target._overloadname}"
        return importer.invoke(target, op.args, op.kwargs, op.fake)


@handles("aten", "t_ transpose_ squeeze_ unsqueeze_ detach_ swapaxes_ swapdims_")
def _view_in_place(importer: Importer, op: Operation) -> Ref:
    ref: Ref = op.args[0]
    whole = ref.storage.input is not None and ref.layout == layout_of(ref.storage.version)
    if whole or ref in importer.hidden:
        raise Unsupported(f"{op.target} changes the shape of an input")
    return ref.seen_as(importer.symbols.layout(op.fake, ref.layout.offset))


def _within_storage(importer: Importer, base: Ref, view: Layout, absolute: bool) -> Ref:
    """as_strided may reach any part of a storage. The graph knows only what its owner covers."""
    owner, estimate = layout_of(base.storage.version), importer.builder.graph.estimate
    importer.builder.graph.declare((), importer.symbols.hints)
    beyond = estimate(view.span) * view.dtype.bytes > estimate(owner.span) * owner.dtype.bytes
    if view.numel != ZERO and (beyond or estimate(view.offset) < 0):
        raise Unsupported("as_strided reaches outside the tensor that it is given")
    if (number := base.storage.input) is None:
        if not owner.is_dense:
            raise Unsupported("as_strided may reach the gaps of a temporary")
    elif absolute:
        offset = importer.input_fakes[number].storage_offset()
        importer.result.offsets[number] = offset if isinstance(offset, int) else offset.node.hint
    return base.seen_as(view)


@handles("aten", "as_strided")
def _as_strided(importer: Importer, op: Operation) -> Ref:
    absolute = op.bound()["storage_offset"] is not None
    return _within_storage(importer, op.args[0], _view(importer, op).layout, absolute)


@handles("aten", "resize_ resize_as_ as_strided_")
@handles("inductor", "accumulate_grad_")
@handles("c10d", "*")
def _beyond_the_model(importer: Importer, op: Operation) -> None:
    raise Unsupported(f"{op.target} changes tensors in a way that the graph does not show")


@handles("aten", "set_ shallow_copy_data_")
def _set(importer: Importer, op: Operation) -> Ref:
    if op.target._overloadname not in ("source_Tensor", "default") or len(op.args) != 2:
        raise Unsupported(f"{op.target} takes a raw storage")
    old, new = op.args
    if old in importer.hidden:
        raise Unsupported(f"{op.target} gives an input a new storage twice")
    if old.storage.input is not None and old.layout == layout_of(old.storage.version):
        importer.builder.call(str(op.target), [Write(old), new], effects=["pinned"])
        old.storage.detached = old.storage is not new.storage
        importer.hidden.append(new)  # the caller can reach it now
    return new  # type: ignore[no-any-return]


@handles("inductor", "resize_storage_bytes_")
def _resize_storage(importer: Importer, op: Operation) -> None:
    ref, size = op.args
    importer.builder.call(str(op.target), [Write(ref), size], effects=["pinned"])


@handles("aten", "empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
def _empty(importer: Importer, op: Operation) -> Any:
    if op.kwargs.get("pin_memory") or "out" in op.kwargs:
        return NotImplemented
    return importer.builder.empty(importer.symbols.layout(op.fake))


@handles("aten", "clone lift_fresh_copy")
def clone(importer: Importer, op: Operation) -> Ref:
    return importer.builder.clone(op.args[0], importer.symbols.layout(op.fake))


@handles("aten", "_to_copy")
def _to_copy(importer: Importer, op: Operation) -> Any:
    if not isinstance(op.args[0], Ref):  # vmap casts Python's numbers
        return NotImplemented
    same = (op.fake.dtype, op.fake.device) == (op.fake_args[0].dtype, op.fake_args[0].device)
    return clone(importer, op) if same and not op.kwargs.get("pin_memory") else NotImplemented


@handles("aten", "copy")
def _copy(importer: Importer, op: Operation) -> Any:
    layout = importer.symbols.layout(op.fake)
    if not isinstance(op.args[1], Ref) or layout.repeats:
        return NotImplemented
    return importer.builder.clone(op.args[1], layout)


@handles("aten", "copy_")
def _copy_in_place(importer: Importer, op: Operation) -> Any:
    if not isinstance(op.args[1], Ref) or op.args[0].layout.device != op.args[1].layout.device:
        return NotImplemented
    into, source = op.args[:2]
    importer.builder.copy(into, source)
    if into.storage.input is not None and source.layout == layout_of(source.storage.version):
        if source.storage.input is None:
            importer.write_backs[source.storage] = (into, source)
    return op.args[0]


@handles("aten", "cat")
def _cat(importer: Importer, op: Operation) -> Any:
    pieces = [piece for piece in op.args[0] if piece.layout.numel != ZERO]
    if not pieces or "out" in op.kwargs:
        return NotImplemented
    if len(pieces) == 1:
        return importer.builder.clone(pieces[0], importer.symbols.layout(op.fake))
    return importer.invoke(str(op.target), [pieces, *op.args[1:]], op.kwargs, op.fake)


def _from_start(position: Any, size: Index) -> Index | None:
    at = Index.of(position or 0)
    return at if nonnegative(at) else maximum(at + size, ZERO) if less(at, 0) else None


def _part(name: str, whole: Layout, shape: tuple[Index, ...], a: dict[str, Any]) -> Layout | None:
    """The view that a scatter replaces. `shape` is that of its source."""
    strides = list(whole.strides)
    if name == "diagonal_scatter":
        first, second = a["dim1"] % whole.rank, a["dim2"] % whole.rank
        offset = (
            a["offset"] * strides[second] if a["offset"] >= 0 else -a["offset"] * strides[first]
        )
        strides = [k for d, k in enumerate(strides) if d not in (first, second)] + [
            strides[first] + strides[second]
        ]
        return replace(whole, shape=shape, strides=tuple(strides), offset=offset)
    dim = a["dim"] % whole.rank
    start = _from_start(a["start" if name == "slice_scatter" else "index"], whole.shape[dim])
    strides[dim : dim + 1] = [strides[dim] * a["step"]] if name == "slice_scatter" else []
    if start is None:
        return None
    return replace(whole, shape=shape, strides=tuple(strides), offset=start * whole.strides[dim])


@handles("aten", "slice_scatter select_scatter diagonal_scatter")
def _scatter_view(importer: Importer, op: Operation) -> Any:
    source, whole = op.args[1], importer.symbols.layout(op.fake)
    part = _part(op.target._opname, whole, source.layout.shape, op.bound())
    if part is None or whole.repeats:
        return NotImplemented
    if part.same_elements(whole):
        return importer.builder.clone(source, whole)
    result = importer.builder.clone(op.args[0], whole)
    if part.numel != ZERO:
        importer.builder.copy(result.seen_as(part), source)
    return result


@handles("aten", "as_strided_scatter")
def _scatter_strided(importer: Importer, op: Operation) -> Ref:
    named, base = op.bound(), op.args[0]
    start, own = named["storage_offset"], op.fake_args[0].storage_offset()
    offset = ZERO if start is None else Index.of(start) - importer.symbols.index(own)
    shape, strides = (tuple(map(Index.of, named[key])) for key in ("size", "stride"))
    result = clone(importer, op)
    part = replace(result.layout, shape=shape, strides=strides, offset=offset)
    if start is not None and base.storage.input is not None:
        _within_storage(importer, base, base.layout, absolute=True)
    importer.builder.copy(_within_storage(importer, result, part, absolute=False), op.args[1])
    return result


def _in_place(importer: Importer, op: Operation, into: Ref) -> Ref:
    name = op.target._opname.removeprefix("_unsafe_").removesuffix("_functional")
    args = [Write(into), *op.args[1:]]
    target = f"aten.{name}_"
    importer.invoke(target, args, op.kwargs, None, importer.effects_of(op, writes=True))
    return into


@handles("aten", "index_put _unsafe_index_put index_add index_copy index_fill")
@handles("aten", "scatter scatter_add scatter_reduce masked_scatter")
def _update(importer: Importer, op: Operation) -> Any:
    if "out" in op.kwargs or not importer.symbols.layout(op.fake).is_injective:
        return NotImplemented
    return _in_place(importer, op, clone(importer, op))


@handles("aten", "addmm baddbmm")
def _accumulate_product(importer: Importer, op: Operation) -> Any:
    """The library would copy a full-sized addend into the result itself."""
    whole = "out" not in op.kwargs and op.target._overloadname == "default"
    if whole and op.args[0].layout.shape == (layout := importer.symbols.layout(op.fake)).shape:
        if layout.shape[0] != ONE and not op.args[0].layout.repeats:
            return _update(importer, op)
    return NotImplemented


@handles(
    "aten", "bernoulli uniform normal_functional exponential cauchy log_normal geometric random"
)
def _random_fill(importer: Importer, op: Operation) -> Any:
    layout = importer.symbols.layout(op.fake)
    reads_self = op.target is torch.ops.aten.bernoulli.default
    if reads_self or "out" in op.target._overloadname or not layout.is_injective:
        return NotImplemented
    # Which element gets which number depends on the strides of the tensor that eager fills.
    filled = replace(op.args[0].layout, offset=ZERO) if importer.functional else layout
    if filled.same_elements(layout) or not filled.is_injective:
        return _in_place(importer, op, importer.builder.empty(layout))
    return importer.builder.clone(_in_place(importer, op, importer.builder.empty(filled)), layout)


_FOREACH = {"norm": "linalg_vector_norm", "maximum": "clamp_min", "minimum": "clamp_max"}


@handles("aten._foreach", "*")
def _foreach(importer: Importer, op: Operation) -> Any:
    """One operation for each tensor. Fusion and packing put them together again."""
    spelled = op.target._opname.removeprefix("_foreach_")
    name, in_place = spelled.removesuffix("_"), spelled.endswith("_")
    name = _FOREACH.get(name, name)
    named = op.bound()
    if name not in RULES or "out" in named or isinstance(named.get("scalars"), Ref):
        return NotImplemented
    keywords: dict[str, Any] = {key: named.pop(key) for key in ("alpha", "dtype") if key in named}
    if name in ("addcmul", "addcdiv"):
        keywords["value"] = named.popitem()[1]
    lists = [value for value in named.values() if isinstance(value, list | tuple)]
    results = []
    for n in range(len(lists[0])):
        args, values = (
            [x[n] if isinstance(x, list | tuple) else x for x in given.values()]
            for given in (named, keywords)
        )
        if name == "copy":
            into = (
                args[0] if in_place else importer.builder.empty(importer.symbols.layout(op.fake[n]))
            )
            importer.builder.copy(into, args[1])
            results.append(into)
            continue
        args[0] = Write(args[0]) if in_place else args[0]
        kwargs, fake = dict(zip(keywords, values, strict=True)), None if in_place else op.fake[n]
        results.append(importer.invoke(f"aten.{name}{'_' * in_place}", args, kwargs, fake))
    return op.args[0] if in_place else results
