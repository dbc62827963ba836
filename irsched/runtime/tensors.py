"""What generated code calls to make, view and check tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Sizes = tuple[int, ...]
_guards: Any = torch._C._dynamo.guards

# (tensor, sizes, strides, offset from the tensor's own), in a third of the time of as_strided
view: Callable[[Tensor, Sizes, Sizes, int], Tensor] = _guards._reinterpret_tensor


def allocator(device: torch.device) -> Callable[[Sizes, Sizes, torch.dtype], Tensor]:
    """On CUDA it allocates on the current device."""
    if device.type == "cuda":
        direct: Callable[[Sizes, Sizes, torch.dtype], Tensor] = _guards._empty_strided_cuda
        return direct
    return lambda sizes, strides, dtype: torch.empty_strided(
        sizes, strides, dtype=dtype, device=device
    )


def view_as(base: Tensor, sizes: Sizes, strides: Sizes, offset: int, dtype: torch.dtype) -> Tensor:
    start, misaligned = divmod(int(base.storage_offset()) * base.itemsize, dtype.itemsize)
    if misaligned:
        raise RuntimeError(
            f"a tensor that starts {misaligned} bytes into a {dtype} is viewed as one"
        )
    return base.new_empty(0, dtype=dtype).set_(
        base.untyped_storage(), start + offset, sizes, strides
    )


def has_strides(tensor: Tensor, strides: Sizes) -> bool:
    """Strides that address nothing do not count."""
    steps = zip(tensor.shape, tensor.stride(), strides, strict=True)
    return not tensor.numel() or all(size == 1 or a == b for size, a, b in steps)


def conform(tensor: Tensor, sizes: Sizes, strides: Sizes, dtype: torch.dtype) -> Tensor:
    """Kernels count on the layout that tracing predicted, which an operator need not give."""
    if tensor is None:  # a result that the operator was told not to compute
        return tensor
    if tensor.dtype is not dtype:
        tensor = tensor.to(dtype)
    if tensor.shape != sizes:
        if tensor.numel() and 0 not in sizes:
            raise RuntimeError(f"expected a tensor of shape {sizes}, not {tuple(tensor.shape)}")
        # Some library calls give scratch results that are empty only in tracing, or only in fact.
        return tensor if 0 in sizes else tensor.new_empty_strided(sizes, strides)
    if tensor.stride() == strides or has_strides(tensor, strides):
        return tensor
    result = tensor.new_empty_strided(sizes, strides)
    distinct = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in strides)
    result[distinct].copy_(tensor[distinct])
    return result


def constant(elements: list[Any], sizes: Sizes, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(elements, dtype=dtype, device=device).view(sizes)


class Read:
    """Starts to copy tensors to the host. Only `numbers` blocks."""

    def __init__(self, *tensors: Tensor) -> None:
        self.copies = [x.to("cpu", non_blocking=x.is_cuda, copy=True) for x in tensors]
        devices = {x.device for x in tensors if x.is_cuda}
        self.events = [torch.cuda.current_stream(device).record_event() for device in devices]

    def numbers(self) -> list[Any]:
        for event in self.events:
            event.synchronize()
        return [number for copy in self.copies for number in copy.reshape(-1).tolist()]


def check(condition: object, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


def named(name: str) -> object:
    found = vars(torch).get(name)
    if not isinstance(found, torch.dtype | torch.layout | torch.memory_format):
        raise ValueError(f"torch.{name} is not a dtype, a layout or a memory format")
    return found
