"""Lets a loss outlive the graph that holds its backward pass, as in `return loss.item()`.

Dynamo would end the graph before that pass, in case another one follows. But a tensor is spent if
autograd has freed a step on each of its ways to a leaf. It leaves the graph detached, and is given
a gradient that raises, as eager's does.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.variables import TensorVariable

_SPENT = "irsched_spent"  # in the meta of a node
_validate = OutputGraph._validate_outputs_safe_for_autograd_nodes


class _Spent(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, hidden: list[Tensor]) -> Tensor:
        return hidden[0]  # as an argument it would come back as a view, which takes no writes

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise RuntimeError(
            "Trying to backward through the graph a second time: the first pass has freed its "
            "saved tensors, unless it is given retain_graph=True"
        )


def _is_cut_off(tensor: Tensor, blocks: Callable[[Any], bool]) -> bool:
    """Whether each way from it to a leaf leads through a step that `blocks`."""
    pending, seen = list[Any]([tensor.grad_fn]), set[Any]()
    while pending:
        if (step := pending.pop()) not in seen and not (step and blocks(step)):
            seen.add(step)
            if not (earlier := step and [x for x, _ in step.next_functions if x]):
                return False
            pending += earlier
    return True


def _is_freed(step: Any) -> bool:
    try:
        for name in dir(step):
            if name.startswith(("_saved_", "saved_tensors")):
                getattr(step, name)
    except RuntimeError:
        return True
    return False


def _is_spent(node: fx.Node, passed: Collection[Any]) -> bool:
    return _is_cut_off(node.meta["example_value"], lambda step: step in passed and _is_freed(step))


def _validate_unspent(output: OutputGraph, results: list[Any], translator: Any) -> None:
    others = []
    for result in results:
        node = result.as_proxy().node if isinstance(result, TensorVariable) else None
        if node and _is_spent(node, output.autograd_grad_consumed_grad_fns):
            node.meta[_SPENT] = True
        else:
            others.append(result)
    _validate(output, others, translator)


def spent_results_allowed() -> AbstractContextManager[object]:
    return mock.patch.object(OutputGraph, _validate.__name__, _validate_unspent)


def leads_nowhere(x: object) -> bool:
    """Whether no gradient can come through this input of a graph."""
    if not isinstance(x, Tensor) or not x.requires_grad:
        return True
    return _is_cut_off(x, lambda step: getattr(step, "_forward_cls", None) is _Spent)


def detach_spent(module: fx.GraphModule) -> list[int]:
    """Gives their places among the results."""
    output = module.graph.output_node()
    results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    places = [n for n, x in enumerate(results) if x.meta.get(_SPENT)]
    with module.graph.inserting_before(output):
        for n in places:
            results[n] = module.graph.call_method("detach", (results[n],))
    if places:
        output.args = (tuple(results),)
        module.recompile()
    return places


def with_spent(compiled: Callable[..., Any], places: list[int]) -> Callable[..., Any]:
    anchor = torch.empty(0, device="cpu", requires_grad=True)

    def run(*args: Any) -> Any:
        results = list(compiled(*args))
        with torch.enable_grad():
            for n in places:
                results[n] = _Spent.apply(anchor, [results[n]])
        return tuple(results)

    return run if places else compiled
