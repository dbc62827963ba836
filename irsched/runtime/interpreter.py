"""Runs a kernel on CPU tensors in Triton's interpreter, corrected to behave as a GPU does.

The stock interpreter truncates to bfloat16, has no libdevice, skips device asserts, follows any
pointer, and runs programs in order, which hides races between them.
"""

import dataclasses
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray
from triton.language.extra import libdevice
from triton.runtime import interpreter as stock
from triton.runtime.interpreter import InterpretedFunction, TensorHandle
from triton.runtime.jit import JITFunction

from irsched.runtime.kernel import LANGUAGE_LOCK, Kernel, Parameter

_Array = NDArray[Any]

_SAME_IN_TORCH = """
    exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan atan2 sinh cosh tanh asinh
    acosh atanh erf erfc erfinv lgamma pow rsqrt sqrt floor ceil trunc copysign hypot
"""
LIBDEVICE: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(torch, name) for name in _SAME_IN_TORCH.split()},
    "nearbyint": torch.round,
    "signbit": lambda x: torch.signbit(x).int(),
    # Torch's vectorised fmod gives NaN where the quotient overflows.
    "fmod": lambda a, b: torch.from_numpy(np.fmod(a.numpy(), b.numpy())),
}


class OutOfBoundsError(Exception):
    """A kernel reached memory that belongs to none of its arguments."""


def interpreted(kernel: Kernel, seed: int | None) -> Callable[..., None]:
    """Stands in for `kernel`. With a seed, each launch runs its programs in a new order."""
    shuffler = random.Random(seed)

    def launch(programs: int, *arguments: Any) -> None:
        variant = kernel.variant(arguments)
        tensors = [a for a in arguments if isinstance(a, torch.Tensor)]
        if not all(tensor.is_cpu for tensor in tensors):
            raise ValueError(f"{kernel.name} can only be interpreted on CPU tensors")
        order = list(range(programs))
        if seed is not None:
            shuffler.shuffle(order)
        with _interpreting(tensors) as builder:
            values = [_argument(p, a) for p, a in zip(variant, arguments, strict=True)]
            body = _rewritten(kernel.fn)
            builder.set_grid_dim(programs, 1, 1)
            for program in order:
                builder.set_grid_idx(program, 0, 0)
                try:
                    body(*values)
                except Exception as error:
                    error.add_note(f"in program {program} of kernel {kernel.name}")
                    raise

    return launch


def _argument(parameter: Parameter, value: Any) -> Any:
    if parameter.type == "constexpr":
        return value
    dtype = tl.str_to_ty(parameter.type, None)
    raw = value.data_ptr() if dtype.is_ptr() else value
    return tl.tensor(TensorHandle(np.array([raw], stock._get_np_dtype(dtype)), dtype), dtype)


def _rewritten(fn: Callable[..., Any]) -> Any:
    return InterpretedFunction.rewritten_fn.get(fn) or InterpretedFunction(fn).rewrite()


@contextmanager
def _interpreting(tensors: Sequence[torch.Tensor]) -> Iterator[Any]:
    """Makes triton.language compute instead of emitting IR, and puts everything back."""

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        return _rewritten(function.fn)(*args, **kwargs)

    builder = stock.interpreter_builder
    storages = [tensor.untyped_storage() for tensor in tensors]
    with LANGUAGE_LOCK, np.errstate(all="ignore"):
        # Triton patches the modules that a function can see. Library functions see tl.core.
        patches = stock._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
        try:
            patch = patches.set_attr
            # Triton holds this one builder in many places, so it cannot be replaced.
            patch(builder, "__class__", _Builder)
            patch(builder, "extents", {(s.data_ptr(), s.data_ptr() + s.nbytes()) for s in storages})
            options = dataclasses.replace(builder.options, debug=True, sanitize_overflow=False)
            patch(builder, "options", options)
            patch(JITFunction, "__call__", call)
            patch(InterpretedFunction, "__call__", call)
            patch(stock.ReduceOps, "apply_impl", _reduce)
            patch(tl.tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))
            for name in LIBDEVICE:
                patch(libdevice, name, partial(_libdevice, name))
            yield builder
        finally:
            patches.restore()


