"""Translates torch's symbolic sizes and fake tensors into index expressions and layouts."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce
from typing import Any

import sympy
import torch
from torch import SymInt, Tensor

from irsched.dialects.dtypes import BY_TORCH_NAME
from irsched.dialects.index import ONE, ZERO, Index, product, symbol, total
from irsched.dialects.layout import Layout
from irsched.dialects.ranges import ceildiv, floordiv, maximum, mod, nonnegative

_ROUNDED = {"CeilToInt": "CeilDiv", "FloorToInt": "FloorDiv"}  # of a quotient of integers


class Unsupported(Exception):
    """The graph does something that the IR cannot describe."""


class Symbols:
    def __init__(self, device: torch.device, may_guard: bool) -> None:
        self.device, self.may_guard = device, may_guard
        self.known: dict[Any, Index] = {}
        self.hints: dict[str, int] = {}
        self.count = 0

    def name(self, prefix: str, value: SymInt | None = None) -> Index:
        new = symbol(name := f"{prefix}{self.count}")
        self.count += 1
        if value is not None:
            self.known[value.node.expr] = new
            if value.node.hint is not None:
                self.hints[name] = int(value.node.hint)
        return new

    def bind_number(self, value: SymInt | int, prefix: str) -> Index:
        """A symbol for an integer that arrives at run time."""
        # Torch may take it to equal something else. An assert will check that, so assume nothing.
        if not isinstance(value, SymInt) or self.attempt(value) is not None:
            return self.name("z")
        if value.node.is_nested_int():
            raise Unsupported("it has a nested tensor")
        facts: Any = value.node.shape_env
        signed = facts.bound_sympy(value.node.expr).lower < 0
        return self.name("z" if signed else prefix, value)

    def bind_sizes(self, values: Iterable[Any], prefix: str, plain_only: bool = False) -> None:
        """Names the sizes and strides that do not follow from what is bound."""
        tensors = [x for x in values if isinstance(x, Tensor) and x.layout == torch.strided]
        sizes = [n for t in tensors for n in (*t.shape, *t.stride()) if isinstance(n, SymInt)]
        for size in sorted(sizes, key=lambda n: not n.node.expr.is_Symbol):
            if (size.node.expr.is_Symbol or not plain_only) and self.attempt(size) is None:
                self.name(prefix, size)

    def attempt(self, value: Any) -> Index | None:
        try:
            return self.index(value)
        except Unsupported:
            return None

    def index(self, value: SymInt | int) -> Index:
        return self.convert(value.node.expr) if isinstance(value, SymInt) else Index.of(value)

    def convert(self, expr: Any) -> Index:
        if expr in self.known:
            return self.known[expr]
        if expr.is_Integer:
            return Index.of(int(expr))
        name = type(expr).__name__
        if name in _ROUNDED and type(expr.args[0]).__name__ == "IntTrueDiv":
            name, expr = _ROUNDED[name], expr.args[0]
        args = [self.convert(arg) for arg in expr.args]
        if name in ("Add", "Mul", "Identity"):
            return total(args) if name == "Add" else product(args)
        if (
            name in ("Pow", "PowByNatural")
            and args[1].value is not None
            and 0 <= args[1].value <= 8
        ):
            return product([args[0]] * args[1].value)
        if name in ("Max", "Min"):
            return reduce(maximum, args) if name == "Max" else -reduce(maximum, (-x for x in args))
        divisions = {
            "FloorDiv": floordiv,
            "CleanDiv": floordiv,
            "CeilDiv": ceildiv,
            "Mod": mod,
            "PythonMod": mod,
        }
        if name in divisions and nonnegative(args[1]):
            return divisions[name](*args)
        raise Unsupported(f"the size {expr} cannot be computed from the graph's inputs")

    def size(self, value: SymInt | int) -> Index:
        """Only a size that is written as 1 broadcasts, but torch may leave `n - 6` for one."""
        if not isinstance(value, SymInt) or value.node.hint != 1:
            return self.index(value)
        is_one: Any = value == 1
        facts: Any = value.node.shape_env
        if self.may_guard:
            bool(is_one)
        elif is_one is not True and not facts._maybe_evaluate_static(
            is_one.node.expr, axioms=facts.get_axioms()
        ):
            raise Unsupported(f"the size {value} is 1 now, but need not stay so")
        return ONE

    def stride(self, value: SymInt | int) -> Index:
        """Torch writes max(1, n) for a size in a stride, which differs only for an empty tensor."""
        if not isinstance(value, SymInt) or value.node.expr in self.known:
            return self.index(value)

        def is_padded(x: Any) -> bool:
            return type(x).__name__ == "Max" and len(x.args) == 2 and sympy.S.One in x.args

        return self.convert(value.node.expr.replace(is_padded, lambda x: sum(x.args) - 1))

    def device_name(self, device: torch.device) -> str | None:
        own = device.type == self.device.type and device.index in (None, self.device.index)
        return None if own else str(device)

    def layout(self, fake: Tensor, offset: Index = ZERO) -> Layout:
        dtype = BY_TORCH_NAME.get(str(fake.dtype).removeprefix("torch."))
        if dtype is None or fake.layout != torch.strided or fake.is_nested:
            raise Unsupported(f"it has a tensor of type {fake.dtype}, {fake.layout}")
        if fake.is_conj() or fake.is_neg() or fake._is_zerotensor():
            raise Unsupported("it has a lazily conjugated, negated or zero tensor")
        shape, strides = tuple(map(self.size, fake.shape)), tuple(map(self.stride, fake.stride()))
        return Layout(dtype, shape, strides, offset, self.device_name(fake.device))
