"""Finds what the target of a call names: a registered operator, or one of a few on numbers."""

from __future__ import annotations

import math
import operator as builtin
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from irsched.dialects.errors import IRError
from irsched.runtime.philox import philox_state

_OPERATORS = "add sub mul truediv floordiv mod pow neg pos abs eq ne lt le gt ge and_ or_ xor not_"
_MATH = "ceil floor trunc sqrt log2 sin cos tan sinh cosh tanh asin acos atan"
_SYMBOLIC = "sym_float sym_int sym_max sym_min sym_not sym_ite sym_sum sym_sqrt"

ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(builtin, name) for name in [*_OPERATORS.split(), "lshift", "rshift"]},
    **{name: getattr(math, name) for name in _MATH.split()},
    **{name: getattr(torch, name) for name in _SYMBOLIC.split()},
    "round": round,
}


def _call(function: Callable[..., Any], *args: Any) -> Any:
    """The function is an input of the program, so it is the caller's own."""
    return function(*args)


@contextmanager
def casting(casts: Iterable[tuple[str, torch.dtype]]) -> Iterator[None]:
    # Torch watches a graph's first call with a dispatch mode, below which nothing is cast.
    with _disable_current_modes(), ExitStack() as stack:
        for device, dtype in casts:
            stack.enter_context(torch.autocast(device, dtype))
        yield


def _autocast(target: str, casts: Any, /, *args: Any, **kwargs: Any) -> Any:
    with casting(casts):
        return operator(target)(*args, **kwargs)


# Torch's Python bindings of these take less than half the time of `torch.ops`.
_BINDINGS: dict[str, Callable[..., Any]] = {
    f"aten.{name}.{overload}": getattr(torch, name)
    for name in ("mm", "addmm", "bmm", "baddbmm")
    for overload in ("default", "out", "dtype", "dtype_out")
} | {"irsched.philox_state": philox_state, "irsched.autocast": _autocast}


def operator(target: str) -> Callable[..., Any]:
    namespace, name, overload, *rest = [*target.split("."), "", ""]
    found = _BINDINGS.get(target)
    if namespace == "python":
        found = _call if name == "call" else ON_NUMBERS.get(name)
    elif found is None and not any(rest):
        packet = getattr(getattr(torch.ops, namespace, None), name, None)
        if isinstance(packet, torch._ops.OpOverloadPacket):
            known = overload in packet.overloads()
            found = getattr(packet, overload)._op if known else None if overload else packet
    if found is None:
        raise IRError(f'"{target}" is not a registered operator: import the module that defines it')
    return found
