"""Questions about the nodes of a graph from Dynamo, whose examples behave as in eager."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

_ASSIGNMENTS = "setitem iadd isub imul itruediv ifloordiv imod ipow iand ior ixor ilshift irshift"
_ASSIGNING = {getattr(operator, name) for name in _ASSIGNMENTS.split()}
# Their schemas do not say that they update the running statistics when training.
UPDATING_STATISTICS = (
    *("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "batch_norm_update_stats"),
    *("batch_norm_gather_stats", "batch_norm_gather_stats_with_counts"),
)


def modules_in(module: fx.GraphModule) -> list[Any]:
    return [x for x in module.modules() if isinstance(x, fx.GraphModule)]


def called(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def tensors_of(node: fx.Node) -> list[Tensor]:
    values = tree_leaves(node.meta.get("example_value", node.meta.get("val")))
    return [x for x in values if isinstance(x, Tensor) and torch._C._has_storage(x)]


def storages_of(node: fx.Node) -> set[int]:
    return {tensor.untyped_storage()._cdata for tensor in tensors_of(node)}


def schema_of(node: fx.Node) -> Any:
    target = node.target
    if isinstance(target, torch._ops.OpOverloadPacket) and "default" in target.overloads():
        target = target.default
    return target._schema if isinstance(target, torch._ops.OpOverload) else None


def written_by(node: fx.Node) -> Iterator[fx.Node]:
    name, target = called(node), node.target
    found: list[Any] = [node.kwargs.get("out")]
    if (
        (name.endswith("_") and not name.endswith("__"))
        or node.kwargs.get("inplace")
        or any(target is x for x in _ASSIGNING)
    ):
        found += [*node.args[:1], node.kwargs.get("self"), node.kwargs.get("input")]
    if schema := schema_of(node):
        for n, argument in enumerate(schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                found += [*node.args[n : n + 1], node.kwargs.get(argument.name)]
    return (x for x in tree_leaves(found) if isinstance(x, fx.Node))


def overwritten_inputs(module: fx.GraphModule) -> dict[int, fx.Node]:
    calls = (x for x in module.graph.nodes if x.op in ("call_function", "call_method"))
    written = set().union(*(storages_of(x) for call in calls for x in written_by(call)))
    inputs = enumerate(module.graph.find_nodes(op="placeholder"))
    return {n: node for n, node in inputs if storages_of(node) & written}


def differentiably_overwritten(module: fx.GraphModule) -> list[int]:
    """The inputs that have a history once overwritten. AOTAutograd writes them after the graph."""
    return [
        n
        for n, node in overwritten_inputs(module).items()
        if any(x.requires_grad and not x.is_leaf for x in tensors_of(node))
    ]
