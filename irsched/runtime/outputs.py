"""Makes the results of a forward graph fit for autograd, which tracks each tensor object."""

from __future__ import annotations

from typing import Any

from irsched.runtime.interface import Interface, Run


def tracked(run: Run, interface: Interface) -> Run:
    """Results that share memory become different objects that count their writes together.

    One object cannot be both detached and differentiable. And a write to an input or a result must
    be noticed when a view of it was saved.
    """
    tensors = set(interface.with_memory)
    lent = [(n, at) for n, at in enumerate(interface.aliased) if at is not None and at in tensors]
    if not (lent or interface.twins):
        return run

    def checked(args: list[Any]) -> list[Any]:
        owners = [(n, args[at]) for n, at in lent]
        results = run(args)
        owners = [(n, x) for n, x in owners if results[n] is not x]
        for n, owner in [*owners, *((n, results[first]) for n, first in interface.twins)]:
            if (x := results[n]).dtype == owner.dtype:
                results[n] = owner.as_strided(x.shape, x.stride(), x.storage_offset()).detach()
        return results

    return checked
