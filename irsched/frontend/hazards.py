"""Finds the graphs that AOTAutograd would silently get wrong, which are better left to eager.

It undoes a view to learn what a write did to the base. That goes wrong for a view that repeats
elements or skips some. And it lays a gradient out like its result, even if that overlaps itself.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, fx
from torch._higher_order_ops.invoke_subgraph import invoke_subgraph
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.utils._pytree import tree_leaves

from irsched.dialects.errors import IRError
from irsched.frontend.dynamo_nodes import (
    UPDATING_STATISTICS,
    called,
    modules_in,
    schema_of,
    storages_of,
    tensors_of,
    written_by,
)

_guards: Any = torch._C._dynamo.guards
_SYMBOLIC = (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
_NOT_INVERTIBLE = (
    *("unfold", "expand", "expand_as", "broadcast_to", "broadcast_tensors"),
    *("unsafe_chunk", "unsafe_split", "unsafe_split_with_sizes"),
)
_DETACHING = ("detach", "_get_data_attr")


def _slides(tensor: Tensor) -> bool:
    """As after `unfold`: it has more elements than addresses, even apart from `expand`."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    moving = [(size, stride) for size, stride in steps if not statically_known_true(stride == 0)]
    span = 1 + sum((size - 1) * stride for size, stride in moving)
    return statically_known_true(span < math.prod(size for size, _ in moving))


def _overlaps_itself(tensor: Tensor) -> bool:
    return _slides(tensor) or any(
        statically_known_true(stride == 0) and statically_known_true(size > 1)
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )


def _views_a_differentiable_result(tensor: Tensor) -> bool:
    return tensor._base is not None and tensor._base.grad_fn is not None


def _is_one_of_several_views(tensor: Tensor) -> bool:
    """As `chunk` and `unbind` give, and autograd tracks."""
    autograd: Any = torch._C._autograd
    return (
        _views_a_differentiable_result(tensor)
        and autograd._get_creation_meta(tensor) == autograd.CreationMeta.MULTI_OUTPUT_NODE
    )


def _share_memory(a: fx.Node, b: fx.Node) -> bool:
    return not storages_of(a).isdisjoint(storages_of(b))


def _cannot_be_undone(view: fx.Node, source: fx.Node) -> bool:
    if called(view) == "as_strided":  # which may reach into the gaps
        return not all(map(is_non_overlapping_and_dense_or_false, tensors_of(source)))
    return called(view) in _NOT_INVERTIBLE


def _is_placed_in_an_input(node: fx.Node, inputs: Iterable[fx.Node]) -> bool:
    """By an offset from the start of the storage, where that input may lie elsewhere next time."""
    placed = called(node) == "as_strided" and (node.args[3:] or "storage_offset" in node.kwargs)
    return bool(placed) and any(_share_memory(node, x) for x in inputs)


def _unbacked(nodes: Iterable[fx.Node]) -> set[Any]:
    values = tree_leaves([node.meta.get("example_value", node.meta.get("val")) for node in nodes])
    return set(free_unbacked_symbols([x for x in values if isinstance(x, _SYMBOLIC)]))


def confused_region_in(module: fx.GraphModule) -> str | None:
    """Torch gives the sizes that a region reads from data one name for all its calls."""
    calls = Counter(
        getattr(owner, node.args[0].target)
        for owner in modules_in(module)
        for node in owner.graph.find_nodes(op="call_function", target=invoke_subgraph)
    )
    reason = None
    for region in (region for region, count in calls.items() if count > 1):
        nodes = [node for part in modules_in(region) for node in part.graph.nodes]
        given = _unbacked(region.graph.find_nodes(op="placeholder"))
        if _unbacked(region.graph.output_node().all_input_nodes) - given:
            raise IRError(  # even the graph that Dynamo gives may be wrong
                "a nested_compile_region that returns a size from data is called twice, and torch "
                "confuses the calls: remove that decorator"
            )
        if _unbacked(nodes) - given or "item" in map(called, nodes):
            reason = "it calls a nested_compile_region twice that reads sizes or numbers from data"
    return reason


def _is_view_of(node: fx.Node, base: fx.Node) -> bool:
    """By the calls that lead to it, since the example of `base` may have a new storage by now."""
    while called(node) in _DETACHING or any(x._is_view() for x in tensors_of(node)):
        if not node.all_input_nodes:
            break
        if (node := node.all_input_nodes[0]) is base:
            return True
    return False


