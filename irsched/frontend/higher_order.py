"""Imports higher-order operators, and the markers of `irsched.control_deps`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor, fx
from torch._higher_order_ops.auto_functionalize import (
    get_mutable_args,
    read_view_information_from_args,
)
from torch._higher_order_ops.triton_kernel_wrap import triton_kernel_wrapper_mutation
from torch._ops import OpOverload
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten
from xdsl.ir import SSAValue

from irsched.dialects.arguments import Tree, map_leaves
from irsched.dialects.collectives import Collective
from irsched.dialects.errors import IRError, place
from irsched.dialects.graph import producer_of
from irsched.dialects.index import Index
from irsched.dialects.ranges import nonnegative
from irsched.frontend.autocast import with_casts
from irsched.frontend.builder import Ref, Write
from irsched.frontend.dynamo_nodes import modules_in, overwritten_inputs
from irsched.frontend.importer import Importer, Operation, handles, name_of
from irsched.frontend.symbols import Unsupported

_OF_CLONING = ("tensors_to_clone", "tensor_bases")


def _operators_in(value: Any) -> Iterator[Any]:
    if isinstance(value, fx.GraphModule):
        yield from (node.target for module in modules_in(value) for node in module.graph.nodes)
    elif isinstance(value, OpOverload):
        yield value


def _writes_an_operand(body: Any) -> bool:
    return isinstance(body, fx.GraphModule) and any(map(overwritten_inputs, modules_in(body)))


def _traced_parts(result: Any, shape: Tree) -> list[Any]:
    """The leaves that tracing saw. It may know only those that the graph uses."""
    if not isinstance(shape, tuple):
        return [result]
    return [leaf for pair in zip(result, shape, strict=False) for leaf in _traced_parts(*pair)]


def _opaque(
    target: Callable[..., Any], template: list[Any], slots: list[int], spec: Any, shape: Tree
) -> Any:
    def call(*operands: Any) -> list[Any]:
        filled = list(template)
        for slot, operand in zip(slots, operands, strict=True):
            filled[slot] = operand
        args, kwargs = tree_unflatten(filled, spec)
        # The graph may overwrite a result, so it must not be an argument handed back.
        taken = {x.untyped_storage()._cdata for x in operands if isinstance(x, Tensor)}
        result = target(*args, **kwargs)
        results = _traced_parts(result, shape) if shape else tree_leaves(result)
        for n, result in enumerate(results):
            if isinstance(result, Tensor):
                results[n] = result.clone() if result.untyped_storage()._cdata in taken else result
                taken.add(result.untyped_storage()._cdata)
        return results

    return call


@handles("higher_order", "*")
def call_opaque(importer: Importer, op: Operation) -> Any:
    """Leaves the operator to torch. All that is not a value goes into a function, as an input."""
    flat, spec = tree_flatten((op.args, op.kwargs))
    slots = [n for n, x in enumerate(flat) if isinstance(x, Ref | Write | SSAValue | Index)]
    template = [None if n in slots else x for n, x in enumerate(flat)]
    if not importer.functional and any(map(_writes_an_operand, template)):
        raise Unsupported(f"a body of {op.target} writes to a tensor from outside it")
    inner = [name_of(target) for x in template for target in _operators_in(x)]
    communicates = any("c10d" in name or "_dtensor" in name for name in inner)
    effects = [*op.effects, "random", *["collective"] * communicates]
    known = map_leaves(lambda _: None, op.fake)
    function = importer.bind(
        _opaque(op.target, list(map(with_casts, template)), slots, spec, known),
        name_of(op.target).partition(".")[2],
    )
    fakes, shape = tree_flatten(op.fake)
    operands = [function, *(flat[slot] for slot in slots)]
    results = importer.invoke(
        "python.call", operands, {}, fakes if op.fake is not None else None, effects
    )
    return tree_unflatten(results, shape) if op.fake is not None else None


@handles("higher_order", "invoke_subgraph")
def _invoke_subgraph(importer: Importer, op: Operation) -> Any:
    return importer.inline(op.args[0], op.args[2:])


@handles("higher_order", "with_effects")
def _with_effects(importer: Importer, op: Operation) -> Any:
    token, target, *args = op.args
    if not isinstance(target, OpOverload):
        return call_opaque(importer, replace(op, effects=("ordered",)))
    several = len(target._schema.returns) > 1
    fakes = [*(op.fake or ()), None, None][1:]
    fake = tuple(fakes[: len(target._schema.returns)]) if several else fakes[0]
    inner = Operation(target, args, op.kwargs, op.fake_args[2:], op.fake_kwargs, fake, ("ordered",))
    result = importer.apply(inner)
    return (token, *result) if several else (token, result)


def _own_copy(importer: Importer, ref: Ref | None, fake: Tensor | None) -> Ref | None:
    return (
        importer.builder.clone(ref, importer.symbols.layout(fake))
        if ref and fake is not None
        else None
    )


def _moved(tree: Tree, originals: list[Any], copies: list[Any]) -> Tree:
    """An argument that is only read sees what the operator writes to the same memory."""

    def moved(x: Any) -> Any:
        for old, new in zip(originals, copies, strict=True):
            if isinstance(x, Ref) and old and x.storage is old.storage:
                part, whole = x.layout, old.layout
                if part == whole:
                    return new
                shift = part.offset - whole.offset
                within = nonnegative(shift) and nonnegative(whole.span - part.span)
                if within and part.dtype is whole.dtype and new.layout.strides == whole.strides:
                    return x if part.apart_from(whole) else new.seen_as(replace(part, offset=shift))
        return x

    return map_leaves(moved, tree)


def _call_in_place(
    importer: Importer, op: Operation, kwargs: dict[str, Any], updated: list[Any]
) -> Any:
    """Calls the operator that auto_functionalized wraps. Gives its results, then `updated`."""
    target, count = op.args[0], max(1, len(op.args[0]._schema.returns))
    fakes = [*op.fake, *[None] * count][:count]
    inner = replace(op, target=target, args=(), kwargs=kwargs)
    writes = get_mutable_args(target)[0]
    marked = {
        name: map_leaves(lambda x: Write(x) if x else x, value) if name in writes else value
        for name, value in kwargs.items()
    }
    effects = importer.effects_of(inner, writes=True)
    result = importer.invoke(
        str(target), (), marked, tuple(fakes) if count > 1 else fakes[0], effects
    )
    return [*(result if count > 1 else [result]), *updated]


@handles("higher_order", "auto_functionalized")
def _auto_functionalized(importer: Importer, op: Operation) -> Any:
    kwargs, names = dict(op.kwargs), get_mutable_args(op.args[0])[0]
    for name in names:
        value, fake = kwargs[name], op.fake_kwargs[name]
        if isinstance(value, list | tuple):
            kwargs[name] = [_own_copy(importer, *pair) for pair in zip(value, fake, strict=True)]
        else:
            kwargs[name] = _own_copy(importer, value, fake)
    return _call_in_place(importer, op, kwargs, [kwargs[name] for name in names])


def _call_with_outs(importer: Importer, op: Operation, names: list[str]) -> Any:
    """An operator that is tagged `out` only writes those arguments, so they start empty."""
    outs = [importer.builder.empty(importer.symbols.layout(x)) for x in tree_leaves(op.fake)]
    own = {x.name for x in op.args[0]._schema.arguments}
    kwargs = {name: x for name, x in op.kwargs.items() if name in own}
    kwargs |= zip(names, outs, strict=True)
    _call_in_place(importer, replace(op, fake=()), kwargs, [])
    return outs[0] if isinstance(op.fake, Tensor) else outs


@handles("higher_order", "auto_functionalized_v2")
def _auto_functionalized_v2(importer: Importer, op: Operation) -> Any:
    if not isinstance(op.args[0], OpOverload):
        return call_opaque(importer, op)
    names, types = get_mutable_args(op.args[0])
    if any(f"_{name}_dtype" in op.kwargs for name in names):
        return _call_with_outs(importer, op, names)
    fake_kwargs = dict(op.fake_kwargs)
    fakes = fake_kwargs.pop("_all_bases")
    bases = [
        _own_copy(importer, *pair) for pair in zip(op.kwargs["_all_bases"], fakes, strict=True)
    ]
    views = read_view_information_from_args(names, types, fake_kwargs, fakes)

    def regenerated(info: Any) -> Ref | None:
        base = info and bases[info.base_index]
        return base and importer.view(base, fakes[info.base_index], info.regenerate_view(fakes))

    kwargs = {name: _moved(op.kwargs[name], op.kwargs["_all_bases"], bases) for name in fake_kwargs}
    kwargs |= {name: map_leaves(regenerated, info) for name, info in views.items()}
    return _call_in_place(importer, op, kwargs, bases)


def _launch_user_kernel(
    importer: Importer, op: Operation, written: Collection[str]
) -> dict[str, Any]:
    settings = {name: value for name, value in op.kwargs.items() if name not in _OF_CLONING}
    settings["kwargs"] = {
        name: Write(value) if name in written else value
        for name, value in op.kwargs["kwargs"].items()
    }
    call_opaque(
        importer, replace(op, target=triton_kernel_wrapper_mutation, kwargs=settings, fake=None)
    )
    return {name: op.kwargs["kwargs"][name] for name in written}


@handles("higher_order", "triton_kernel_wrapper_functional")
def _user_kernel(importer: Importer, op: Operation) -> Any:
    given, written = op.kwargs["kwargs"], op.kwargs["tensors_to_clone"]
    fakes = {given[name]: op.fake_kwargs["kwargs"][name] for name in written}
    copies = {ref: _own_copy(importer, ref, fake) for ref, fake in fakes.items()}
    arguments = {
        name: copies[x] if name in written else _moved(x, list(copies), list(copies.values()))
        for name, x in given.items()
    }
    return _launch_user_kernel(
        importer, replace(op, kwargs=op.kwargs | {"kwargs": arguments}), written
    )


@handles("higher_order", "triton_kernel_wrapper_mutation")
def _user_kernel_in_place(importer: Importer, op: Operation) -> None:
    tensors = {name: x for name, x in op.kwargs["kwargs"].items() if isinstance(x, Ref)}
    _launch_user_kernel(importer, op, [name for name, x in tensors.items() if not x.layout.repeats])


def _start_behind(importer: Importer, ref: Ref) -> Collective:
    """The nearest collective that a tensor comes from."""
    if ref.storage.filler:
        return ref.storage.filler
    steps = [producer_of(ref.storage.version)]
    for step in filter(None, steps):
        if isinstance(step, Collective):
            return step
        steps += [x for x in map(producer_of, step.values) if x not in steps]
    at = place(importer.builder.location) if importer.builder.location else ""
    raise IRError("irsched.started needs the result of a collective in the same graph", at)


@handles("irsched", "enter_order")
def _enter_order(importer: Importer, op: Operation) -> None:
    finished, started = op.args
    tokens = [_start_behind(importer, ref).token for ref in started]
    for ref in finished:
        step = ref.unwaited or producer_of(importer.builder.value(ref))
        tokens += [step.token] if step else ref.storage.arrival
    importer.builder.enter(tokens)


@handles("irsched", "exit_order")
def _exit_order(importer: Importer, op: Operation) -> None:
    importer.builder.scopes.pop()
