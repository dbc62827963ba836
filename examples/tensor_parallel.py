"""A tensor-parallel MLP, compiled by irsched and checked against eager PyTorch.

    python examples/tensor_parallel.py                        two local ranks
    torchrun --nproc-per-node 2 examples/tensor_parallel.py   or as many as there are GPUs

With a GPU it runs Triton kernels and NCCL, and without one ATen and gloo.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from launch import launch
from torch import Tensor, nn

import irsched


class Block(nn.Module):
    """Each rank holds a slice of the hidden units, so the ranks' outputs are added up."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate = nn.Linear(width, hidden, bias=False)
        self.up = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        normed = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-5)
        partial = self.down(F.silu(self.gate(normed)) * self.up(normed))
        dist.all_reduce(partial)
        return x + partial


class Model(nn.Module):
    """Two microbatches, so that one can compute while the other communicates."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.block = Block(width, hidden)

    def forward(self, x: Tensor, cache: Tensor) -> Tensor:
        out = torch.cat([self.block(half) for half in x.chunk(2)])
        cache[:, 0] = out  # written in place: the rest of the cache is not touched
        return out.tanh()


@torch.no_grad()
def main(device: str) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)
    model = Model(256, 1024 // ranks).to(device)
    torch.manual_seed(ranks)
    x, cache = torch.randn(512, 256).to(device), torch.zeros(512, 4, 256, device=device)
    expected = model(x, expected_cache := cache.clone())

    program = irsched.lower(model, (x, cache))
    for compiled in (program, torch.compile(model, backend="irsched", fullgraph=True)):
        torch.testing.assert_close(compiled(x, cache.zero_()), expected, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(cache, expected_cache, atol=1e-4, rtol=1e-4)
    if rank == 0:
        print(program.schedule, program.report, sep="\n\n")
        print(f"\nMatches eager on {ranks} {dist.get_backend()} ranks.")


if __name__ == "__main__":
    launch(main)
