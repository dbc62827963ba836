"""Compares a compiled program with eager PyTorch in all that its caller can observe.

That is, after every call: the outputs and their strides, the whole storage, the layout and the
gradient of every input, and which tensors share storage. Most tests need only `check`.
"""

import copy
import functools

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils._pytree import tree_leaves


def compiler(backend="irsched", *, dynamic=False, **options):
    """A compile function: torch.compile of one whole graph, with these backend options."""
    return functools.partial(
        torch.compile, backend=backend, fullgraph=True, dynamic=dynamic, options=options or None
    )


def check(fn, *args, compile=None, then=(), twice=False, backward=False, strides=True, **tolerance):
    """Asserts that `compile(fn)` does to a copy of `args` what `fn` does to another copy.

    `then` holds the arguments of further calls, and `twice` repeats all calls on the same, possibly
    mutated, arguments. If `fn` is a module it is copied too, and its state counts as input.
    """
    calls = [args, *then] * (2 if twice else 1)
    want = observe(*copy_with_aliasing((fn, calls)), backward=backward, strides=strides)
    got = observe(*copy_with_aliasing((fn, calls)), compile or compiler(), backward, strides)
    assert_same(got, want, **tolerance)


def copy_with_aliasing(tree):
    """A deep copy in which tensors share storage, and are views of a base, as they were."""
    memo = {}
    for t in _tensors("", tree).values():
        if t._base is not None and t._base.dtype == t.dtype:
            view = copy.deepcopy(t._base, memo).as_strided(t.shape, t.stride(), t.storage_offset())
            memo[id(t)] = view if t._base.requires_grad else view.requires_grad_(t.requires_grad)
    return copy.deepcopy(tree, memo)


def observe(fn, calls, compile=None, backward=False, strides=True):
    """Calls `fn`, or `compile(fn)`, on each tuple of arguments; gives its effects by label."""
    state = fn.state_dict(keep_vars=True) if isinstance(fn, torch.nn.Module) else {}
    run = compile(fn) if compile else fn
    torch.manual_seed(0)
    seen, held = {}, {}
    for n, args in enumerate(calls, 1):
        leaves = [
            leaf.wait() if isinstance(leaf, AsyncCollectiveTensor) else leaf
            for leaf in tree_leaves(run(*args))
        ]
        outputs, inputs = _tensors("output", leaves), _tensors("input", args) | state
        if backward:
            _backward([t for t in outputs.values() if t.requires_grad], seed=n)
        effects = _effects(inputs, outputs, strides)
        effects["non-tensor outputs"] = [None if torch.is_tensor(x) else x for x in leaves]
        seen |= {f"call {n}, {label}": effect for label, effect in effects.items()}
        # Not cloned, so that they show a later call that reuses their memory.
        held |= {f"call {n}, {label} at the end": t.detach() for label, t in outputs.items()}
    return seen | held


def assert_same(got, want, rtol=1e-4, atol=1e-4):
    """Fails with the first way in which the observation `got` departs from `want`."""
    for label, expected in want.items():
        actual = got.get(label)
        if torch.is_tensor(actual) and torch.is_tensor(expected):
            try:
                torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)
            except AssertionError as error:
                raise AssertionError(f"{label}: {error}") from None
        elif torch.is_tensor(actual) or torch.is_tensor(expected) or actual != expected:
            raise AssertionError(f"{label}: got {actual}, eager has {expected}")


def _tensors(role, tree):
    return {f"{role} {i}": t for i, t in enumerate(tree_leaves(tree)) if torch.is_tensor(t)}


def _backward(roots, seed):
    """Backpropagates random gradients: uniform ones would hide a permutation."""
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    rng = torch.Generator().manual_seed(1000 * rank + seed)
    grads = [torch.randn(t.shape, generator=rng, device="cpu").to(t) for t in roots]
    if seed % 2 == 0 and len(roots) > 1:  # a caller need not use every result
        torch.autograd.backward(roots[::2], grads[::2], retain_graph=True)
    torch.autograd.backward(roots, grads)


def _effects(inputs, outputs, strides):
    effects = {}
    storages = {
        k: t.untyped_storage().data_ptr() for k, t in (inputs | outputs).items() if t.numel()
    }
    for label, t in outputs.items():
        effects[label] = t.detach().clone()
        effects[f"{label} aliases"] = [k for k in storages if storages[k] == storages.get(label)]
        if strides and t.numel():
            # The stride of an axis of length one addresses nothing.
            effects[f"{label} strides"] = [t.stride(d) for d in range(t.ndim) if t.size(d) > 1]
    for label, t in inputs.items():
        effects[f"{label} storage"] = t.new_empty(0).set_(t.untyped_storage()).clone()
        effects[f"{label} layout"] = (tuple(t.shape), t.stride(), t.storage_offset())
        leaf = t if t.is_leaf or t._base is None else t._base
        effects[f"{label} grad"] = None if leaf.grad is None else leaf.grad.clone()
    return effects
