"""Checks that the arguments of a call are what a graph was compiled for."""

from __future__ import annotations

import operator
from collections.abc import Container, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from irsched.dialects.dtypes import BY_TORCH_NAME, DType
from irsched.dialects.index import Atom, Index, evaluate
from irsched.dialects.layout import Layout
from irsched.runtime.evaluator import torch_dtype
from irsched.runtime.interface import Interface
from irsched.runtime.tensors import conform, has_strides


class UnfitArguments(ValueError):
    """Raised before a program has done anything."""


def byte_range(tensor: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize


def neighbours(tensors: dict[int, Tensor]) -> Iterator[tuple[int, int]]:
    """Pairs whose ranges of bytes intersect."""
    reaching: list[tuple[int, int]] = []
    for (start, end), n in sorted((byte_range(t), n) for n, t in tensors.items() if t.numel()):
        reaching = [(other_end, m) for other_end, m in reaching if other_end > start]
        yield from ((m, n) for _, m in reaching if tensors[m].device == tensors[n].device)
        reaching.append((end, n))


def _layout_in_memory(tensor: Tensor) -> Layout:
    dtype: DType = BY_TORCH_NAME[str(tensor.dtype).removeprefix("torch.")]
    shape, strides = (tuple(map(Index.of, x)) for x in (tensor.shape, tensor.stride()))
    return Layout(dtype, shape, strides, Index.of(tensor.data_ptr() // tensor.itemsize))


def overlapping(
    tensors: dict[int, Tensor], among: Container[int] | None = None
) -> Iterator[tuple[int, int]]:
    """Pairs that may share a byte, or just those of which one is `among` some."""
    # A storage that was resized to nothing has no address.
    for m, n in neighbours({n: x for n, x in tensors.items() if x.data_ptr()}):
        if among is None or m in among or n in among:
            if not _layout_in_memory(tensors[m]).apart_from(_layout_in_memory(tensors[n])):
                yield m, n


class OverlapCheck:
    """An input that a graph overwrites must share no memory with another input."""

    def __init__(self, interface: Interface) -> None:
        self.names = [x.name or f"input {n}" for n, x in enumerate(interface.inputs)]
        self.tensors, self.written = interface.with_memory, interface.written
        self.resizable = [n for n in self.tensors if interface.inputs[n].symbolic]
        self.passed: set[tuple[object, ...]] = set()
        self.spans: dict[int, int] = {}  # in bytes

    def __call__(self, args: Sequence[Any]) -> None:
        starts = [args[n].data_ptr() for n in self.tensors]
        key = (*starts, *[(args[n].shape, args[n].stride()) for n in self.resizable])
        if key not in self.passed:
            if self.ranges_meet(args, starts):
                self.compare_elements(args)
            if len(self.passed) >= 256:
                self.passed.clear()
            self.passed.add(key)

    def ranges_meet(self, args: Sequence[Any], starts: list[int]) -> bool:
        """A quick test, since one new batch among a model's weights is enough to need it."""
        ranges = {n: byte_range(args[n]) for n in (self.resizable if self.spans else self.tensors)}
        self.spans = spans = self.spans | {n: max(0, b - a) for n, (a, b) in ranges.items()}
        ends = sorted(map(operator.add, starts, spans.values()))
        return any(map(operator.gt, ends, sorted(starts)[1:]))

    def compare_elements(self, args: Sequence[Any]) -> None:
        for m, n in overlapping({n: args[n] for n in self.tensors}, self.written):
            raise UnfitArguments(
                f"{self.names[m]} and {self.names[n]} may overlap, and one is overwritten"
            )


def _integers(arg: Any) -> tuple[Any, ...]:
    return (*arg.shape, *arg.stride()) if isinstance(arg, Tensor) else (arg,)


class Restride:
    """For a backward graph. Saved tensors pass through hooks, so nothing guards their layout."""

    def __init__(self, interface: Interface) -> None:
        self.sources = interface.binders
        layouts = [(n, x.layout) for n, x in enumerate(interface.inputs) if x.layout and x.used]
        self.expected = [
            (n, x, None if x.symbols else tuple(k.value for k in x.strides), torch_dtype(x.dtype))
            for n, x in layouts
        ]

    def __call__(self, args: list[Any]) -> None:
        values: dict[Atom, int] = {x: _integers(args[n])[at] for x, n, at in self.sources}
        for n, layout, strides, dtype in self.expected:
            if (arg := args[n]) is not None and (arg.stride() != strides or arg.dtype is not dtype):
                sizes = [evaluate(x, values.__getitem__) for x in layout.shape + layout.strides]
                shape, steps = tuple(sizes[: layout.rank]), tuple(sizes[layout.rank :])
                args[n] = conform(arg, shape, steps, dtype)


class TypeCheck:
    """For callers that Dynamo does not guard. An input that is only read may have any strides."""

    def __init__(self, interface: Interface, device: torch.device) -> None:
        self.inputs, self.device = interface.inputs, device
        self.written, self.binders = interface.written, interface.binders
        self.passed: list[object] | None = None

    def __call__(self, args: list[Any]) -> None:
        key: list[object] = [
            (x.shape, x.stride(), x.dtype, x.device)
            if isinstance(x, Tensor)
            else (type(x), type(x) is int and x)
            for x in args
        ]
        if key != self.passed and self.fit(args):
            self.passed = key

    def fit(self, args: list[Any]) -> bool:
        """Copies what has other strides, and says whether nothing had."""
        if len(args) != len(self.inputs):
            raise UnfitArguments(f"the program takes {len(self.inputs)} arguments, not {len(args)}")
        for n, (value, arg) in enumerate(zip(self.inputs, args, strict=True)):
            if layout := value.layout:
                wanted = (
                    torch_dtype(layout.dtype),
                    layout.rank,
                    torch.device(layout.device or self.device),
                )
                if (
                    not isinstance(arg, Tensor)
                    or (arg.dtype, arg.dim(), arg.device) != wanted
                    or arg.layout != torch.strided
                ):
                    raise self.refusal(n, arg)
            elif value.integers and not isinstance(arg, int):
                raise self.refusal(n, arg)
        found = list(map(_integers, args))
        symbols: dict[Atom, int] = {symbol: found[n][at] for symbol, n, at in self.binders}
        for symbol, n, _ in self.binders:
            if symbols[symbol] < 0 and not symbol.signed:
                raise self.refusal(n, args[n])
        unchanged = True
        for n, value in enumerate(self.inputs):
            expected = tuple(evaluate(x, symbols.__getitem__) for x in value.integers)
            if not value.layout:
                if expected and expected != found[n]:
                    raise self.refusal(n, args[n])
                continue
            shape, strides = expected[: args[n].dim()], expected[args[n].dim() :]
            if args[n].shape != shape:
                raise self.refusal(n, args[n])
            if not has_strides(args[n], strides):
                if n in self.written or not value.layout.is_injective:
                    raise self.refusal(n, args[n])
                args[n], unchanged = conform(args[n], shape, strides, args[n].dtype), False
        return unchanged

    def refusal(self, n: int, arg: object) -> UnfitArguments:
        value = self.inputs[n]
        wanted = (
            f"{value.layout} on {value.layout.device or self.device}"
            if value.layout
            else f"the integer {value.integers[0]}"
        )
        got = (
            f"{arg.dtype}{list(arg.shape)} strides {list(arg.stride())} on {arg.device}"
            if isinstance(arg, Tensor)
            else repr(arg)
        )
        return UnfitArguments(
            f"argument {n} ({value.name or 'unnamed'}) must be {wanted}, not {got}"
        )
