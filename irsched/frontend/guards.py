"""Checks at each call what Dynamo builds into a graph without checking."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, GlobalStateSource, TensorPropertySource

from irsched.cache.trace_key import ATTENTION_SWITCHES
from irsched.frontend.dynamo_nodes import called, modules_in
from irsched.frontend.importer import LIBRARY

_HISTORY = {"is_leaf", "grad_fn"}


def _guard_attention(builder: Any, guard: Any) -> None:
    """`sdpa_kernel` sets these."""
    switches = [getattr(torch._C, name) for name in ATTENTION_SWITCHES]
    wanted = [read() for read in switches]
    builder.guard_manager.root.add_lambda_guard(
        lambda _: [read() for read in switches] == wanted, ["the same attention kernels"], None
    )


def add_guards(module: fx.GraphModule) -> None:
    if not (context := torch._guards.TracingContext.try_get()):
        return
    # Graphs that never ask serve leaves and results alike.
    asking = (code for code in context.traced_code if _HISTORY.intersection(code.co_names))
    asks_history = not all(LIBRARY.search(code.co_filename) for code in asking)
    for guard in list(context.guards_context.dynamo_guards):
        source, kind = guard.originating_source, guard.inner_create_fn()
        # By default that kind checks nothing. A hook with keywords is in two tables.
        if kind is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT and guard.name.endswith("_hooks"):
            install_guard(source.make_guard(GuardBuilder.SEQUENCE_LENGTH))
        elif kind is GuardBuilder.TENSOR_MATCH and asks_history:
            install_guard(AttrSource(source, "is_leaf").make_guard(GuardBuilder.CONSTANT_MATCH))
    if any("attention" in called(x) for part in modules_in(module) for x in part.graph.nodes):
        install_guard(GlobalStateSource().make_guard(_guard_attention))


def integers_fit(inputs: Sequence[Any]) -> bool:
    """Whether the varying integers fit a kernel's 64 bits. Comparing them guards the answer."""

    def is_free(x: Any) -> bool:
        if x.node.is_nested_int():
            return False
        sources = x.node.shape_env.var_to_sources.get(x.node.expr, ())
        return x.node.has_hint() and not any(isinstance(y, TensorPropertySource) for y in sources)

    return all(-(2**63) <= x < 2**63 for x in inputs if isinstance(x, torch.SymInt) and is_free(x))
