"""States an order between operations, in plain Python."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._library.effects import EffectType
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._pytree import tree_leaves


# The two mark a stretch of the traced graph. As effects, no pass of torch's drops or swaps them.
@torch.library.custom_op("irsched::enter_order", mutates_args=())
def _enter(finished: list[Tensor], started: list[Tensor]) -> None:
    pass


@torch.library.custom_op("irsched::exit_order", mutates_args=())
def _exit() -> None:
    pass


for _marker in (_enter, _exit):
    _marker.register_fake(lambda *args: None)
    _marker.register_effect(EffectType.ORDERED)


class Started:
    def __init__(self, result: Tensor) -> None:
        self.result = result


def started(result: Tensor) -> Started:
    """As a dependency: the start of the collective that gives `result`, rather than its end."""
    if not isinstance(result, Tensor):
        raise TypeError(f"started takes the result of a collective, not {type(result).__name__}")
    return Started(result)


def _plain(tensor: Any) -> Any:
    return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach()


def control_deps[**Parameters, Result](
    deps: Any,
    fn: Callable[Parameters, Result],
    /,
    *args: Parameters.args,
    **kwargs: Parameters.kwargs,
) -> Result:
    """Calls `fn`. Compiled, all that it does runs after the operations that produced `deps`."""
    flat = tree_leaves(deps)
    for dep in flat:
        if not isinstance(dep, (Tensor, Started, int, float, torch.SymInt, type(None))):
            raise TypeError(
                f"a dependency is a tensor or started(tensor), not {type(dep).__name__}"
            )
    if not torch.compiler.is_compiling() and get_proxy_mode() is None:
        return fn(*args, **kwargs)
    _enter(
        [_plain(dep) for dep in flat if isinstance(dep, Tensor)],
        [_plain(dep.result) for dep in flat if isinstance(dep, Started)],
    )
    result = fn(*args, **kwargs)
    _exit()
    return result
