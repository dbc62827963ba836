"""The updates of torch's optimizers in a form that Dynamo traces, on the optimizers' own state."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import groupby
from typing import Any, cast

import torch
from torch import Tensor, _foreach_add, _foreach_div, _foreach_mul, _foreach_sqrt
from torch.distributed.tensor import DTensor
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._pytree import tree_leaves, tree_map

from irsched.training.disguises import STANDS_FOR_NUMBER, replaced, watched

Table = dict[str, Any]  # a parameter group, or the state of one parameter
Slot = tuple[Tensor, Table]  # a parameter and its state
Tensors = list[Tensor] | tuple[Tensor, ...]
_SCHEDULED = ("lr", "momentum", "betas")  # what torch's schedulers change


# An update takes lists of this rank's parts, which trace far faster than DTensors one by one.


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _local_grad(weight: Tensor) -> Tensor:
    grad = cast(Tensor, weight.grad)
    if isinstance(weight, DTensor) and cast(DTensor, grad).placements != weight.placements:
        grad = cast(DTensor, grad).redistribute(placements=weight.placements)
    return _local(grad)


def _wide(tensors: Tensors) -> list[Tensor]:
    return [x.to(torch.promote_types(x.dtype, torch.float32), copy=True) for x in tensors]


def _sgd(slots: list[Slot], weights: Tensors, grads: Tensors, group: Table) -> None:
    if group["weight_decay"]:
        grads = _foreach_add(grads, _foreach_mul(weights, group["weight_decay"]))
    if isinstance(momentum := group["momentum"], Tensor) or momentum:
        buffers = []
        for (weight, state), grad in zip(slots, grads, strict=True):
            if state.get("momentum_buffer") is None:
                state["momentum_buffer"] = torch.empty_like(weight)
                buffers.append(_local(state["momentum_buffer"]).copy_(grad))
            else:
                buffer = _local(state["momentum_buffer"])
                buffers.append(buffer.mul_(momentum).add_(grad * (1 - group["dampening"])))
        by_default = group["foreach"] is None and not group["fused"] and weights[0].is_cuda
        if not group["nesterov"]:
            grads = buffers
        elif group["foreach"] or by_default:  # torch's overwrites the gradients then
            torch._foreach_add_(grads, _foreach_mul(buffers, momentum))
        else:
            grads = _foreach_add(grads, _foreach_mul(buffers, momentum))
    torch._foreach_sub_(weights, _foreach_mul(grads, group["lr"]))


def _adam(slots: list[Slot], weights: Tensors, grads: Tensors, group: Table) -> None:
    lr, (beta1, beta2), decay = group["lr"], group["betas"], group["weight_decay"]
    names = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 2 + group["amsgrad"]]
    for weight, state in slots:
        if not state:
            on_device = group["capturable"] or group["fused"]
            state["step"] = torch.zeros((), device=weight.device if on_device else "cpu")
            state.update({name: torch.zeros_like(weight) for name in names})
    stored = updated = [weights, *([_local(state[name]) for _, state in slots] for name in names)]
    if widens := group["fused"] and any(x.itemsize < 4 for x in weights):
        grads, updated = _wide(grads), [_wide(x) for x in stored]
    weights, means, squares, *most = updated
    if decay and group["decoupled_weight_decay"]:
        torch._foreach_mul_(weights, 1 - lr * decay)
    elif decay:
        grads = _foreach_add(grads, _foreach_mul(weights, decay))
    torch._foreach_add_(means, _foreach_mul(torch._foreach_sub(grads, means), 1 - beta1))
    torch._foreach_mul_(squares, beta2)
    torch._foreach_addcmul_(squares, _foreach_mul(grads, 1 - beta2), grads)
    if most:
        torch._foreach_maximum_(most[0], squares)
    steps = [state["step"] for _, state in slots]
    torch._foreach_add_(steps, 1)
    # The counts may be on the host. Times one, they and all that follows from them are in kernels.
    one = torch.ones((), dtype=torch.float64, device=weights[0].device)
    ones = [one] * len(slots)
    counts = _foreach_mul(ones, steps)
    first, second = (
        torch._foreach_sub(ones, torch._foreach_pow([one * beta] * len(slots), counts))
        for beta in (beta1, beta2)
    )
    roots = _foreach_div(_foreach_sqrt(most[0] if most else squares), _foreach_sqrt(second))
    moves = _foreach_div(means, _foreach_add(roots, group["eps"]))
    torch._foreach_addcmul_(weights, moves, _foreach_div([one * -lr] * len(slots), first))
    if widens:  # torch's fused update rounds only here
        for narrow, wide in zip(stored, updated, strict=True):
            torch._foreach_copy_(narrow, wide)


_UPDATES: dict[type, Callable[[list[Slot], Tensors, Tensors, Table], None]] = {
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
        and len(set(weights)) == len(weights)
        and not hasattr(optimizer, "found_inf")  # a GradScaler's, for a fused step
        and not any(group["differentiable"] for group in optimizer.param_groups)
        and not any(grad.is_sparse or grad.is_complex() for grad in grads)
    )


def is_customised(optimizer: Optimizer) -> bool:
    """Whether it has hooks, or methods of its own other than the wrapper that schedulers add."""
    step = vars(optimizer).get("step")
    stock = hasattr(step, "_wrapped_by_lr_sched") and step.__wrapped__ is type(optimizer).step  # type: ignore[union-attr]
    hooks = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    shared = _global_optimizer_pre_hooks, _global_optimizer_post_hooks
    return any([*hooks, *shared, step and not stock, "zero_grad" in vars(optimizer)])


@contextmanager
def _scheduled_as_tensors(group: Table, device: torch.device) -> Iterator[None]:
    """So that a new value needs no new graph. The step may give them new values itself."""
    given: dict[int, tuple[Tensor, float]] = {}  # by the tensor's id

    def tensor(number: float) -> Tensor:
        made = torch.full((), number, dtype=torch.float64, device=device)
        given[id(made)], vars(made)[STANDS_FOR_NUMBER] = (made, number), True
        return made

    def number(value: Any) -> Any:
        if id(value) in given and not value._version:  # reading it would wait for the GPU
            return given[id(value)][1]
        return value.item() if isinstance(value, Tensor) else value

    names = [
        name
        for name in _SCHEDULED
        if group.get(name) or name == "lr"
        if all(isinstance(x, int | float) for x in tree_leaves(group[name]))
    ]
    group.update({name: tree_map(tensor, group[name]) for name in names})
    try:
        yield
    finally:
        group.update({name: tree_map(number, group[name]) for name in names})


class StandIn:
    """Takes the place of a stock optimizer's methods, which Dynamo refuses to trace."""

    def __init__(
        self,
        optimizer: Optimizer,
        settle: Callable[[], None],
        part: Callable[[], None],
        renew: Callable[[], None],
        replayed: bool,
    ) -> None:
        """`settle` brings the rates up to date, and `renew` enters `standing_for` afresh.

        A step that is `replayed` as a CUDA graph can take no numbers from the host.
        """
        self.update, self.settle, self.part = _UPDATES[type(optimizer)], settle, part
        self.renew, self.replayed, self.stale = renew, replayed, False
        self.slots: list[Slot] = []
        self.batches: list[tuple[Table, list[Slot]]] = []  # those of one group on one device

    def doubt_state(self) -> None:
        self.stale = True

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        self.settle()
        if self.stale:
            self.renew()
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            for group, batch in self.batches:
                if slots := [slot for slot in batch if slot[0].grad is not None]:
                    weights: Tensors = [_local(weight) for weight, _ in slots]
                    grads: Tensors = [_local_grad(weight) for weight, _ in slots]
                    grads = torch._foreach_neg(grads) if group["maximize"] else grads
                    if not isinstance(group["lr"], Tensor):  # or Dynamo would build its value in
                        one = torch.ones((), dtype=torch.float64, device=grads[0].device)
                        group = {**group, "lr": one * group["lr"]}
                    self.update(slots, weights, grads, group)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.part()
        for weight, _ in self.slots:
            if set_to_none:
                weight.grad = None
            elif weight.grad is not None:
                weight.grad.zero_()

    @contextmanager
    def standing_for(self, optimizer: Optimizer) -> Iterator[None]:
        groups, state = optimizer.param_groups, optimizer.state
        self.batches = [
            (group, [(x, state[x]) for x in batch])
            for group in groups
            for _, batch in groupby(group["params"], lambda x: x.device)
        ]
        self.slots = [slot for _, batch in self.batches for slot in batch]
        self.stale = False
        for weight, own in self.slots if self.replayed else ():
            if "step" in own and own["step"].is_cpu:
                own["step"] = own["step"].to(weight.device)
        try:
            with ExitStack() as stack:
                for group in groups:
                    devices = {x.device for x in group["params"]} if self.replayed else set()
                    home = devices.pop() if len(devices) == 1 else torch.device("cpu")
                    stack.enter_context(_scheduled_as_tensors(group, home))
                stack.enter_context(replaced(optimizer, step=self.step, zero_grad=self.zero_grad))
                stack.enter_context(
                    watched(optimizer, param_groups=self.settle, state=self.doubt_state)
                )
                yield
        finally:
            for weight in [x for x, own in state.items() if not own]:
                del state[weight]
            self.slots, self.batches = [], []