def _tensor(data: _Array, dtype: tl.dtype) -> tl.tensor:
    """The interpreter keeps a scalar as an array of one element."""
    if data.ndim == 0:
        return tl.tensor(TensorHandle(data.reshape(1), dtype), dtype)
    return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


def _libdevice(name: str, *arguments: Any) -> tl.tensor:
    operands = [stock.interpreter_semantic.to_tensor(a) for a in arguments]
    first, last = operands[0].dtype, operands[-1].dtype
    matching = last == first or (name == "pow" and last == tl.int32)
    if first not in (tl.float32, tl.float64) or not matching:
        raise TypeError(f"libdevice has no {name}({', '.join(str(x.dtype) for x in operands)})")
    result = LIBDEVICE[name](*(torch.from_numpy(x.handle.data.copy()) for x in operands)).numpy()
    if not any(x.type.is_block() for x in operands):
        result = result.reshape(())
    return _tensor(result, first if result.dtype.kind == "f" else tl.int32)


def _reduce(op: Any, inputs: Sequence[tl.tensor]) -> list[tl.tensor]:
    """Combines halves until one element is left. Block sizes are powers of two."""
    if op.combine_fn is tl.standard._sum_combine and inputs[0].dtype != tl.bfloat16:
        return [op.sum(inputs[0])]
    dtypes = [x.dtype for x in inputs]
    arrays = [x.handle.data for x in inputs]
    rank, axis = arrays[0].ndim, tl.core._unwrap_if_constexpr(op.axis)
    if axis is None:
        arrays = [a.reshape(-1, *[1] * (rank - 1)) for a in arrays]
    along = axis or 0
    while arrays[0].shape[along] > 1:
        low, high = zip(*(np.split(a, 2, along) for a in arrays), strict=True)
        combined = op.combine_fn(*map(_tensor, low + high, dtypes * 2))
        arrays = [x.handle.data for x in ([combined] if len(inputs) == 1 else combined)]
    if not op.keep_dims:
        arrays = [a.squeeze(axis) for a in arrays]
    return list(map(_tensor, arrays, dtypes))


def _numbers(handle: TensorHandle) -> _Array:
    """A handle's values. It stores a bfloat16 as its bits."""
    data: _Array = handle.data
    if handle.dtype.scalar == tl.bfloat16:
        return (data.astype(np.uint32) << 16).view(np.float32)
    return data


def _handle(numbers: _Array, dtype: tl.dtype) -> TensorHandle:
    """Converts to `dtype`, rounding once, to nearest even."""
    if dtype != tl.bfloat16:
        return TensorHandle(numbers.astype(stock._get_np_dtype(dtype), copy=False), dtype)
    single = numbers.astype(np.float32)
    bits = single.view(np.uint32)
    if numbers.dtype != np.float32:
        # Rounding to odd on the way keeps the second rounding from seeing a false tie.
        exact = numbers.astype(np.longdouble)
        bits = (bits - (abs(single) > abs(exact))) | (single != exact)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return TensorHandle(np.where(np.isnan(single), 0x7FFF, rounded).astype(np.uint16), dtype)


_Stock: Any = stock.InterpreterBuilder


