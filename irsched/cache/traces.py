"""Lets a warm start skip AOTAutograd's tracing.

AOTAutograd can bundle what it traced, with what its compilers gave, into an entry. Its own cache
would key that loosely and keep it in a shared temporary folder, so for the length of one call it is
given our key and our store. All of this is private to torch: where it differs, nothing is cached.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._inductor.output_code import OutputCode
from torch.utils._python_dispatch import _disable_current_modes

from irsched.cache.keys import Uncacheable
from irsched.cache.store import Store, optional
from irsched.cache.trace_key import trace_key

Boxed = Callable[[list[Any]], Any]


class Compiled(OutputCode):
    """What a compiler gives AOTAutograd. An entry holds only `build`, if that can be pickled."""

    def __init__(self, build: Callable[[], Boxed], lazy: bool) -> None:
        self.build, self.lazy, self._boxed_call = build, lazy, True
        self.run = self._build_and_run if lazy else build()

    def _build_and_run(self, args: list[Any]) -> Any:
        self.run = self.build()
        return self.run(args)

    def __call__(self, inputs: Any) -> Any:
        return self.run(inputs)

    def __reduce__(self) -> Any:
        return Compiled, (self.build, self.lazy)

    def post_compile(self, *args: Any, **kwargs: Any) -> None:
        pass


class _Entry:
    def __init__(self, store: Store, key: str, inputs: Sequence[Any]) -> None:
        mode: Any = torch._guards.TracingContext.get().fake_mode
        self.store, self.key, self.sizes = store, key, mode.shape_env
        self.known = len(self.sizes.guards)  # which the key covers
        self.integers = [x for x in inputs if isinstance(x, torch.SymInt)]
        self.symbols = {x.node.expr for x in self.integers}
        if any(x.node.hint is None for x in self.integers):
            raise Uncacheable("a size is not known")

    def look_up(self, *args: Any, **kwargs: Any) -> tuple[Any, bytes] | None:
        entry = self.store.get(self.key)
        return entry and (entry, b"")  # the bytes are for torch's own precompiling

    def save(self, key: str, entry: Any, *args: Any, **kwargs: Any) -> None:
        with optional("keep a trace"), _disable_current_modes():
            # Torch would drop a guard that it cannot state in terms of the inputs.
            added = self.sizes.guards[self.known :]
            if key != self.key or any(x.expr.free_symbols - self.symbols for x in added):
                raise Uncacheable("it holds only under a guard that cannot be kept")
            if entry.runtime_metadata.tokens or entry.runtime_metadata.num_backward_tokens:
                raise Uncacheable("torch would load it without the tokens that order its effects")
            entry.guards_expr = self.sizes.produce_guards_expression(self.integers, guards=added)
            self.store.put(key, entry)

    def installed(self) -> ExitStack:
        from torch._functorch._aot_autograd import autograd_cache

        cache, key = autograd_cache.AOTAutogradCache, (self.key, list[str]())
        # An entry is made at once, so the backward graph cannot wait to be imported.
        settings = "force_autograd_cache bundled_autograd_cache force_non_lazy_backward_lowering"
        with ExitStack() as stack:
            for patch in (
                torch._functorch.config.patch(dict.fromkeys(settings.split(), True)),
                mock.patch.object(autograd_cache, "autograd_cache_key", lambda *_, **__: key),
                mock.patch.object(cache, "_lookup", self.look_up),
                mock.patch.object(cache, "save", self.save),
            ):
                stack.enter_context(patch)
            return stack.pop_all()


@contextmanager
def cached_tracing(module: fx.GraphModule, inputs: Sequence[Any], *more: object) -> Iterator[bool]:
    """Surrounds a call of AOTAutograd, and says whether its compilers must give a `Compiled`."""
    with ExitStack() as stack:
        installed = None
        if store := Store.configured():
            with optional("look for a trace"):
                entry = _Entry(store, trace_key(module, inputs, *more), inputs)
                installed = stack.enter_context(entry.installed())
        yield installed is not None
