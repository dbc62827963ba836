"""`irsched.compile_step`: forward, backward, gradient collectives and optimizer as one graph."""

from __future__ import annotations

import gc
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_map_only

from irsched.options import Options
from irsched.training.disguises import replaced, watched
from irsched.training.optimizers import StandIn, is_customised, is_stock
from irsched.training.schedules import Schedules
from irsched.training.tracing import Reach, Tracer, is_hooked, second_derivatives

_HIDING = (nn.parallel.DistributedDataParallel, FSDPModule, FullyShardedDataParallel)
# The methods of optimizers and schedulers that run in eager, unless something stands in for them.
_EAGER = ("step", "zero_grad", "state_dict", "load_state_dict", "add_param_group")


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


def _call_method(owner: object, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(owner, name)(*args, **kwargs)


class Step:
    def __init__(self, step_fn: Callable[..., Any], options: dict[str, Any]) -> None:
        self.replayed = Options.of(options).cuda_graphs
        self.step_fn, self.options = partial(_detached, step_fn), options
        self.tracers: dict[bool, Tracer] = {}  # by whether a parameter has a hook
        self.stand_ins: dict[Optimizer, StandIn | None] = {}
        self.settlers: dict[Optimizer, Callable[[], None]] = {}
        self.reach: Reach  # of the current call
        self.eager: dict[Optimizer | LRScheduler, dict[str, Any]] = {}  # their methods
        self.renew = self.undisguised(lambda: None)
        self.schedules, self.disguises = Schedules([], self.renew), ExitStack()
        update_wrapper(self, step_fn, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.tracers:
            return self.observe(args, kwargs)
        groups = (group for optimizer in self.stand_ins for group in optimizer.param_groups)
        hooked = any(is_hooked(weight) for group in groups for weight in group["params"])
        self.reach = self.tracers[hooked].reach
        try:
            self.disguise()
            return self.tracers[hooked](*args, **kwargs)
        finally:
            self.disguises.close()
            self.schedules.run_due()

    def disguise(self) -> None:
        enter = self.disguises.enter_context
        traced = {x: y for x, y in self.stand_ins.items() if y and not is_customised(x)}
        for owner, methods in self.eager.items():
            enter(replaced(owner, **methods))
        for optimizer in self.stand_ins:
            if optimizer in traced:
                enter(traced[optimizer].standing_for(optimizer))
            else:
                enter(watched(optimizer, param_groups=self.settlers[optimizer]))
        enter(self.schedules.standing_for_all())

    def undisguised(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """It runs in eager, between two graphs, and finds all as it would without irsched."""

        def call(*args: Any, **kwargs: Any) -> Any:
            self.disguises.close()
            self.schedules.run_due()
            try:
                return function(*args, **kwargs)
            finally:
                self.disguise()

        return torch.compiler.disable(call)  # type: ignore[no-any-return]

    def part(self) -> None:
        """Autograd goes through a graph once, so what two backward passes need must be apart."""
        if not self.reach.whole:
            torch._dynamo.graph_break()

    def observe(self, args: Any, kwargs: Any) -> Any:
        """Runs the step in eager, which makes the optimizers' state and shows which there are."""
        stock: dict[Optimizer, bool] = {}

        def on_optimizer(optimizer: Optimizer, *arguments: Any) -> None:
            stock[optimizer] = stock.get(optimizer, True) and is_stock(optimizer)

        with (
            register_optimizer_step_pre_hook(on_optimizer),
            nn.modules.module.register_module_forward_pre_hook(_refuse_hidden_collectives),
            second_derivatives() as twice,
        ):
            result = self.step_fn(*args, **kwargs)
        # An optimizer does not know its schedulers, and this call need not have stepped them.
        schedulers = [x for x in gc.get_objects() if issubclass(type(x), LRScheduler)]
        own = [x for x in schedulers if getattr(x, "optimizer", None) in stock]
        self.schedules = Schedules(own, self.renew)
        self.settlers = {x: self.schedules.settler(x) for x in stock}
        self.stand_ins = {
            x: StandIn(x, settle, self.part, self.renew, self.replayed) if stock[x] else None
            for x, settle in self.settlers.items()
        }
        self.eager = {
            x: {
                name: self.undisguised(partial(_call_method, x, name))
                for name in _EAGER
                if hasattr(x, name)
            }
            for x in (*stock, *own)
        }
        self.tracers = {
            hooked: Tracer(self.step_fn, self.options, Reach(not hooked, any(twice)))
            for hooked in (False, True)
        }
        return result


def compile_step(step_fn: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compiles a function that computes a loss, calls `backward` and steps an optimizer.

    The first call runs in eager. Tensors that the function returns are detached.
    """
    return Step(step_fn, options)
