"""Corrects what torch's tracing would silently make differ from eager."""

from __future__ import annotations

import re
from collections import Counter
from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch._functorch._aot_autograd.functional_utils import from_fun
from torch._prims_common import is_contiguous_or_false, is_non_overlapping_and_dense_or_false
from torch._subclasses import FakeTensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_leaves, tree_map_only

from irsched.frontend.dynamo_nodes import (
    called,
    modules_in,
    schema_of,
    storages_of,
    tensors_of,
    written_by,
)

_IN_PLACE_COLLECTIVE = re.compile(r'_functional_collectives\.py", line \d+, in \w+_inplace\b')
_WRITES_A_LIST = re.compile(r"_foreach_\w+_|_amp_foreach_\w+_")
_CONTIGUOUS_DRAWS = ("bernoulli", "normal", "poisson")
_data_of: Any = vars(torch._C._autograd)["_get_data_attr"]  # whose writes autograd does not count
auto_functionalize: Any = import_module("torch._higher_order_ops.auto_functionalize")
_traced_slice = auto_functionalize.try_use_slice
_traced_views = auto_functionalize.write_view_information_to_args


def hide_collectives_from_autograd(module: fx.GraphModule) -> None:
    """In eager a gradient passes `dist.all_reduce(x)` unchanged. Dynamo would reduce that too."""
    for part in modules_in(module):
        copies = [
            copy
            for copy in part.graph.find_nodes(op="call_method", target="copy_")
            if _IN_PLACE_COLLECTIVE.search(copy.stack_trace or "")
            if getattr(copy.meta.get("example_value"), "requires_grad", False)
        ]
        for copy in copies:
            copy.replace_all_uses_with(copy.all_input_nodes[0])
            with part.graph.inserting_before(copy):
                copy.args = tuple(part.graph.call_function(_data_of, (x,)) for x in copy.args)
        if copies:
            part.recompile()


def _loses_strides(node: fx.Node, target: Any) -> bool:
    if type(target) is not FakeTensor or is_contiguous_or_false(target):
        return False
    name, schema = called(node), schema_of(node)
    if schema and not schema.name.startswith("aten::"):
        return False
    dense = is_non_overlapping_and_dense_or_false(target)
    if not name.endswith("_"):  # as `+=`, an assignment and `inplace=True`
        keys = tree_leaves(node.args[1]) if name == "setitem" else []
        masks = (x for key in keys if isinstance(key, fx.Node) for x in tensors_of(key))
        listed = any(isinstance(key, bool) for key in keys)
        return not dense or listed or any(x.dtype is torch.bool for x in masks)
    packet: Any = getattr(torch.ops.aten, name, None)
    if not packet or name in ("copy_", "requires_grad_"):
        return False
    tags = {tag for x in packet.overloads() for tag in getattr(packet, x).tags}
    if torch.Tag.inplace_view in tags:
        return False
    return not (dense and torch.Tag.pointwise in tags) or name == "masked_fill_"


def keep_strides_through_writes(module: fx.GraphModule) -> None:
    """Traced, a write gives its target the strides of a new tensor, so that a `reshape` may be a
    view where eager copies, or the reverse. A write through a slice keeps them.
    """
    for part in modules_in(module):
        nodes = [x for x in part.graph.nodes if x.op in ("call_function", "call_method")]
        count = len(part.graph.nodes)
        for node in nodes:
            for target in dict.fromkeys(written_by(node)):
                if _loses_strides(node, value := target.meta.get("example_value")):
                    if node.meta.get("example_value") is value:
                        node.replace_all_uses_with(target)
                    with part.graph.inserting_before(node):
                        whole = part.graph.call_function(torch.ops.aten.slice.Tensor, (target,))
                    node.replace_input_with(target, whole)
        if len(part.graph.nodes) > count:
            part.recompile()


def draw_into_new_tensors(module: fx.GraphModule) -> None:
    """Traced, these keep their arguments' strides, but eager's results are contiguous."""
    for part in modules_in(module):
        calls = (x for x in part.graph.nodes if x.op.startswith("call") and not any(written_by(x)))
        for node in (draws := [x for x in calls if called(x) in _CONTIGUOUS_DRAWS]):
            with part.graph.inserting_before(node):
                for x in filter(tensors_of, node.all_input_nodes):
                    node.replace_input_with(x, part.graph.call_method("contiguous", (x,)))
        if draws:
            part.recompile()


def _member(argument: Any, n: int) -> Any:
    """What a `_foreach` call on its nth tensors alone takes."""
    return [argument[n]] if isinstance(argument, list | tuple) else argument


def _members_alias(node: fx.Node) -> bool:
    """Whether it overwrites a storage that another place in its lists has too."""
    given = (*node.args, *node.kwargs.values())
    lists = [x for x in given if isinstance(x, list | tuple)]
    others = [x for x in given if isinstance(x, fx.Node)]
    places = Counter[int]()
    for members in zip(*lists, strict=True):
        nodes = (x for x in (*members, *others) if isinstance(x, fx.Node))
        places.update(set().union(*map(storages_of, nodes)))
    return any(places[storage] > 1 for x in written_by(node) for storage in storages_of(x))


def part_aliased_lists(module: fx.GraphModule) -> None:
    """Traced, a `_foreach` write reads all its lists first, where eager takes them in turn."""
    for part in modules_in(module):
        nodes = [x for x in part.graph.nodes if _WRITES_A_LIST.fullmatch(called(x))]
        for node in (aliased := list(filter(_members_alias, nodes))):
            targets: Any = node.args[0] if node.args else node.kwargs["self"]
            with part.graph.inserting_before(node):
                for n in range(len(targets)):
                    single = part.graph.node_copy(node)
                    single.args = tuple(_member(x, n) for x in node.args)
                    single.kwargs = {k: _member(x, n) for k, x in node.kwargs.items()}
                node.replace_all_uses_with(part.graph.call_function(list, (targets,)))
            part.graph.erase_node(node)
        if aliased:
            part.recompile()


def _slice_of(base: Tensor, view: Tensor) -> Any:
    """Torch counts its start from the start of the storage, but takes it from the base."""
    if (found := _traced_slice(base, view)) is None:
        return None
    dim, shift = found[0], view.storage_offset() - base.storage_offset()
    start = shift // view.stride(dim)
    exact = statically_known_true(shift == start * view.stride(dim))
    return (dim, start, start + view.shape[dim]) if exact else None


def _describe_views(names: list[str], types: Any, kwargs: dict[str, Any], indices: Any) -> None:
    """A write may give a base other strides, which only the value inside its wrapper shows."""
    given, bases = {name: kwargs[name] for name in names}, dict[int, Any]()

    def current(wrapper: Tensor) -> Any:
        value, base = from_fun(wrapper), auto_functionalize.get_base(wrapper)
        bases[id(value)] = base if base is None else from_fun(base)
        return value

    kwargs.update(tree_map_only(Tensor, current, given))
    patches: Any = {"get_base": lambda value: bases[id(value)], "try_use_slice": _slice_of}
    with mock.patch.multiple(auto_functionalize, **patches):
        _traced_views(names, types, kwargs, indices)
    kwargs.update(given)


def overwritten_views_located() -> AbstractContextManager[object]:
    """Torch misplaces a view that a custom operator overwrites, if its base is a slice itself."""
    return mock.patch.object(auto_functionalize, _traced_views.__name__, _describe_views)
