"""Decodes tokens with the heads and their KV cache split over the ranks, checked against eager.

    python examples/tensor_parallel_decode.py                        two local ranks
    torchrun --nproc-per-node 2 examples/tensor_parallel_decode.py

The cache is written in place. On a GPU, a token is one replay of a CUDA graph.
"""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from launch import launch
from torch import Tensor, nn

WIDTH, HEAD, HEADS_PER_RANK, BATCH, LENGTH = 64, 16, 2, 4, 16


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * HEADS_PER_RANK * HEAD, bias=False)
        self.out = nn.Linear(HEADS_PER_RANK * HEAD, WIDTH, bias=False)
        self.cache = nn.Buffer(torch.zeros(2, BATCH, HEADS_PER_RANK, LENGTH, HEAD))
        self.position = nn.Buffer(torch.zeros(1, dtype=torch.long))

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(F.rms_norm(x, (WIDTH,))).view(BATCH, 3, -1, 1, HEAD).transpose(0, 1)
        self.cache.index_copy_(3, self.position, qkv[1:])
        visible = torch.arange(LENGTH, device=x.device) <= self.position[:, None]
        heads = F.scaled_dot_product_attention(qkv[0], self.cache[0], self.cache[1], visible)
        partial = self.out(heads.flatten(1))
        dist.all_reduce(partial)
        self.position.add_(1)
        return x + partial


@torch.no_grad()
def main(device: str) -> None:
    torch.manual_seed(dist.get_rank())
    model = Decoder().to(device)
    reference = copy.deepcopy(model)
    decode = torch.compile(model, backend="irsched", mode="reduce-overhead", fullgraph=True)
    x = torch.linspace(-1, 1, BATCH * WIDTH, device=device).reshape(BATCH, WIDTH).clone()
    for _ in range(LENGTH):
        expected, x = reference(x), decode(x)
        torch.testing.assert_close(x, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(model.cache, reference.cache, atol=1e-4, rtol=1e-4)
    if dist.get_rank() == 0:
        print(f"{LENGTH} tokens and their cache match eager")


if __name__ == "__main__":
    launch(main)
