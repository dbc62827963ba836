"""Runs a kernel's loop nests with ATen operators, one tensor dimension for each loop."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any, cast

import torch
from torch import Tensor

from irsched.backend.triton_kernel import Signature
from irsched.dialects.dtypes import DType
from irsched.dialects.index import (
    Atom,
    FloorDiv,
    Index,
    Lookup,
    Loop,
    Max,
    Symbol,
    Window,
    evaluate,
)
from irsched.dialects.nest import Access, Nest, Store, is_plain_matmul
from irsched.dialects.scalar import REDUCTIONS, Scalar, identity, looked_up
from irsched.runtime.philox import philox
from irsched.runtime.tensors import view_as


def torch_dtype(dtype: DType) -> torch.dtype:
    return cast(torch.dtype, getattr(torch, dtype.torch_name))


class _Evaluation:
    def __init__(
        self,
        nest: Nest,
        buffers: Mapping[int, Any],
        symbols: Mapping[Atom, int],
        device: torch.device,
    ) -> None:
        self.nest, self.buffers, self.symbols, self.device = nest, buffers, symbols, device
        self.extents = {loop: max(0, self.number(loop.extent)) for loop in nest.loops}
        self.values: dict[str, Tensor] = {}

    def number(self, index: Index) -> int:
        return evaluate(index, self.symbols.__getitem__)

    def shape(self, loops: Any) -> list[int]:
        return [extent if loop in loops else 1 for loop, extent in self.extents.items()]

    def full(self, number: Any, dtype: torch.dtype) -> Tensor:
        wide = torch.float64 if dtype.is_floating_point else torch.int64
        return torch.full(self.shape(()), number, dtype=wide, device=self.device).to(dtype)

    def atom(self, atom: Atom) -> Any:
        if isinstance(atom, Symbol):
            return self.symbols[atom]
        if isinstance(atom, Loop):
            return torch.arange(self.extents[atom], device=self.device).view(self.shape([atom]))
        if isinstance(atom, Lookup):
            found, extent = self.values[atom.data.key].long(), self.number(atom.extent)
            if (outside := found[(found < 0) | (found >= extent)]).numel():
                raise IndexError(f"index out of bounds for size {extent}: {outside[0].item()}")
            return found
        a, b = map(self.index, atom.operands)
        if isinstance(atom, Window):
            # Masked lanes repeat a live one, so that they cannot divide by zero or fail a check.
            return torch.minimum(a, b - 1).clamp(min=0)
        if isinstance(atom, Max):
            return torch.maximum(a, b)
        return a // b.clamp(min=1) if isinstance(atom, FloorDiv) else a % b.clamp(min=1)

    def index(self, index: Index) -> Tensor:
        terms = (reduce(operator.mul, map(self.atom, atoms), k) for atoms, k in index.terms)
        return reduce(operator.add, terms, self.full(0, torch.int64))

    def elements(self, access: Access) -> Tensor:
        """All of a buffer from its start, flat."""
        base, dtype = self.buffers[access.buffer], torch_dtype(access.dtype)
        size = base.untyped_storage().nbytes() - base.storage_offset() * base.itemsize
        return view_as(base, (max(0, size // dtype.itemsize),), (1,), 0, dtype)

    def strided(self, access: Access) -> Tensor | None:
        """The elements as a view, if strides can describe them."""
        address = access.address
        affine = all(len(m) < 2 and all(isinstance(x, Loop) for x in m) for m in address.linear)
        strides = [self.number(address.stride(loop)) for loop in self.extents] if affine else [-1]
        if min(strides, default=0) < 0:
            return None
        flat = self.elements(access)
        start = int(flat.storage_offset()) + self.number(address.offset)
        return flat.as_strided(self.shape(address.loops), strides, start)

    def load(self, load: Scalar) -> Tensor:
        dtype = torch_dtype(load.dtype)
        if not isinstance(self.buffers[load.buffer], Tensor):
            return self.full(self.buffers[load.buffer], dtype)
        if (view := self.strided(load)) is not None:
            return view.clone() if load.buffer in self.nest.written else view
        flat, address = self.elements(load), self.index(load.address)
        windows = (x for x in load.address.nested_atoms if isinstance(x, Window))
        if not flat.numel() or any(self.number(x.extent) <= 0 for x in windows):
            return torch.ones_like(address, dtype=dtype)
        return flat[address]

    def inside(self, index: Index, extent: Index) -> Tensor:
        at = self.index(index)
        return (at >= 0) & (at < self.number(extent))

    def reduced(self, value: Scalar, term: Tensor) -> Tensor:
        term = term.expand(self.shape(self.nest.columns + tuple(value.loops)))
        if not term.numel():
            return self.full(identity(value.op, value.dtype).number, term.dtype)
        flat = term.flatten(len(self.nest.rows))
        return cast(
            Tensor, getattr(flat, value.op)(-1).to(term.dtype).view(self.shape(value.loops))
        )

    def matmul(self, value: Scalar) -> Tensor:
        """Without the products, which are as many times larger than an operand as it has rows."""
        rows, factors = len(self.nest.rows), value.args[0].args
        spread = (
            self.values[x.key].expand(self.shape({*x.loops, *self.nest.columns})) for x in factors
        )
        total = torch.einsum("...k,...k->...", *(x.flatten(rows).float() for x in spread))
        return total.reshape(self.shape(value.loops))

    def compute(self, value: Scalar) -> Tensor:
        args, dtype = [self.values[arg.key] for arg in value.args], torch_dtype(value.dtype)
        match value.op:
            case "const":
                return self.full(value.number, dtype)
            case "load":
                return self.load(value)
            case "index":
                return self.index(value.address)
            case "inside":
                return self.inside(*value.indices)
            case "cast":
                return args[0].to(dtype)
            case "philox":
                return philox(*args)
            case "product":
                return args[0].float() * args[1].float()
        if value.op in REDUCTIONS:
            return self.reduced(value, args[0])
        return cast(Tensor, getattr(torch, value.op)(*args))

    def store(self, store: Store) -> None:
        value, shape = self.values[store.value.key], self.shape(self.nest.loops_of(store))
        if store.direct and (view := self.strided(store)) is not None:
            view.copy_(value)
            return
        live = self.full(True, torch.bool).expand(shape)
        for window in (x for x in store.address.nested_atoms if isinstance(x, Window)):
            live = live & self.inside(*window.operands)
        address, value = (x.expand(shape)[live] for x in (self.index(store.address), value))
        if store.atomic:
            self.elements(store).scatter_reduce_(0, address, value, store.atomic)
        else:
            self.elements(store).scatter_(0, address, value)

    def run(self) -> None:
        nest = self.nest
        if not all(self.extents[loop] for loop in nest.rows):
            return
        sums = set(nest.reductions if is_plain_matmul(nest) else ())
        inputs = {x: (x.args[0] if x in sums else x).inputs for x in nest.values}
        uses = Counter(x.key for value in nest.values for x in inputs[value])
        uses.update(x.key for s in nest.stores for x in (s.value, *looked_up([s.address])))
        for value in nest.values:
            if uses[value.key]:
                self.values[value.key] = (self.matmul if value in sums else self.compute)(value)
            for used in inputs[value]:
                uses[used.key] -= 1
                if not uses[used.key]:
                    del self.values[used.key]
        for store in nest.stores:
            self.store(store)


def evaluated(signature: Signature) -> Callable[..., None]:
    """Stands in for the Triton kernel with this signature."""
    operands = [buffer for buffer, _ in signature.pointers + signature.numbers]

    def launch(programs: int, *arguments: Any) -> None:
        buffers = dict(zip(operands, arguments, strict=False))
        symbols: dict[Atom, int] = dict(
            zip(signature.symbols, arguments[len(operands) :], strict=False)
        )
        for nest in signature.nests:
            _Evaluation(nest, buffers, symbols, arguments[0].device).run()

    return launch
