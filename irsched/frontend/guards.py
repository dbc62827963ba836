"""Checks at each call what Dynamo builds into a graph without checking."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, TensorPropertySource

from irsched.frontend.importer import LIBRARY

_HISTORY = {"is_leaf", "grad_fn"}


def guard_leaves() -> None:
    """Only where the user's code may ask, since other graphs serve leaves and results alike."""
    context = torch._guards.TracingContext.try_get()
    asking = (x for x in context.traced_code if _HISTORY & {*x.co_names}) if context else ()
    if context and not all(LIBRARY.search(code.co_filename) for code in asking):
        for guard in list(context.guards_context.dynamo_guards):
            if guard.inner_create_fn() is GuardBuilder.TENSOR_MATCH:
                leaf = AttrSource(guard.originating_source, "is_leaf")
                install_guard(leaf.make_guard(GuardBuilder.CONSTANT_MATCH))


def integers_fit(inputs: Sequence[Any]) -> bool:
    """Whether the varying integers fit a kernel's 64 bits. Comparing them guards the answer."""

    def is_free(x: Any) -> bool:
        sources = x.node.shape_env.var_to_sources.get(x.node.expr, ())
        return x.node.has_hint() and not any(isinstance(y, TensorPropertySource) for y in sources)

    return all(-(2**63) <= x < 2**63 for x in inputs if isinstance(x, torch.SymInt) and is_free(x))
