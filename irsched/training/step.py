"""`irsched.compile_step`: forward, backward, gradient collectives and optimizer as one graph."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import update_wrapper
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx, nn
from torch._dynamo.source import CallMethodItemSource
from torch._dynamo.symbolic_convert import TensorifyState
from torch._dynamo.variables import TensorVariable
from torch._dynamo.variables import torch as dynamo_torch
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_map_only

from irsched.options import Options
from irsched.training.optimizers import Bystander, StandIn, is_stock, replaced

_HIDING = (nn.parallel.DistributedDataParallel, FSDPModule, FullyShardedDataParallel)


def _refuse_hidden_collectives(module: nn.Module, inputs: object) -> None:
    """A traced backward pass runs none of the hooks from which these reduce gradients."""
    hooked = any(x._post_accumulate_grad_hooks for x in module.parameters(recurse=False))
    if hooked or isinstance(module, _HIDING) or hasattr(module, "_ddp"):
        raise ValueError(
            f"{type(module).__name__} handles gradients in hooks, which a traced step skips: "
            "use irsched.data_parallel(model) in its place, or torch.compile"
        )


def _detached(step_fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return tree_map_only(Tensor, Tensor.detach, step_fn(*args, **kwargs))


def _deferral(due: list[int], number: int) -> Callable[[], None]:
    return lambda: due.append(number)


def _dtensor_leaves_allowed() -> AbstractContextManager[object]:
    """Before 2.13, Dynamo asserts that what a gradient is taken of is no tensor subclass."""
    if torch.__version__ >= "2.13":
        return nullcontext()
    collect = dynamo_torch._collect_tensors_with_sources

    def lenient(variable: Any) -> Any:
        if type(variable) is not TensorVariable:
            return collect(variable)
        source = variable.source and variable.source.name
        return [(variable.as_proxy().node.meta["example_value"], source)]

    return mock.patch.object(dynamo_torch, "_collect_tensors_with_sources", lenient)


def _backend(module: fx.GraphModule, inputs: list[Any], **settings: Any) -> Any:
    """Torch takes a rate in a tensor for a float that it failed to keep variable, and would trace
    the whole step again to make it a constant, with the same result. This says that it has."""
    context = torch._guards.TracingContext.get()
    shapes = context.fake_mode and context.fake_mode.shape_env
    for symbol, sources in shapes.var_to_sources.items() if shapes else ():
        if sources and isinstance(sources[0], CallMethodItemSource):
            TensorifyState.specialize(str(symbol))
    return torch._dynamo.lookup_backend("irsched")(module, inputs, **settings)


class Step:
    def __init__(self, step_fn: Callable[..., Any], options: dict[str, Any]) -> None:
        Options.of(options)

        def whole(*args: Any, **kwargs: Any) -> Any:
            return _detached(step_fn, *args, **kwargs)

        # Dynamo limits the graphs of one code object, which all steps would share.
        whole.__code__ = whole.__code__.replace()
        self.step_fn = step_fn
        self.compiled = torch.compile(whole, backend=_backend, options=options or None)
        self.stand_ins: dict[Optimizer, StandIn | Bystander] | None = None
        self.schedulers: list[LRScheduler] = []
        self.due: list[int] = []  # the schedulers that were stepped during this call
        self.deferrals: list[Callable[[], None]] = []
        update_wrapper(self, step_fn, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.stand_ins is None:
            return self.observe(args, kwargs)
        with ExitStack() as stack:
            stack.enter_context(torch._dynamo.config.patch(trace_autograd_ops=True))
            stack.enter_context(_dtensor_leaves_allowed())
            for optimizer, stand_in in self.stand_ins.items():
                stack.enter_context(stand_in.standing_for(optimizer))
            for scheduler, deferral in zip(self.schedulers, self.deferrals, strict=True):
                stack.enter_context(replaced(scheduler, step=deferral))
            self.due.clear()
            result = self.compiled(*args, **kwargs)
        for n in self.due:
            self.schedulers[n].step()
        return result

    def observe(self, args: Any, kwargs: Any) -> Any:
        """Runs the step in eager, which makes the optimizers' state and shows which there are."""
        stock: dict[Optimizer, bool] = {}
        last: dict[LRScheduler, None] = {}  # those that are stepped after every optimizer

        def on_optimizer(optimizer: Optimizer, *arguments: Any) -> None:
            stock[optimizer] = stock.get(optimizer, True) and is_stock(optimizer)
            last.clear()

        def on_scheduler(scheduler: LRScheduler, *arguments: Any) -> None:
            last.update({} if arguments else {scheduler: None})
            step_scheduler(scheduler, *arguments)

        step_scheduler = LRScheduler.step
        with (
            register_optimizer_step_pre_hook(on_optimizer),
            nn.modules.module.register_module_forward_pre_hook(_refuse_hidden_collectives),
            mock.patch.object(LRScheduler, "step", on_scheduler),
        ):
            result = _detached(self.step_fn, *args, **kwargs)
        self.stand_ins = {x: StandIn(x) if stock[x] else Bystander(x) for x in stock}
        self.schedulers = list(last)
        self.deferrals = [_deferral(self.due, n) for n in range(len(last))]
        return result


def compile_step(step_fn: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compiles a function that computes a loss, calls `backward` and steps an optimizer.

    The first call runs in eager. Tensors that the function returns are detached.
    """
    return Step(step_fn, options)
