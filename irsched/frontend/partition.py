"""Parts a joint graph into forward and backward graphs, and so decides what is saved."""

from __future__ import annotations

import operator
import re
from collections.abc import Collection
from typing import Any, cast

import torch
from torch import Tensor, fx
from torch._functorch import config
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._prims.rng_prims import run_with_rng_state
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import CheckpointPolicy

from irsched.frontend.autocast import require_one_dtype
from irsched.frontend.dynamo_nodes import storages_of
from irsched.frontend.importer import fake_of, name_of
from irsched.frontend.masks import simplify_masks
from irsched.frontend.recipes import recipe

aten = torch.ops.aten
SMALLER = range(4, 65)  # how many times, for an activation to be worth recomputing
MAX_RECIPE = 16
_MERGEABLE = re.compile(r"(aten|prims|python)\.|higher_order\.(?!auto_functionalized|triton)")
_WRITES = ("aten.copy_", "aten.set_", "aten.shallow_copy_data_")
_MOVES = (aten._to_copy.default, aten._unsafe_view.default)


def _bytes(node: fx.Node) -> int:
    value = node.meta.get("val")
    size = value.numel() * value.itemsize if isinstance(value, Tensor) else 0
    return size if isinstance(size, int) else 0


def _is_cheap(node: fx.Node) -> bool:
    if not isinstance(op := node.target, torch._ops.OpOverload):
        return False
    plain = torch.Tag.pointwise in op.tags and torch.Tag.nondeterministic_seeded not in op.tags
    return (plain or op.is_view or op in _MOVES) and not op._schema.is_mutable


def _pointwise_recipe(node: fx.Node, kept: Collection[fx.Node]) -> list[fx.Node]:
    """The pointwise steps, in order, that give `node` from what is kept, if any do."""
    steps = recipe(node, _is_cheap, kept, MAX_RECIPE)
    computes = any(torch.Tag.pointwise in getattr(x.target, "tags", ()) for x in steps)
    return steps if computes else []


def _make_room(forward: fx.GraphModule, backward: fx.GraphModule, results: int) -> None:
    """Recomputes small activations, for as many bytes as the largest one has.

    That is usually the logits, whose gradient stands beside them when memory is fullest. It cannot
    take their place, since `retain_graph` may need them again.
    """
    output = forward.graph.output_node()
    returned: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    twins = {x.name: x for x in backward.graph.find_nodes(op="placeholder")}
    saved = [x for x in returned[results:] if x.op != "placeholder" and x.name in twins]
    kept, largest = {x: twins[x.name] for x in saved}, max(map(_bytes, saved), default=0)
    missing = largest
    for node in sorted(set(saved) - set(returned[:results])):
        worthwhile = missing > 0 and (size := _bytes(node)) and largest // size in SMALLER
        if worthwhile and kept[node].users and (steps := _pointwise_recipe(node, kept)):
            twin, copies = kept.pop(node), dict(kept)
            with backward.graph.inserting_before(min(twin.users)):
                for step in steps:
                    copies[step] = backward.graph.node_copy(step, copies.__getitem__)
            twin.replace_all_uses_with(copies[node])
            backward.graph.erase_node(twin)
            at = returned.index(node)
            del returned[at]
            if described := output.meta.get("desc"):
                output.meta["desc"] = [*described[:at], *described[at + 1 :]]
            missing -= size
    if missing < largest:
        output.args = (tuple(returned),)
        forward.recompile()
        backward.recompile()


def _protect_overwritten(joint: fx.GraphModule) -> None:
    """Torch would recompute from an input that the forward pass has overwritten since."""
    output = joint.graph.output_node()
    changed = {x.mutated_input for x in output.meta.get("desc", ()) if hasattr(x, "mutated_input")}
    inputs = {x for x in joint.graph.find_nodes(op="placeholder") if x.meta.get("desc") in changed}
    copies = [x for x in joint.graph.nodes if name_of(x.target) in _WRITES]
    pending = list(inputs.union(copy.all_input_nodes[0] for copy in copies))
    while pending:
        for user in pending.pop().users:
            if getattr(user.target, "is_view", False) or user.target is operator.getitem:
                pending.append(user)
            elif user is not output and name_of(user.target) not in _WRITES:
                user.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _describe_repeated_draws(backward: fx.GraphModule) -> None:
    """Torch gives no fake value to the nodes that repeat a checkpoint's random numbers."""
    for node in backward.graph.find_nodes(op="call_function", target=run_with_rng_state):
        (_, draw, *args), kwargs = tree_map_only(fx.Node, fake_of, (node.args, node.kwargs))
        with cast(Any, torch._guards.detect_fake_mode()):
            node.meta["val"] = draw(*args, **kwargs)


def _equal_calls_may_merge(joint: fx.GraphModule, results: int) -> bool:
    """Whether torch's way of merging them is safe."""
    # A rank with other graphs starts equal collectives one by one. A custom operator may draw
    # random numbers, follow autocast, or count on arguments that are apart.
    if not all(_MERGEABLE.match(name_of(node.target)) for node in joint.graph.nodes):
        return False
    # It keeps returned tensors apart, unless each is one of a call's several results.
    outputs = tree_leaves(joint.graph.output_node().args)[:results]
    returned = set().union(*(storages_of(x) for x in outputs if isinstance(x, fx.Node)))
    parts = joint.graph.find_nodes(op="call_function", target=operator.getitem)
    calls = {x.all_input_nodes[0] for x in parts if storages_of(x) & returned}
    return len(calls) == len({call.target for call in calls})


def partition(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    require_one_dtype(joint)
    # Autograd detaches each result that it saves, and torch recomputes nothing past a detach.
    for node in joint.graph.find_nodes(op="call_function", target=aten.detach.default):
        with joint.graph.inserting_before(node):
            alias = joint.graph.call_function(aten.alias.default, node.args)
        node.replace_all_uses_with(alias, propagate_meta=True)
        joint.graph.erase_node(node)
    _protect_overwritten(joint)
    simplify_masks(joint)
    with config.patch(cse=config.cse and _equal_calls_may_merge(joint, kwargs["num_fwd_outputs"])):
        forward, backward = min_cut_rematerialization_partition(joint, *args, **kwargs)
    _describe_repeated_draws(backward)
    _make_room(forward, backward, kwargs["num_fwd_outputs"])
    return forward, backward
