"""Lets Python catch the warnings of torch's C++ code, which some bindings would only print."""

from __future__ import annotations

from collections.abc import Callable

import torch


def with_warnings_relayed[Result](function: Callable[[], Result]) -> Result:
    """Calls it from within a binding that turns them into Python's warnings as it returns."""
    results: list[Result] = []

    def call(number: float) -> float:
        results.append(function())
        return number

    torch.empty((), dtype=torch.float32, device="cpu").apply_(call)
    return results.pop()
