"""The updates of torch's optimizers in a form that Dynamo traces, on the optimizers' own state."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

Table = dict[str, Any]  # a parameter group, or the state of one parameter
_SCHEDULED = ("lr", "momentum", "betas")  # what torch's schedulers change


def _sgd(weight: Tensor, grad: Tensor, state: Table, group: Table) -> None:
    if group["weight_decay"]:
        grad = grad + weight * group["weight_decay"]
    if isinstance(momentum := group["momentum"], Tensor) or momentum:
        if (buffer := state.get("momentum_buffer")) is None:
            buffer = state["momentum_buffer"] = grad.clone()
        else:
            buffer.mul_(momentum).add_(grad * (1 - group["dampening"]))
        grad = grad + buffer * momentum if group["nesterov"] else buffer
    weight.sub_(grad * group["lr"])


def _adam(weight: Tensor, grad: Tensor, state: Table, group: Table) -> None:
    lr, (beta1, beta2), decay = group["lr"], group["betas"], group["weight_decay"]
    if not state:
        on_device = group["capturable"] or group["fused"]
        state["step"] = torch.zeros((), device=weight.device if on_device else "cpu")
        for name in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 2 + group["amsgrad"]]:
            state[name] = torch.zeros_like(weight)
    if decay and group["decoupled_weight_decay"]:
        weight.mul_(1 - lr * decay)
    elif decay:
        grad = grad + weight * decay
    mean, square = state["exp_avg"], state["exp_avg_sq"]
    mean.add_((grad - mean) * (1 - beta1))
    square.mul_(beta2).add_(grad * (1 - beta2) * grad)
    if group["amsgrad"]:
        square = state["max_exp_avg_sq"].copy_(torch.maximum(state["max_exp_avg_sq"], square))
    # The count may be on the host. Times one, it and all that follows from it are in kernels.
    count = torch.ones((), dtype=torch.float64, device=weight.device) * state["step"].add_(1)
    root = square.sqrt() / (1 - beta2**count).sqrt() + group["eps"]
    weight.sub_(mean / root * (lr / (1 - beta1**count)))


_UPDATES: dict[type, Callable[[Tensor, Tensor, Table, Table], None]] = {
    SGD: _sgd,
    Adam: _adam,
    AdamW: _adam,
}


def is_stock(optimizer: Optimizer) -> bool:
    """Whether `StandIn` does all that its step does. Call it as that step begins."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    grads = [weight.grad for weight in weights if weight.grad is not None]
    return (
        type(optimizer) in _UPDATES
        and not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
        and not hasattr(optimizer, "found_inf")  # a GradScaler's, for a fused step
        and not any(group["differentiable"] for group in optimizer.param_groups)
        and not any(grad.is_sparse or grad.is_complex() for grad in grads)
    )


@contextmanager
def replaced(owner: object, **attributes: Any) -> Iterator[None]:
    before = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(owner)[name]
        vars(owner).update(before)


@cache
def _look_alike(kind: type) -> type:
    """A class with the same methods that is no Optimizer."""
    bases = reversed(kind.__mro__[:-1])
    members = {
        name: x for base in bases for name, x in vars(base).items() if not name.startswith("__")
    }
    return type(kind.__name__, (), members)


@contextmanager
def disguised(optimizer: Optimizer, **methods: Any) -> Iterator[None]:
    """Dynamo changes the settings of an optimizer that it sees, and loses its gradients."""
    kind: type = type(optimizer)
    optimizer.__class__ = _look_alike(kind)
    try:
        with replaced(optimizer, **methods):
            yield
    finally:
        optimizer.__class__ = kind


class Bystander:
    """Runs an optimizer that has no stand-in as it is, between two graphs."""

    def __init__(self, optimizer: Optimizer) -> None:
        kind: type = type(optimizer)

        def eagerly(method: Callable[..., Any]) -> Any:
            def call(*args: Any, **kwargs: Any) -> Any:
                optimizer.__class__ = kind
                try:
                    return method(*args, **kwargs)
                finally:
                    optimizer.__class__ = _look_alike(kind)

            return torch.compiler.disable(call)

        self.methods = {name: eagerly(getattr(optimizer, name)) for name in ("step", "zero_grad")}

    def standing_for(self, optimizer: Optimizer) -> AbstractContextManager[None]:
        return disguised(optimizer, **self.methods)


class StandIn:
    """Takes the place of a stock optimizer's methods, which Dynamo refuses to trace."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.update = _UPDATES[type(optimizer)]
        self.slots: list[tuple[Tensor, Table, Table]] = []

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            for weight, state, group in self.slots:
                if (grad := weight.grad) is not None:
                    self.update(weight, -grad if group["maximize"] else grad, state, group)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for weight, _, _ in self.slots:
            if set_to_none:
                weight.grad = None
            elif weight.grad is not None:
                weight.grad.zero_()

    @contextmanager
    def standing_for(self, optimizer: Optimizer) -> Iterator[None]:
        """Meanwhile scheduled numbers are tensors, so that a new value needs no new graph."""
        groups, state = optimizer.param_groups, optimizer.state
        self.slots = [(x, state[x], group) for group in groups for x in group["params"]]
        swapped = []
        for group in groups:
            for name in _SCHEDULED:
                value = group.get(name)
                numbers = value if isinstance(value, tuple | list) else [value]
                if all(type(x) in (int, float) for x in numbers) and (value or name == "lr"):
                    tensors = [torch.tensor(x, dtype=torch.float64, device="cpu") for x in numbers]
                    group[name] = tuple(tensors) if numbers is value else tensors[0]
                    swapped.append((group, name))
        try:
            with disguised(optimizer, step=self.step, zero_grad=self.zero_grad):
                yield
        finally:
            # The step may have given them new values itself.
            for group, name in swapped:
                if isinstance(now := group[name], tuple | list):
                    group[name] = tuple(map(float, now))
                elif isinstance(now, Tensor):
                    group[name] = now.item()
            for weight in [x for x, own, _ in self.slots if not own]:
                state.pop(weight, None)
            self.slots = []
