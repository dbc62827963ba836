"""Trains a fully sharded model with the whole step as one graph, and checks it against FSDP2.

python examples/sharded_training.py                        two local ranks
torchrun --nproc-per-node 2 examples/sharded_training.py
"""

import copy
from collections.abc import Callable

import torch
import torch.distributed as dist
from launch import launch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import irsched


def training_step(model: nn.Module) -> Callable[[Tensor], Tensor]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    def step(x: Tensor) -> Tensor:
        loss = (model(x) - x.tanh()).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def main(device: str) -> None:
    torch.manual_seed(0)
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)).to(device)
    reference = training_step(fully_shard(copy.deepcopy(model), mesh=mesh))
    step = irsched.compile_step(training_step(irsched.data_parallel(model, mesh, shard=True)))

    torch.manual_seed(dist.get_rank())
    for number in range(8):
        x = torch.randn(16, 32, device=device)
        torch.testing.assert_close(loss := step(x), reference(x), atol=1e-4, rtol=1e-4)
        if dist.get_rank() == 0:
            print(f"step {number}: loss {loss.item():.4f}, as with FSDP2")


if __name__ == "__main__":
    launch(main)
