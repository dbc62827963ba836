"""Trains a mixture of experts with a top-k router, and checks its gradients against eager.

    python examples/expert_parallel.py                        two local ranks
    torchrun --nproc-per-node 2 examples/expert_parallel.py

How many tokens go to each rank depends on the data. One compiled graph serves every routing.
"""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from launch import launch
from torch import Tensor, nn

import irsched

WIDTH, EXPERTS_PER_RANK, TOP = 32, 2, 2


class MixtureOfExperts(nn.Module):
    def __init__(self, ranks: int) -> None:
        super().__init__()
        self.ranks = ranks
        self.router = nn.Linear(WIDTH, ranks * EXPERTS_PER_RANK, bias=False)
        self.experts = nn.Parameter(torch.randn(EXPERTS_PER_RANK, WIDTH, WIDTH) / WIDTH**0.5)

    def forward(self, x: Tensor) -> Tensor:
        shares, chosen = self.router(x).softmax(-1).topk(TOP)
        experts, order = chosen.flatten().sort(stable=True)
        ranks = torch.arange(self.ranks, device=x.device)
        counts = (experts // EXPERTS_PER_RANK == ranks[:, None]).sum(1)
        sent, received = counts.tolist(), irsched.all_to_all_single(counts).tolist()

        tokens = irsched.all_to_all_single(x[order // TOP], received, sent)
        local = irsched.all_to_all_single(experts % EXPERTS_PER_RANK, received, sent)
        done = sum(F.silu(tokens @ w) * (local == n)[:, None] for n, w in enumerate(self.experts))
        back = irsched.all_to_all_single(done, sent, received)
        return x.index_add(0, order // TOP, back * shares.flatten()[order, None])


def main(device: str) -> None:
    torch.manual_seed(dist.get_rank())
    model = MixtureOfExperts(dist.get_world_size()).to(device)
    dist.broadcast(model.router.weight.data, 0)
    reference = copy.deepcopy(model)
    compiled = torch.compile(model, backend="irsched", fullgraph=True, dynamic=True)
    for step in range(8):
        x = torch.randn(40 + 7 * dist.get_rank() + step, WIDTH, device=device)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            loss = (compiled(x) - x.tanh()).square().mean()
        loss.backward()
        (reference(x) - x.tanh()).square().mean().backward()
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-5, rtol=1e-4)
        for each in (model, reference):
            dist.all_reduce(each.router.weight.grad)
            torch.optim.SGD(each.parameters(), lr=3).step()
            each.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.4f}, gradients match eager")


if __name__ == "__main__":
    launch(main)
