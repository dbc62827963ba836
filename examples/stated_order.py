"""Orders a collective by hand: it starts, one matmul runs beside it, and another waits for its end.

python examples/stated_order.py                        two local ranks
torchrun --nproc-per-node 2 examples/stated_order.py
"""

import torch
import torch.distributed as dist
from launch import launch
from torch import Tensor

import irsched

c10d = torch.ops._c10d_functional


def ordered(shard: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    group = dist.group.WORLD
    pending = c10d.all_gather_into_tensor(shard, group.size(), group.group_name)
    beside = irsched.control_deps(irsched.started(pending), torch.mm, a, b)
    gathered = irsched.control_deps(beside, c10d.wait_tensor, pending)
    # It reads nothing of the collective, so only this edge keeps it from running earlier.
    after = irsched.control_deps(gathered, torch.mm, b, a)
    return gathered, beside, after


def main(device: str) -> None:
    torch.manual_seed(dist.get_rank())
    args = tuple(torch.randn(64, 64, device=device) for _ in range(3))
    program = irsched.lower(ordered, args)
    torch.testing.assert_close(program(*args), ordered(*args), atol=1e-4, rtol=1e-4)
    steps = [line.split()[1] for line in program.schedule.splitlines()[1:]]
    assert [x for x in steps if x != "empty"] == ["start", "call", "wait", "call"], steps
    if dist.get_rank() == 0:
        print(program.schedule, "The order is as stated.", sep="\n")


if __name__ == "__main__":
    launch(main)
