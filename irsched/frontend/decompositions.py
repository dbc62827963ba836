"""The operators that tracing replaces with simpler ones, which have lowering rules.

They are chosen one by one: torch's whole table rewrites attention wrongly, and turns an update of
one row into a pass over a whole tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.distributed._functional_collectives  # registers the operators
from torch import Tensor
from torch._decomp import get_decompositions
from torch._ops import OpOverload
from torch._prims_common import is_contiguous_or_false
from torch.fx.experimental.symbolic_shapes import guard_or_false

_CHOSEN = """
    native_layer_norm native_layer_norm_backward native_group_norm native_group_norm_backward
    _fused_rms_norm _fused_rms_norm_backward native_batch_norm_backward
    native_batch_norm _native_batch_norm_legit
    _native_batch_norm_legit_functional _native_batch_norm_legit_no_training
    embedding_dense_backward slice_backward select_backward
    nll_loss_forward mse_loss mse_loss_backward huber_loss huber_loss_backward
    smooth_l1_loss smooth_l1_loss_backward binary_cross_entropy_with_logits
    stack logsumexp _safe_softmax nan_to_num xlogy
    hardtanh hardtanh_backward hardswish hardswish_backward hardsigmoid hardsigmoid_backward
    elu elu_backward softplus softplus_backward leaky_relu_backward mish mish_backward
    glu glu_backward celu hardshrink softshrink
    log_sigmoid_forward log_sigmoid_backward logit logit_backward logaddexp
    _prelu_kernel _prelu_kernel_backward nll_loss2d_forward nll_loss2d_backward
"""
_IN_PLACE = "celu elu hardsigmoid hardswish hardtanh logit mish nan_to_num xlogy"
_MEAN = 1  # as a loss numbers its reductions
aten, c10d = torch.ops.aten, torch.ops._c10d_functional


def _put_under_mask(
    x: Tensor, indices: Sequence[Tensor | None], value: Tensor, accumulate: bool = False
) -> Any:
    """`x[mask] = number` needs no count of the mask, which the host would have to wait for."""
    mask = indices[0]
    if len(indices) > 1 or mask is None or mask.dtype != torch.bool or value.dim() or accumulate:
        return NotImplemented
    if mask.device != x.device:
        return NotImplemented
    spread = mask.reshape(*mask.shape, *[1] * (x.dim() - mask.dim()))
    return aten.copy.default(torch.empty_like(x), torch.where(spread, value, x))


def _clamped(x: Tensor, indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Where the mask is off, an index may be out of range."""
    pairs = zip(indices, x.shape, strict=False)
    return [None if index is None else index.clamp(-size, size - 1) for index, size in pairs]


def _masked_index(x: Tensor, mask: Tensor, indices: Sequence[Tensor | None], fill: Any) -> Any:
    if guard_or_false(x.numel() == 0):
        return NotImplemented
    return aten.index.Tensor(x, _clamped(x, indices)).masked_fill(~mask, fill)


def _masked_accumulate(
    x: Tensor, mask: Tensor, indices: Sequence[Tensor | None], values: Tensor
) -> Any:
    if guard_or_false(x.numel() == 0):
        return NotImplemented
    return aten.index_put.default(x, _clamped(x, indices), values.masked_fill(~mask, 0), True)


def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Any:
    """In parts, so that a backward pass need keep only the logits and two numbers a row."""
    if not (x.dim() and x.is_floating_point() and is_contiguous_or_false(x)):
        return NotImplemented
    if not guard_or_false(x.shape[dim] > 0):
        return NotImplemented
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    shifted = wide - wide.amax(dim, keepdim=True)
    result = shifted - shifted.exp().sum(dim, keepdim=True).log()
    return result if half_to_float else result.to(x.dtype)


def _log_softmax_backward(grad: Tensor, result: Tensor, dim: int, dtype: torch.dtype) -> Any:
    if not (result.dim() and is_contiguous_or_false(grad) and is_contiguous_or_false(result)):
        return NotImplemented
    wide = grad.to(torch.promote_types(grad.dtype, torch.float32))
    return (wide - result.to(wide.dtype).exp() * wide.sum(dim, keepdim=True)).to(dtype)


