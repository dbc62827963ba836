"""Carries autocast into custom operators, whose bodies tracing does not see."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch
from torch import fx

from irsched.frontend.dynamo_nodes import called, schema_of, tensors_of

_KEY = "irsched_autocast"  # among the annotations that tracing hands on to ATen's nodes
_RULES = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}


def _note(node: fx.Node, name: str) -> None:
    devices = {x.device.type for source in node.all_input_nodes for x in tensors_of(source)}
    casts = [
        (device, torch.get_autocast_dtype(device))
        for device, rule in _RULES.items()
        if device in devices and torch.is_autocast_enabled(device)
        # A rule of its own casts the arguments, and turns autocast off.
        if not torch._C._dispatch_has_kernel_for_dispatch_key(name, rule)
    ]
    if casts:
        node.meta["custom"] = node.meta.get("custom", {}) | {_KEY: (name, casts)}


def _follow(module: fx.GraphModule) -> None:
    entered: dict[fx.Node, Any] = {}
    for node in module.graph.nodes:
        if node.op == "get_attr":
            if isinstance(part := getattr(module, node.target, None), fx.GraphModule):
                _follow(part)
        elif schema := schema_of(node):
            if not schema.name.startswith(("aten::", "prims::", "irsched::", "_c10d")):
                _note(node, f"{schema.name}.{schema.overload_name}".rstrip("."))
        elif node.op == "call_function" and "autocast" in called(node):
            entered[node] = node.target(*fx.node.map_arg(node.args, entered.__getitem__))


def note_autocast(module: fx.GraphModule) -> None:
    """Takes a graph from Dynamo, and repeats its changes to autocast to learn what holds where."""
    with ExitStack() as restored:
        for device in _RULES:
            restored.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            restored.callback(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
        _follow(module)


def casts_around(node: fx.Node) -> dict[str, Any]:
    """By operator, the devices and dtypes of the autocast in which this traced node calls it."""
    noted = node.meta.get("custom", {}).get(_KEY)
    if not noted or node.meta.get("partitioner_tag") == "is_backward":
        return {}
    return {noted[0].replace("::", "."): noted[1]}
