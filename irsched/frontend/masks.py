"""Replaces an attention mask that depends on no input by the flag that says the same.

Traced, transformers builds a causal mask where eager passes `is_causal`, which skips half the work.
The operator stays the same, so its strides and its dropout do too.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes

from irsched.frontend.recipes import recipe

# The bias from which a key counts as hidden. For cuDNN, torch 2.11 writes False as -65504.
_HIDING = {
    f"aten::_scaled_dot_product_{kind}{direction}": bias
    for kind, bias in {
        "cudnn_attention": -65504.0,
        "efficient_attention": -1e38,
        "flash_attention_for_cpu": -1e38,
    }.items()
    for direction in ("", "_backward")
}


def _is_repeatable(node: fx.Node) -> bool:
    if node.op == "get_attr":  # a literal, as opposed to a tensor that may change
        return all(user.target is torch.ops.aten.lift_fresh_copy.default for user in node.users)
    op = node.target
    return (
        isinstance(op, torch._ops.OpOverload)
        and op.namespace in ("aten", "prims")
        and not op._schema.is_mutable
        and torch.Tag.nondeterministic_seeded not in op.tags
    )


def _constant(module: fx.GraphModule, node: fx.Node) -> Tensor | None:
    if not (steps := recipe(node, _is_repeatable)):
        return None
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for step in steps:
        copies[step] = graph.node_copy(step, copies.__getitem__)
    graph.output(copies[node])
    value = fx.Interpreter(module, graph=graph).run()
    return None if isinstance(value, FakeTensor) else value


def _is_causal(bias: Tensor, lengths: list[Any], hiding: float) -> bool | None:
    """False if the bias hides nothing, and None if no flag describes it."""
    bias = bias[tuple(slice(None) if stride else slice(1) for stride in bias.stride())]
    if not (biased := bias != 0).any():
        return False
    if any(type(n) is not int or (n, n) != bias.shape[-2:] for n in lengths):
        return None
    future = torch.ones(lengths, dtype=torch.bool, device=bias.device).triu(1)
    if not (biased == future).all():
        return None
    mildest = bias.masked_fill(~future, -torch.inf).max().item()
    return True if mildest <= hiding else None


def _simplify(module: fx.GraphModule, node: fx.Node, schema: Any) -> None:
    names = [argument.name for argument in schema.arguments]
    given: dict[str, Any] = dict(zip(names, node.args, strict=False)) | node.kwargs
    mask = "attn_bias" if "attn_bias" in names else "attn_mask"
    if given.get(mask) is None or given.get("is_causal"):
        return
    lengths = [given[name].meta["val"].shape[-2] for name in ("query", "key")]
    try:
        with _disable_current_modes(), torch._C._DisableAutocast():
            bias = _constant(module, given[mask])
            causal = None if bias is None else _is_causal(bias, lengths, _HIDING[schema.name])
    except (RuntimeError, IndexError):
        return  # a fused mask may fit where this ran out of memory, and the call raises all else
    if causal is not None:
        given |= {mask: None, "is_causal": causal}
        positional = names[: len(node.args)]
        node.args = tuple(given.pop(name) for name in positional)
        node.kwargs = given


def simplify_masks(module: fx.GraphModule) -> None:
    """Takes a functional graph of ATen operators, with its backward pass if it has one."""
    for node in module.graph.nodes:
        if (schema := getattr(node.target, "_schema", None)) and schema.name in _HIDING:
            _simplify(module, node, schema)
