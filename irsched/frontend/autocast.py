"""Gives autocast the reach that it has in eager, where tracing would give it another."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._library.utils import is_builtin
from torch.fx import traceback as fx_traceback

from irsched.frontend.dynamo_nodes import modules_in, tensors_of
from irsched.runtime.operators import casting

# Among the annotations that tracing puts on nodes. A gradient's nodes inherit the first.
_FORWARD, _BACKWARD = "irsched_autocast", "irsched_backward_autocast"
_PRODUCT = re.compile(r"aten\.((add|b|addb|baddb)?mm|(add)?mv|dot|convolution)\.default")
_RULES = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}


def _casts_for(op: Any) -> list[tuple[str, torch.dtype]]:
    with torch.overrides.enable_reentrant_dispatch():  # a mode runs with autocast off
        return [
            (device, torch.get_autocast_dtype(device))
            for device, rule in _RULES.items()
            # A rule of its own casts the arguments, and turns autocast off.
            if torch.is_autocast_enabled(device) and not op.has_kernel_for_dispatch_key(rule)
        ]


def autocast_noted(outermost: Any) -> AbstractContextManager[object]:
    """Surrounds tracing, which does not see into custom operators.

    `outermost` is the class of the first dispatch mode to see each call.
    """
    dispatch = outermost.__torch_dispatch__

    def noting(mode: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
        custom = isinstance(op, torch._ops.OpOverload) and not is_builtin(op)
        if not (custom and (casts := _casts_for(op))):
            return dispatch(mode, op, *args, **kwargs)
        key = _FORWARD if torch._C._current_graph_task_id() < 0 else _BACKWARD
        with fx_traceback.annotate({key: {str(op): casts}}):
            return dispatch(mode, op, *args, **kwargs)

    return mock.patch.object(outermost, "__torch_dispatch__", noting)


def casts_around(node: fx.Node) -> dict[str, Any]:
    """By operator, the devices and dtypes of the autocast in which this traced node calls it."""
    tag = node.meta.get("partitioner_tag")
    backward = tag == "is_backward" or (not tag and node.meta.get("autograd_backward"))
    casts: dict[str, Any] = node.meta.get("custom", {}).get(_BACKWARD if backward else _FORWARD, {})
    return casts


class _Casting(fx.Interpreter):
    def run_node(self, node: fx.Node) -> Any:
        noted = casts_around(node)
        # One that writes or has effects is an argument of the node's target.
        operators = (x for x in (node.target, *node.args) if isinstance(x, torch._ops.OpOverload))
        if not (casts := noted.get(str(next(operators, None)))):
            return with_casts(super().run_node(node))
        with casting(casts):
            return super().run_node(node)


def with_casts(body: Any) -> Any:
    """The body of a `cond` or its kin, with each custom operator in the autocast that it had."""
    parts = modules_in(body) if isinstance(body, fx.GraphModule) else []
    if not any(casts_around(node) for part in parts for node in part.graph.nodes):
        return body
    return lambda *args: _Casting(body).run(*args)


def require_one_dtype(joint: fx.GraphModule) -> None:
    """Raises for a matmul that eager would refuse without autocast. Tracing lets it pass."""
    for node in (x for x in joint.graph.nodes if _PRODUCT.fullmatch(str(x.target))):
        if len({x.dtype for given in node.all_input_nodes for x in tensors_of(given)}) > 1:
            raise RuntimeError(f"the operands of {node.target} differ in dtype")


def with_backward_outside[Result](trace: Callable[[], Result]) -> Result:
    """AOTAutograd takes `backward()` to be called in the forward pass's autocast, against torch's
    advice, and would find the gradients of a float32 region in 16 bits."""
    setting = torch._functorch.config.backward_pass_autocast
    if setting != "same_as_forward" or not torch._C._is_any_autocast_enabled():
        return trace()
    try:
        with torch._functorch.config.patch(backward_pass_autocast="off"):
            return trace()
    except RuntimeError:  # a gradient that mixes dtypes needs autocast in eager too
        return trace()
