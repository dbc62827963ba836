"""Keeps Dynamo's tracing of `backward()` to the cases that it gets right.

In any other the graph ends there, and autograd runs a compiled backward graph as usual.
"""

from __future__ import annotations

import math
import operator
from collections import deque
from collections.abc import Callable, Iterator, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch._dynamo.exc import TensorifyScalarRestartAnalysis, unimplemented
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, CallMethodItemSource
from torch._dynamo.symbolic_convert import (
    InstructionTranslator,
    InstructionTranslatorBase,
    TensorifyState,
)
from torch._dynamo.variables import BuiltinVariable, ConstantVariable, TensorVariable
from torch._dynamo.variables import torch as dynamo_torch
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.tensor import SymNodeVariable

from irsched.frontend.dynamo_nodes import differentiably_overwritten
from irsched.training.disguises import STANDS_FOR_NUMBER, is_watched
from irsched.training.spent import detach_spent, leads_nowhere, spent_results_allowed, with_spent

_leaves_of, _wrap = TensorVariable._collect_backward_inputs, VariableBuilder._wrap
_ARITHMETIC = {
    getattr(operator, prefix + name): getattr(operator, name)
    for name in ("add", "sub", "mul", "truediv", "pow")
    for prefix in ("", "i")
}
_TAKES_SUBCLASSES = torch.__version__ >= "2.13"
_format = InstructionTranslatorBase._format_value


def is_hooked(x: object) -> bool:
    return isinstance(x, Tensor) and bool(x._backward_hooks or x._post_accumulate_grad_hooks)


def _guard_against_hooks(argument: Any) -> None:
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        never = getattr(argument.example, name) is None
        check = GuardBuilder.NONE_MATCH if never else GuardBuilder.SEQUENCE_LENGTH
        install_guard(AttrSource(argument.source, name).make_guard(check))


def _has_node_hooks(x: object) -> bool:
    """Hooks on the node that accumulates its gradient. A new hook's handle shows the others."""
    if not isinstance(x, Tensor) or not (x.is_leaf and x.requires_grad):
        return False
    node = torch.autograd.graph.get_gradient_edge(x).node
    with node.register_hook(print) as after, node.register_prehook(print) as before:
        return any(len(handle.hooks_dict_ref() or ()) > 1 for handle in (after, before))


def _dtensor_leaves_allowed() -> AbstractContextManager[object]:
    """Before 2.13, Dynamo asserts that what a gradient is taken of is no tensor subclass."""
    if _TAKES_SUBCLASSES:
        return nullcontext()
    collect = dynamo_torch._collect_tensors_with_sources

    def lenient(variable: Any) -> Any:
        if type(variable) is not TensorVariable:
            return collect(variable)
        source = variable.source and variable.source.name
        return [(variable.as_proxy().node.meta["example_value"], source)]

    return mock.patch.object(dynamo_torch, "_collect_tensors_with_sources", lenient)


def _keep_rates_variable() -> None:
    """Torch takes a rate in a tensor for a float that it failed to keep variable, and would trace
    the whole step again to make it a constant, with the same result. This says that it has."""
    context = torch._guards.TracingContext.get()
    shapes = context.fake_mode and context.fake_mode.shape_env
    for symbol, sources in shapes.var_to_sources.items() if shapes else ():
        if sources and isinstance(sources[0], CallMethodItemSource):
            TensorifyState.specialize(str(symbol))


def _keep_numbers_immutable(module: fx.GraphModule, inputs: list[Any]) -> None:
    """`rate *= 2` makes a new number, but would overwrite the tensor that stands for one."""
    given = zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)
    numbers = {node for node, x in given if hasattr(x, STANDS_FOR_NUMBER)}
    changed = False
    for node in module.graph.nodes:
        if node.target in _ARITHMETIC and numbers.issuperset(node.all_input_nodes):
            numbers.add(node)
            changed |= _ARITHMETIC[node.target] is not node.target
            node.target = _ARITHMETIC[node.target]
    if changed:
        module.recompile()


