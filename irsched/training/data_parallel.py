"""`irsched.data_parallel`: data parallelism whose collectives are part of the model's graph."""

from __future__ import annotations

from functools import partial
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

Model = TypeVar("Model", bound=nn.Module)


def _whole(name: str, module: nn.Module) -> Any:
    """What the module computes with. Its gradient is averaged over the ranks on the way back."""
    weight = module._parameters[name]
    if not isinstance(weight, DTensor):
        return weight
    gathered: Tensor = weight.redistribute(placements=[Replicate()]).to_local(
        grad_placements=[Partial("avg")]
    )
    return gathered


def data_parallel(model: Model, mesh: DeviceMesh | None = None, *, shard: bool = False) -> Model:
    """Makes each parameter a DTensor with rank 0's values, replicated or sharded by rows.

    Call it before making the optimizer. The mesh has one dimension, by default all ranks.
    """
    if not dist.is_initialized():
        raise RuntimeError("data_parallel needs a process group: call init_process_group first")
    if mesh is not None and mesh.ndim != 1:
        raise ValueError(f"data_parallel takes a mesh of one dimension, not {mesh.ndim}")
    for name, weight in model.named_parameters():
        if isinstance(weight, DTensor):
            raise ValueError(f"{name} is a DTensor already")
    made: dict[Tensor, nn.Parameter] = {}
    classes: dict[object, type] = {}
    for module in model.modules():
        owned = {name: x for name, x in module._parameters.items() if x is not None}
        for name, weight in owned.items():
            if weight not in made:
                mesh = mesh or init_device_mesh(weight.device.type, (dist.get_world_size(),))
                placement = Shard(0) if shard and weight.dim() else Replicate()
                spread = distribute_tensor(weight.detach(), mesh, [placement])
                made[weight] = nn.Parameter(spread, weight.requires_grad)
            module._parameters[name] = made[weight]
        if owned:
            # A property hides the parameter from `forward`, but not from optimizers or state_dict.
            kind, properties = type(module), {x: property(partial(_whole, x)) for x in owned}
            module.__class__ = classes.setdefault(
                (kind, *owned), type(kind.__name__, (kind,), properties)
            )
    return model
