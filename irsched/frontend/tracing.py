"""Traces a function, a module or an FX graph to ATen operators, keeping its mutations."""

from __future__ import annotations

import gc
import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from graphlib import CycleError, TopologicalSorter
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._C._functorch import is_functorch_wrapped_tensor
from torch._guards import detect_fake_mode
from torch._subclasses import FakeTensor
from torch.fx import traceback as fx_traceback
from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode, make_fx
from torch.fx.passes.runtime_assert import insert_deferred_runtime_asserts
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes, is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves, tree_map_only

from irsched.dialects.errors import IRError
from irsched.frontend.autocast import autocast_noted
from irsched.frontend.decompositions import decompositions
from irsched.frontend.distributed_calls import TRACEABLE, call_traceably
from irsched.frontend.importer import LIBRARY
from irsched.ordering import control_deps

_properties: Any = Tensor
_UNTRACEABLE = {
    _properties.grad.__get__: "read .grad: pass the gradient as an argument",
    _properties.grad.__set__: "set .grad: return the gradient",
    _properties.data.__set__: "assign to .data: update the tensor in place",
}


def _place(x: Tensor) -> object:
    return x.untyped_storage()._cdata, x.storage_offset(), x.shape, x.stride(), x.dtype


def refuse_subclass(tensor: Tensor) -> None:
    if is_traceable_wrapper_subclass(tensor):
        raise IRError(f"lower takes no {type(tensor).__name__}: use torch.compile")


class _Watcher(TorchFunctionMode):
    """Notes the user's line for each operator, and makes torch.distributed's calls traceable."""

    def __init__(self, locates: bool) -> None:
        super().__init__()
        self.locates = locates
        self.stand_ins: dict[int, Tensor] = {}  # by the id of a real tensor
        self.originals: dict[int, Tensor] = {}  # by the id of its stand-in
        self.made: list[tuple[weakref.ref[Tensor], str]] = []  # with the place of each

    def stand_in(self, tensor: Tensor) -> Tensor:
        """Tracing may compute with a real tensor, such as a parameter, and overwrite it."""
        traced = isinstance(tensor, FakeTensor) or is_functorch_wrapped_tensor(tensor)
        if traced or (mode := detect_fake_mode()) is None:
            return tensor
        refuse_subclass(tensor)
        if id(tensor) not in self.stand_ins:
            with _disable_current_modes():
                fake = mode.from_tensor(tensor.detach(), static_shapes=True)
            self.stand_ins[id(tensor)], self.originals[id(fake)] = fake, tensor
        return self.stand_ins[id(tensor)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # the branches of a `cond`
            return func(*args, **(kwargs or {}))
        frame = inspect.currentframe() if self.locates else None
        while frame and LIBRARY.search(frame.f_code.co_filename):
            frame = frame.f_back
        if frame:
            fx_traceback.set_stack_trace(
                [f'File "{frame.f_code.co_filename}", line {frame.f_lineno}']
            )
        at = f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
        args, kwargs = tree_map_only(Tensor, self.stand_in, (args, kwargs or {}))
        if func == _properties.data.__set__ and _place(args[0]) == _place(args[1]):
            return None  # as after `x.data += 1`
        if func in _UNTRACEABLE:
            raise IRError(f"a program cannot {_UNTRACEABLE[func]}, or use torch.compile", at)
        if inspect.isfunction(func) and func in TRACEABLE:
            return call_traceably(func, args, kwargs)
        result = func(*args, **kwargs)
        if id(result) in self.originals:
            return self.originals[id(result)]
        self.made += [
            (weakref.ref(x), at) for x in tree_leaves(result) if isinstance(x, FakeTensor)
        ]
        return result

    def refuse_escapes(self) -> None:
        """A traced tensor that outlives the trace was stored, which no call would repeat."""
        if any(ref() is not None for ref, _ in self.made):
            gc.collect()
        if places := [at for ref, at in self.made if ref() is not None]:
            raise IRError(
                "this result is stored outside the function, which now holds a placeholder for it: "
                "fill a cache by one eager call first, update state in place, or use torch.compile",
                places[-1],
            )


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
    saved: dict[int, tuple[dict[str, Any], dict[str, Any], type]] = {}

    def note(module: object, *inputs: object, kind: type = FakeTensor) -> None:
        """One that is met on the way may hold other tensors for now, as in `functional_call`."""
        if isinstance(module, nn.Module) and id(vars(module)) not in saved:
            for x in module.modules():
                for table in (x._parameters, x._buffers, vars(x)):
                    saved.setdefault(id(table), (table, dict(table), kind))

    note(getattr(function, "__self__", function), kind=Tensor)
    try:
        with nn.modules.module.register_module_forward_pre_hook(note):
            yield
    finally:
        rebound = []
        for table, old, kind in saved.values():
            names = [k for k, x in table.items() if isinstance(x, kind) and x is not old.get(k)]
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

    watcher = _Watcher(locates=not isinstance(owner, fx.GraphModule))

    def watched(*inputs: Any) -> Any:
        with watcher:
            results = function(*inputs)
        return tree_map_only(Tensor, watcher.stand_in, results)

    with (
        torch.no_grad(),
        fx_traceback.preserve_node_meta(),
        autocast_noted(ProxyTorchDispatchMode),
        _state_kept(owner),
    ):
        module: fx.GraphModule = make_fx(
            watched, decompositions(), tracing_mode="fake", _allow_non_fake_inputs=True
        )(*args)
    if not isinstance(owner, fx.GraphModule):  # whose interpreter holds on to results
        watcher.refuse_escapes()
    for node in module.graph.find_nodes(op="get_attr"):
        if (original := watcher.originals.get(id(getattr(module, node.target)))) is not None:
            node.meta["original"] = original
    mode = detect_fake_mode([x.meta.get("val") for x in module.graph.nodes])
    if mode and mode.shape_env and mode.shape_env.deferred_runtime_asserts:
        insert_deferred_runtime_asserts(module, mode.shape_env, "lower")
    return module