@contextmanager
def second_derivatives() -> Iterator[list[bool]]:
    """Notes for each backward pass whether it makes a graph for another."""
    found: list[bool] = []

    def noting(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        found.append(bool(args[2]))
        return engine(outputs, *args, **kwargs)

    engine = torch.autograd.graph._engine_run_backward
    with mock.patch.object(torch.autograd, engine.__name__, noting):
        yield found


def _wrap_optimizers_plainly(builder: VariableBuilder, value: Any) -> Any:
    """Dynamo changes the settings of an optimizer that it recognises, and loses its gradients."""
    plain = isinstance(value, torch.optim.Optimizer) and is_watched(value, "param_groups")
    return builder.wrap_user_defined(value) if plain else _wrap(builder, value)


def _break_graph(reason: str) -> None:
    unimplemented(gb_type=reason, context="", explanation=reason, hints=[])


def _format_numbers_later(translator: Any, spec: Any, conversion: int) -> None:
    """Dynamo would trace again for each value of `f"{x}"`, and crash on `f"{x:.3f}"`."""
    if not spec.is_python_constant():
        _break_graph("irsched leaves a format that varies to Python")
    if isinstance(translator.stack[-1], SymNodeVariable) and not conversion & 3:
        template = ConstantVariable.create(f"{{:{spec.as_python_constant()}}}")
        translator.call_function(BuiltinVariable(str.format), [template, translator.pop()], {})
    else:
        _format(translator, spec, conversion)


@dataclass(eq=False)
class Reach:
    """With `whole`, a step's graphs take in the backward pass wherever they can.

    Dynamo keeps a backend for good, so this one refers to nothing of the user's.
    """

    whole: bool
    differentiates_twice: bool

    def backend(self, module: fx.GraphModule, inputs: list[Any], **settings: Any) -> Any:
        _keep_rates_variable()
        _keep_numbers_immutable(module, inputs)
        spent = detach_spent(module)
        results = (x.meta.get("example_value") for x in module.graph.output_node().all_input_nodes)
        tracked = any(isinstance(x, Tensor) and x.grad_fn for x in results)
        if tracked or differentiably_overwritten(module):
            if self.whole and not all(map(leads_nowhere, inputs)):
                self.start_again_in_parts()  # the graph ends before a backward pass that it feeds
            if self.differentiates_twice:  # which torch cannot do to a compiled graph
                return with_spent(module.forward, spent)
        try:
            compiled = torch._dynamo.lookup_backend("irsched")(module, inputs, **settings)
        except RuntimeError as error:
            # Only a backward graph of its own can repeat a checkpoint's random numbers.
            if self.whole and "does not support RNG ops" in str(error):
                self.start_again_in_parts()
            raise
        return with_spent(compiled, spent)

    def start_again_in_parts(self) -> None:
        self.whole = False
        InstructionTranslator.current_tx().speculation_log.clear()  # it will take another path
        raise TensorifyScalarRestartAnalysis from None


class Tracer:
    """A compiled step."""

    def __init__(self, step: Callable[..., Any], options: dict[str, Any], reach: Reach) -> None:
        def entry(*args: Any, **kwargs: Any) -> Any:
            return step(*args, **kwargs)

        # Dynamo limits the graphs of one code object, which all steps would share.
        entry.__code__ = entry.__code__.replace()
        self.reach = reach
        self.grown: dict[int, int] = {}  # the length to which a call took a list, by its id
        self.run = torch.compile(entry, backend=reach.backend, options=options or None)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        lists: list[tuple[Sized, int]] = []

        def wrap(builder: VariableBuilder, value: Any) -> Any:
            """Dynamo would trace the whole step again for each length of a list of losses."""
            if type(value) in (list, deque):
                if len(value) >= self.grown.get(id(value), math.inf):
                    _break_graph("irsched leaves a list that grows to Python")
                lists.append((value, len(value)))
            return _wrap_optimizers_plainly(builder, value)

        def leaves(*args: Any, **kwargs: Any) -> Any:
            """Dynamo does nothing if all are behind a graph break, and it skips their hooks."""
            found = _leaves_of(*args, **kwargs) or []
            arguments = [y for x in found if (y := x.as_proxy().node.meta.get("grapharg"))]
            hooked = (is_hooked(x.example) or _has_node_hooks(x.example) for x in arguments)
            if not (self.reach.whole and found) or any(hooked):
                _break_graph("irsched leaves this backward pass to autograd")
            for argument in arguments:
                _guard_against_hooks(argument)
            return found

        with (
            torch._dynamo.config.patch(trace_autograd_ops=True),
            mock.patch.object(TensorVariable, "_collect_backward_inputs", leaves),
            mock.patch.object(VariableBuilder, "_wrap", wrap),
            mock.patch.object(InstructionTranslatorBase, "_format_value", _format_numbers_later),
            _dtensor_leaves_allowed(),
            spent_results_allowed(),
        ):
            result = self.run(*args, **kwargs)
        self.grown |= {id(x): len(x) for x, before in lists if len(x) > before}
        return result
