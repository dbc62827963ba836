"""Puts off the schedulers' steps until a rate is needed, which is usually in the next call."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from irsched.training.disguises import replaced, watched


class Schedules:
    """`catch_up` calls `run_due` while nothing stands for the schedulers."""

    def __init__(self, schedulers: list[LRScheduler], catch_up: Callable[[], None]) -> None:
        self.due: list[tuple[int, Any, Any]] = []
        self.schedulers, self.catch_up = schedulers, catch_up
        self.settlers = [self.settler(x.optimizer) for x in schedulers]
        self.steps = [self.deferring(n) for n in range(len(schedulers))]

    def settler(self, optimizer: Optimizer) -> Callable[[], None]:
        own = tuple(n for n, x in enumerate(self.schedulers) if x.optimizer is optimizer)

        def settle() -> None:
            if any(number in own for number, _, _ in self.due):
                self.catch_up()

        return settle

    def deferring(self, number: int) -> Callable[..., None]:
        settle = self.settlers[number]

        def step(*args: Any, **kwargs: Any) -> None:
            self.due.append((number, args, kwargs))
            if args or kwargs:  # which may change later
                settle()

        return step

    @contextmanager
    def standing_for_all(self) -> Iterator[None]:
        with ExitStack() as stack:
            for scheduler, step, settle in zip(
                self.schedulers, self.steps, self.settlers, strict=True
            ):
                state = [name for name, x in vars(scheduler).items() if not callable(x)]
                stack.enter_context(replaced(scheduler, step=step))
                stack.enter_context(watched(scheduler, **dict.fromkeys(state, settle)))
            yield

    def run_due(self) -> None:
        while self.due:
            number, args, kwargs = self.due.pop(0)
            self.schedulers[number].step(*args, **kwargs)
