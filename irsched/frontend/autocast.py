"""Carries autocast into custom operators, whose bodies tracing does not see."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._library.utils import is_builtin
from torch.fx import traceback as fx_traceback

_KEY = "irsched_autocast"  # among the annotations that tracing puts on nodes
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
    """Surrounds tracing. `outermost` is the class of the first dispatch mode to see each call."""
    dispatch = outermost.__torch_dispatch__

    def noting(mode: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
        custom = isinstance(op, torch._ops.OpOverload) and not is_builtin(op)
        if not (custom and (casts := _casts_for(op))):
            return dispatch(mode, op, *args, **kwargs)
        with fx_traceback.annotate({_KEY: {str(op): casts}}):
            return dispatch(mode, op, *args, **kwargs)

    return mock.patch.object(outermost, "__torch_dispatch__", noting)


def casts_around(node: fx.Node) -> dict[str, Any]:
    """By operator, the devices and dtypes of the autocast in which this traced node calls it."""
    # Tracing takes the backward pass to run in the forward pass's autocast, which eager has left.
    tag = node.meta.get("partitioner_tag")
    if tag == "is_backward" or (not tag and node.meta.get("autograd_backward")):
        return {}
    casts: dict[str, Any] = node.meta.get("custom", {}).get(_KEY, {})
    return casts
