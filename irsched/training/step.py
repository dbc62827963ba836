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
from irsched.training.optimizers import Bystander, StandIn, is_customised, is_stock, replaced
from irsched.training.schedules import Schedules
from irsched.training.tracing import Tracer, is_hooked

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


class Step:
    def __init__(self, step_fn: Callable[..., Any], options: dict[str, Any]) -> None:
        Options.of(options)
        self.step_fn = partial(_detached, step_fn)
        self.whole, self.in_parts = (Tracer(self.step_fn, options, x) for x in (True, False))
        self.tracer = self.whole
        self.optimizers: dict[Optimizer, tuple[StandIn | None, Bystander]] | None = None
        self.schedules, self.disguises = Schedules([], self.catch_up), ExitStack()
        update_wrapper(self, step_fn, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.optimizers is None:
            return self.observe(args, kwargs)
        groups = (group for optimizer in self.optimizers for group in optimizer.param_groups)
        hooked = any(is_hooked(weight) for group in groups for weight in group["params"])
        self.tracer = self.in_parts if hooked else self.whole
        try:
            self.disguise()
            return self.tracer(*args, **kwargs)
        finally:
            self.disguises.close()
            self.schedules.run_due()

    def disguise(self) -> None:
        for optimizer, (stand_in, bystander) in (self.optimizers or {}).items():
            chosen = stand_in if stand_in and not is_customised(optimizer) else bystander
            self.disguises.enter_context(chosen.standing_for(optimizer))
        for scheduler, methods in self.schedules.methods.items():
            self.disguises.enter_context(replaced(scheduler, **methods))

    def part(self) -> None:
        """Autograd goes through a graph once, so what two backward passes need must be apart."""
        if not self.tracer.whole:
            torch._dynamo.graph_break()

    def catch_up(self) -> None:
        self.disguises.close()
        self.schedules.run_due()
        self.disguise()

    def observe(self, args: Any, kwargs: Any) -> Any:
        """Runs the step in eager, which makes the optimizers' state and shows which there are."""
        stock: dict[Optimizer, bool] = {}

        def on_optimizer(optimizer: Optimizer, *arguments: Any) -> None:
            stock[optimizer] = stock.get(optimizer, True) and is_stock(optimizer)

        with (
            register_optimizer_step_pre_hook(on_optimizer),
            nn.modules.module.register_module_forward_pre_hook(_refuse_hidden_collectives),
        ):
            result = self.step_fn(*args, **kwargs)
        # An optimizer does not know its schedulers, and this call need not have stepped them.
        schedulers = [x for x in gc.get_objects() if issubclass(type(x), LRScheduler)]
        own = [x for x in schedulers if getattr(x, "optimizer", None) in stock]
        self.schedules = Schedules(own, self.catch_up)
        settlers = {x: self.schedules.settler(x) for x in stock}
        self.optimizers = {
            x: (StandIn(x, settle, self.part) if stock[x] else None, Bystander(x, settle))
            for x, settle in settlers.items()
        }
        return result


def compile_step(step_fn: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compiles a function that computes a loss, calls `backward` and steps an optimizer.

    The first call runs in eager. Tensors that the function returns are detached.
    """
    return Step(step_fn, options)
