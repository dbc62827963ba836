"""`irsched.data_parallel`: data parallelism whose collectives are part of the model's graph."""

from __future__ import annotations

import sys
import traceback
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.utils._pytree import tree_map_only

from irsched.runtime.ranks import default_device

# Checkpoints recompute under the last two.
_COMPUTING = (".forward", "._call_impl", ".recompute_fn", ".backward")


@dataclass(frozen=True)
class _Use:
    """How a module gets the weight that it computes with."""

    name: str
    inner: DeviceMesh | None  # where it was a DTensor before
    param_dtype: torch.dtype | None
    reduce_dtype: torch.dtype | None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _in_forward() -> bool:
    """Whether a module is computing. Hooks that kept count could not be traced in a checkpoint."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(map(_computes, frames))


def _computes(frame: Any) -> bool:
    if frame.f_code is InstructionTranslatorBase.run.__code__:  # it stands for a traced frame
        if (frame := frame.f_locals["self"]).nn_module_stack:
            return True
    name: str = frame.f_code.co_qualname
    return name.endswith(_COMPUTING) and name != "Tensor.backward"


def _gathered(use: _Use, module: nn.Module) -> Any:
    """Its gradient is averaged over the first dimension of the mesh on the way back."""
    weight = module._parameters[use.name]
    if not isinstance(weight, DTensor) or not _in_forward():
        return weight
    rest = weight.placements[1:]
    dtypes = (use.param_dtype, use.reduce_dtype) if weight.is_floating_point() else (None, None)
    local: Tensor = weight.redistribute(
        placements=[Replicate(), *rest], forward_dtype=dtypes[0], backward_dtype=dtypes[1]
    ).to_local(grad_placements=[Partial("avg"), *rest])
    if use.inner is None:
        return local
    return DTensor.from_local(local, use.inner, rest, shape=weight.shape, stride=weight.stride())


def _mesh_of(weight: Tensor) -> DeviceMesh | None:
    return weight.device_mesh if isinstance(weight, DTensor) else None


def _joined(mesh: DeviceMesh, inner: DeviceMesh, name: str) -> DeviceMesh:
    try:
        return DeviceMesh._concatenate([mesh, inner])
    except (AssertionError, RuntimeError, TypeError) as error:
        raise ValueError(
            f"{name} is a DTensor already, so data_parallel needs another dimension of the mesh "
            'that its own was taken from, such as mesh["dp"] beside mesh["tp"]'
        ) from error


def _spread(weight: Tensor, mesh: DeviceMesh, whole: DeviceMesh, shard: bool) -> DTensor:
    """`whole` is `mesh` followed by the dimensions of tensor parallelism, if there are any."""
    rest = weight.placements if isinstance(weight, DTensor) else [Replicate()] * (whole.ndim - 1)
    free = [dim for dim in range(weight.dim()) if not any(x.is_shard(dim) for x in rest)]
    placements = [Shard(free[0]) if shard and free else Replicate(), *rest]
    if not isinstance(weight, DTensor):
        return distribute_tensor(weight, whole, placements)
    local = distribute_tensor(weight.to_local(), mesh, placements[:1]).to_local()
    return DTensor.from_local(local, whole, placements, shape=weight.shape, stride=weight.stride())


def _cast_inputs(dtype: torch.dtype, module: nn.Module, *inputs: Any) -> Any:
    return tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, inputs)


def data_parallel[Model: nn.Module](
    model: Model,
    mesh: DeviceMesh | None = None,
    *,
    shard: bool = False,
    param_dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype | None = None,
) -> Model:
    """Makes each parameter a DTensor with rank 0's values, replicated or sharded.

    Call it after tensor parallelism and before making the optimizer. The mesh has one dimension,
    by default all ranks. The dtypes mean what they do in FSDP2's `MixedPrecisionPolicy`.
    """
    if not dist.is_initialized():
        raise RuntimeError("data_parallel needs a process group: call init_process_group first")
    if mesh is not None and mesh.ndim != 1:
        raise ValueError(f"data_parallel takes a mesh of one dimension, not {mesh.ndim}")
    for dtype in (param_dtype, reduce_dtype):
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise ValueError(f"data_parallel takes floating-point dtypes, not {dtype!r}")
    if not (weights := dict(model.named_parameters())):
        return model
    device = next(model.parameters()).device.type
    device = default_device() if device == "meta" else device
    mesh = mesh or init_device_mesh(device, (dist.get_world_size(),))
    names = {inner: name for name, x in weights.items() if (inner := _mesh_of(x))}
    joined: dict[object, DeviceMesh] = {x: _joined(mesh, x, name) for x, name in names.items()}
    # Plain weights join the others' mesh, since clipping and optimizers take only one.
    joined[None] = next(iter(joined.values()), mesh)
    made = {
        x: nn.Parameter(_spread(x.detach(), mesh, joined[_mesh_of(x)], shard), x.requires_grad)
        for x in weights.values()
    }
    classes: dict[object, type] = {}
    for module in model.modules():
        owned = {name: x for name, x in module._parameters.items() if x is not None}
        module._parameters.update({name: made[x] for name, x in owned.items()})
        dtypes = param_dtype, reduce_dtype or param_dtype
        if uses := [_Use(name, _mesh_of(x), *dtypes) for name, x in owned.items()]:
            # A property hides the parameter from `forward`, and from nothing else.
            kind, properties = type(module), {x.name: property(partial(_gathered, x)) for x in uses}
            module.__class__ = classes.setdefault(
                (kind, *uses), type(kind.__name__, (kind,), properties)
            )
    if param_dtype:
        model.register_forward_pre_hook(partial(_cast_inputs, param_dtype), with_kwargs=True)
    return model
