"""Puts off the schedulers' steps until a rate is needed, which is usually in the next call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler


class Schedules:
    """`methods` stand in for each scheduler's own. `catch_up` calls `run_due` without them."""

    def __init__(self, schedulers: list[LRScheduler], catch_up: Callable[[], None]) -> None:
        self.due: list[tuple[int, Any, Any]] = []
        self.schedulers, self.catch_up = schedulers, torch.compiler.disable(catch_up)
        self.methods = {x: self.methods_for(n, x) for n, x in enumerate(schedulers)}

    def settler(self, optimizer: Optimizer) -> Callable[[], None]:
        own = tuple(n for n, x in enumerate(self.schedulers) if x.optimizer is optimizer)

        def settle() -> None:
            if any(number in own for number, _, _ in self.due):
                self.catch_up()

        return settle

    def methods_for(self, number: int, scheduler: LRScheduler) -> dict[str, Any]:
        settle = self.settler(scheduler.optimizer)

        def step(*args: Any, **kwargs: Any) -> None:
            self.due.append((number, args, kwargs))
            if args or kwargs:  # which may change later
                settle()

        def get_last_lr() -> Any:
            settle()
            return type(scheduler).get_last_lr(scheduler)

        def state_dict() -> dict[str, Any]:
            settle()
            state = type(scheduler).state_dict(scheduler)
            return {name: x for name, x in state.items() if name not in methods}

        methods: dict[str, Any] = {x.__name__: x for x in (step, get_last_lr, state_dict)}
        return methods

    def run_due(self) -> None:
        while self.due:
            number, args, kwargs = self.due.pop(0)
            self.schedulers[number].step(*args, **kwargs)
