"""Traces a function, a module or an FX graph to ATen operators, keeping its mutations."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from graphlib import CycleError, TopologicalSorter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, fx
from torch.distributed import _functional_collectives as funcol
from torch.fx import traceback as fx_traceback
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.passes.runtime_assert import insert_deferred_runtime_asserts
from torch.overrides import TorchFunctionMode

from irsched.dialects.errors import IRError
from irsched.frontend.decompositions import decompositions
from irsched.frontend.importer import LIBRARY
from irsched.ordering import control_deps

c10d = torch.ops._c10d_functional


class _Done:
    def wait(self) -> bool:
        return True


def _traceable(function: Callable[..., Any], args: Any, kwargs: Any) -> _Done | None:
    """Does what a function of torch.distributed does, with operators that tracing sees."""
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    named, (first, second, *_) = bound.arguments, bound.arguments.values()
    group: Any = named["group"] or dist.group.WORLD
    name, ranks, op = group.group_name, group.size(), named.get("op")
    reduction = funcol.REDUCE_OP_TO_STR[op] if op is not None else None
    if function is dist.all_reduce:
        c10d.wait_tensor(c10d.all_reduce_(first, reduction, name))
    elif function is dist.broadcast:
        peer = named["group_src"] if second is None else dist.get_group_rank(group, second)
        c10d.wait_tensor(c10d.broadcast_(first, peer, name))
    else:
        if function is dist.all_to_all_single:
            sides = ((first, "output_split_sizes"), (second, "input_split_sizes"))
            splits = [named[key] or [t.shape[0] // ranks] * ranks for t, key in sides]
            result = c10d.all_to_all_single(second.contiguous(), *splits, name)
        elif reduction:
            result = c10d.reduce_scatter_tensor(second.reshape(-1), reduction, ranks, name)
        else:
            result = c10d.all_gather_into_tensor(second.reshape(-1), ranks, name)
        first.copy_(c10d.wait_tensor(result).view(first.shape))
    return _Done() if named["async_op"] else None


_NAMES = "all_reduce broadcast all_to_all_single all_gather_into_tensor reduce_scatter_tensor"
_TRACEABLE = {
    getattr(dist, name, None)
    for name in f"{_NAMES} all_gather_single reduce_scatter_single".split()
}


class _Watcher(TorchFunctionMode):
    """Notes the user's line for each operator, and makes torch.distributed's calls traceable."""

    def __init__(self, locates: bool) -> None:
        super().__init__()
        self.locates = locates

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        frame = inspect.currentframe() if self.locates else None
        while frame and LIBRARY.search(frame.f_code.co_filename):
            frame = frame.f_back
        if frame:
            fx_traceback.set_stack_trace(
                [f'File "{frame.f_code.co_filename}", line {frame.f_lineno}']
            )
        if inspect.isfunction(func) and func in _TRACEABLE:
            return _traceable(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))


class Replay(fx.Interpreter):
    """Runs an FX graph, in an order that suits the control_deps operators in it."""

    def __init__(self, module: fx.GraphModule) -> None:
        try:
            TopologicalSorter({x: x.all_input_nodes for x in module.graph.nodes}).prepare()
        except CycleError as error:
            names = ", then ".join(node.name for node in error.args[1])
            raise IRError(f"this order is a cycle: {names}") from None
        graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        for node in module.graph.nodes:
            pending = [node]
            while pending:
                if missing := [x for x in pending[-1].all_input_nodes if x not in copies]:
                    pending += reversed(missing)
                elif (ready := pending.pop()) not in copies:
                    copies[ready] = graph.node_copy(ready, copies.__getitem__)
        graph.set_codegen(module.graph._codegen)
        super().__init__(module, graph=graph)
        self.extra_traceback = False

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(target, torch._ops.HigherOrderOperator) and target.name() == "control_deps":
            deps, subgraph, *rest = args
            return control_deps(deps, Replay(subgraph).run, *rest, **kwargs)
        return super().call_function(target, args, kwargs)


@contextmanager
def _state_kept(function: object) -> Iterator[None]:
    """A program cannot rebind a module's attributes, and tracing must not leave fakes in them."""
    modules = list(function.modules()) if isinstance(function, torch.nn.Module) else []
    tables: list[dict[str, Any]] = [
        table for x in modules for table in (x._parameters, x._buffers, vars(x))
    ]
    saved = [dict(table) for table in tables]
    try:
        yield
    finally:
        rebound = []
        for table, old in zip(tables, saved, strict=True):
            names = [k for k, x in table.items() if isinstance(x, Tensor) and x is not old.get(k)]
            for name in names:
                table.pop(name)
                table.update({name: old[name]} if name in old else {})
            rebound += names
    if rebound:
        raise IRError(
            f"forward assigns to self.{rebound[0]}: update it in place, or use torch.compile"
        )


def trace(function: Callable[..., Any], args: Sequence[Any], owner: object) -> fx.GraphModule:
    """`function` takes and gives flat lists. `owner` is what the user handed over."""

    def watched(*inputs: Any) -> Any:
        with _Watcher(locates=not isinstance(owner, fx.GraphModule)):
            return function(*inputs)

    with torch.no_grad(), fx_traceback.preserve_node_meta(), _state_kept(owner):
        tracer = make_fx(
            watched, decompositions(), tracing_mode="fake", _allow_non_fake_inputs=True
        )
        module: fx.GraphModule = tracer(*args)
    mode = torch._guards.detect_fake_mode([x.meta.get("val") for x in module.graph.nodes])
    if mode and mode.shape_env and mode.shape_env.deferred_runtime_asserts:
        insert_deferred_runtime_asserts(module, mode.shape_env, "lower")
    return module