def _hazard_of_call(node: fx.Node, inputs: list[fx.Node]) -> str | None:
    name = called(node)
    if _is_placed_in_an_input(node, inputs) and any(x.requires_grad for x in tensors_of(node)):
        return "it takes a gradient through as_strided with an offset"
    if name.startswith("_foreach_addc"):  # which torch cannot trace
        scalars = (
            x for x in (*node.args[3:], node.kwargs.get("scalars")) if isinstance(x, fx.Node)
        )
        if any(x.dim() for given in scalars for x in tensors_of(given)):
            return f"{name} takes its scalars from a tensor"
    if name in UPDATING_STATISTICS and not any(part.users for part in node.users):
        return f"it calls {name} only for the running statistics"
    if name in ("set_", "shallow_copy_data_"):
        earlier = (x for x in node.graph.output_node().all_input_nodes if x < node)
        if any(_is_view_of(x, node.all_input_nodes[0]) for x in earlier):
            return "it returns a view from before an assignment to .data"
    return None


def _mixed_aliases(node: fx.Node, detached: dict[fx.Node, fx.Node]) -> str | None:
    """An operator's writes are traced on one base for each argument, in that base's dtype."""
    if not (schema := schema_of(node)):
        return None
    written = list(written_by(node))
    sharing: dict[int, list[fx.Node]] = {key: [] for x in written for key in storages_of(x)}
    for argument in written if schema.name.startswith("aten::") else node.all_input_nodes:
        for key in storages_of(argument) & sharing.keys():
            sharing[key].append(argument)
    for group in sharing.values():
        if len(set(map(detached.get, group))) > 1:
            return "it writes to a tensor in a call that takes what was detached from it"
        views = [x for argument in group for x in tensors_of(argument)]
        if len({x.dtype for view in views for x in (view, view._base) if x is not None}) > 1:
            return f"it writes to memory that {schema.name} sees in two dtypes"
    return None


def hazard_in(module: fx.GraphModule) -> str | None:
    """Says what is wrong with a graph from Dynamo, if anything is."""
    if reason := confused_region_in(module):
        return reason
    through: dict[fx.Node, str] = {}  # the views that come by way of such a view
    detached: dict[fx.Node, fx.Node] = {}  # each view that has another base, and that base
    overwritten: set[int] = set()
    inputs = module.graph.find_nodes(op="placeholder")
    for node in module.graph.nodes:
        if node.op not in ("call_function", "call_method"):
            continue
        if reason := _hazard_of_call(node, inputs) or _mixed_aliases(node, detached):
            return reason
        for target in written_by(node):
            if target in through:
                return f"it writes through {through[target]}"
            if called(node).startswith("_foreach"):  # whose gradient would be skipped
                if any(map(_views_a_differentiable_result, tensors_of(target))):
                    return f"it writes to a differentiable view with {called(node)}"
            overwritten |= storages_of(target)
        for source in node.all_input_nodes:
            view = called(node) if _cannot_be_undone(node, source) else through.get(source)
            base = node if called(node) in _DETACHING else detached.get(source)
            if view and _share_memory(source, node):
                through[node] = view
            if base and _share_memory(source, node):
                detached[node] = base
    for node in inputs if overwritten else ():
        if storages_of(node) & overwritten and any(map(_overlaps_itself, tensors_of(node))):
            return "it writes to an input whose elements overlap"
    results = module.graph.output_node().all_input_nodes
    if any(x.requires_grad and _slides(x) for node in results for x in tensors_of(node)):
        return "it returns a differentiable view whose elements overlap"
    for node in results:
        if node in detached and any(map(_views_a_differentiable_result, tensors_of(node))):
            return "it returns a view of a detached tensor that a write has made differentiable"
    # Such a view would be rebuilt on the wrong base, which can crash.
    returned = set().union(*map(storages_of, results))
    for storage in returned & overwritten:
        sharing = [x for node in inputs if storage in storages_of(node) for x in tensors_of(node)]
        if len(sharing) > 1 and _guards.compute_overlapping_tensors(sharing, symbolic=True):
            return "it writes to inputs that overlap, and returns a view of them"
        views = (x for node in results if storage in storages_of(node) for x in tensors_of(node))
        if sharing and any(map(_is_one_of_several_views, views)):
            return "it writes to an input, and returns a differentiable chunk of it"
    return None