class _Builder(_Stock):  # type: ignore[misc]
    """The operations in which the stock interpreter differs from a GPU, or trusts the kernel."""

    extents: set[tuple[int, int]]  # where each argument's storage starts and ends

    def cast_impl(self, source: TensorHandle, to: tl.dtype) -> TensorHandle:
        return _handle(_numbers(source), to.scalar)

    def get_bf16(self, value: float) -> TensorHandle:
        return _handle(np.array([value], np.float32), tl.bfloat16)

    def get_all_ones_value(self, dtype: tl.dtype) -> TensorHandle:
        return _handle(np.array([-1]), dtype.scalar)

    def unary_op(self, x: TensorHandle, op: np.ufunc) -> TensorHandle:
        return _handle(op(_numbers(x)), x.dtype.scalar)

    def binary_op(self, lhs: TensorHandle, rhs: TensorHandle, op: np.ufunc) -> TensorHandle:
        if lhs.data.dtype == bool and op in (np.add, np.subtract):
            op = np.not_equal  # one-bit integers wrap around
        result = op(_numbers(lhs), _numbers(rhs))
        return _handle(result, tl.int1 if result.dtype == bool else lhs.dtype.scalar)

    def create_fma(self, a: TensorHandle, b: TensorHandle, c: TensorHandle) -> TensorHandle:
        return _handle(
            _numbers(a).astype(np.longdouble) * _numbers(b) + _numbers(c), c.dtype.scalar
        )

    def create_dot(self, a: TensorHandle, b: TensorHandle, c: TensorHandle, *rest: Any) -> Any:
        product = np.matmul(_numbers(a), _numbers(b), dtype=c.data.dtype)
        return TensorHandle(product + c.data, c.dtype.scalar)

    def create_maxnumf(self, lhs: TensorHandle, rhs: TensorHandle) -> TensorHandle:
        return self.binary_op(lhs, rhs, np.fmax)

    def create_minnumf(self, lhs: TensorHandle, rhs: TensorHandle) -> TensorHandle:
        return self.binary_op(lhs, rhs, np.fmin)

    def create_assert(self, condition: TensorHandle, message: str) -> None:
        if not condition.data.all():
            raise RuntimeError(f"device-side assert: {message}")

    def create_masked_load(self, pointers: TensorHandle, mask: TensorHandle, *rest: Any) -> Any:
        self._check("load", pointers, mask)
        return super().create_masked_load(pointers, mask, *rest)

    def create_masked_store(
        self, pointers: TensorHandle, value: TensorHandle, mask: TensorHandle, *rest: Any
    ) -> None:
        self._check("store", pointers, mask)
        super().create_masked_store(pointers, value, mask, *rest)

    def create_atomic_cas(self, pointers: TensorHandle, *rest: Any) -> TensorHandle:
        self._check("atomic", pointers, self.get_int1(True))
        return super().create_atomic_cas(pointers, *rest)

    def create_atomic_rmw(
        self, op: Any, pointers: TensorHandle, value: TensorHandle, mask: TensorHandle, *rest: Any
    ) -> TensorHandle:
        self._check("atomic", pointers, mask)
        dtype = value.dtype.scalar
        if dtype not in (tl.float16, tl.bfloat16) or op != stock._ir.ATOMIC_OP.FADD:
            return super().create_atomic_rmw(op, pointers, value, mask, *rest)
        # Each addition rounds, so lanes that share an address go in separate turns.
        addresses, addends = pointers.data.ravel(), value.data.ravel()
        old = np.zeros_like(addends)
        waiting = np.flatnonzero(mask.data)
        while waiting.size:
            targets, first = np.unique(addresses[waiting], return_index=True)
            lanes, on = waiting[first], np.ones(first.size, bool)
            old[lanes] = stock._interpreter.load(targets, on, old[lanes], old.dtype)
            operands = TensorHandle(old[lanes], dtype), TensorHandle(addends[lanes], dtype)
            stock._interpreter.store(targets, self.create_fadd(*operands).data, on)
            waiting = np.delete(waiting, first)
        return TensorHandle(old.reshape(value.data.shape), dtype)

    def _check(self, access: str, pointers: TensorHandle, mask: TensorHandle) -> None:
        size = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
        stray = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        if not stray.size:
            return
        low, high = int(stray.min()), int(stray.max()) + size
        if any(start <= low and high <= end for start, end in self.extents):
            return
        for start, end in self.extents:  # lanes may point into different storages
            stray = stray[(stray < start) | (stray > end - size)]
        if stray.size:
            raise OutOfBoundsError(f"{access} outside every argument, in {stray.size} lanes")