def _nll_loss_backward(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: Tensor,
) -> Tensor:
    """By comparing, which fuses, where torch scatters into zeros."""
    target = target.long().reshape(*x.shape[:-1], 1)
    counted, scale = target != ignore_index, -grad.reshape(target.shape if grad.dim() else ())
    scale = scale / total_weight if reduction == _MEAN else scale
    scale = scale if weight is None else scale * weight[target * counted]
    chosen = counted & (target == torch.arange(x.shape[-1], device=x.device))
    return torch.where(chosen, scale, 0)


def _index_fill(x: Tensor, *args: Any) -> Any:
    """Eager keeps the order of the dimensions in memory, which torch's tracing may not."""
    if is_contiguous_or_false(x):
        return NotImplemented
    packed = aten.copy.default(x.new_empty(x.shape), x)
    return aten.copy.default(torch.empty_like(x), aten.index_fill(packed, *args))


def _in_default_dtype(compare: Callable[..., Tensor], x: Tensor, other: Any) -> Any:
    """Eager compares integers with a float in that dtype, which the IR takes to be float32."""
    dtype, mixed = torch.get_default_dtype(), isinstance(other, float | torch.SymFloat)
    if dtype is torch.float32 or not mixed or x.is_floating_point() or x.is_complex():
        return NotImplemented
    return compare(x.to(dtype), other)


def _dropout(x: Tensor, p: float, train: bool | None) -> Any:
    """Eager draws no numbers to drop everything."""
    if train is False or not guard_or_false(p == 1):
        return NotImplemented
    return x * 0, torch.zeros_like(x, dtype=torch.bool)


def _by_copy(functional: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Only `lower` meets in-place operators: torch.compile has made them functional."""
    return x.copy_(functional(x, *args, **kwargs))


def _unless_updating(decomposition: Callable[..., Any]) -> Callable[..., Any]:
    """A batch norm that updates its statistics does not say so in its schema: it stays whole."""

    def batch_norm(
        x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, training: bool, *rest: Any
    ) -> Any:
        if training and (mean is not None or var is not None):
            return NotImplemented
        return decomposition(x, weight, bias, mean, var, training, *rest)

    return batch_norm


def _on_contiguous(op: OpOverload[..., Any]) -> Callable[..., Any]:
    """These give contiguous results, but torch's tracing may say that they keep the strides."""

    def decomposition(given: Any, *args: Any) -> Any:
        tensors = given if isinstance(given, list | tuple) else [given]
        if all(map(is_contiguous_or_false, tensors)):
            return NotImplemented
        packed = [x.new_empty(x.shape) for x in tensors]
        packed = list(map(aten.copy.default, packed, tensors))
        return op(packed if tensors is given else packed[0], *args)

    return decomposition


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    chosen = [getattr(aten, name) for name in _CHOSEN.split() if hasattr(aten, name)]
    found: dict[Any, Callable[..., Any]] = get_decompositions(chosen)
    table = {op: fn for op, fn in found.items() if not op._schema.is_mutable}
    for norm in (aten.native_batch_norm.default, aten._native_batch_norm_legit.default):
        table[norm] = _unless_updating(found[norm])
    for name in _IN_PLACE.split():
        functional, in_place = getattr(aten, name), getattr(aten, f"{name}_")
        for overload in in_place.overloads():
            table[getattr(in_place, overload)] = partial(_by_copy, getattr(functional, overload))
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        for compare in (getattr(aten, name).Scalar, getattr(aten, name).Tensor):
            table[compare] = partial(_in_default_dtype, compare)
    table[aten.native_dropout.default] = _dropout
    table[aten._log_softmax.default] = _log_softmax
    table[aten._log_softmax_backward_data.default] = _log_softmax_backward
    table[aten.nll_loss_backward.default] = _nll_loss_backward
    table[aten.index_fill.int_Scalar] = table[aten.index_fill.int_Tensor] = _index_fill
    table[aten.index_put.default] = _put_under_mask
    table[aten._unsafe_masked_index.default] = _masked_index
    table[aten._unsafe_masked_index_put_accumulate.default] = _masked_accumulate
    for op in (c10d.all_reduce, c10d.all_reduce_coalesced, c10d.broadcast):
        table[op.default] = _on_contiguous(op.default)
    return table
