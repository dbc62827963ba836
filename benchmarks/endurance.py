"""Memory after 1,000 and 10,000 steps, on the host and on the GPU if there is one."""

from __future__ import annotations

import argparse
import resource
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn

import irsched
from irsched.runtime.ranks import default_device, run_on_local_ranks

Step = Callable[[int], object]
WIDTH = 64


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.1), nn.LayerNorm(WIDTH))


def sharded_step() -> Step:
    model = irsched.data_parallel(network(), shard=True)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)

    @irsched.compile_step
    def step(x: Tensor) -> None:
        model(x).square().mean().backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

    return lambda n: step(torch.randn(8, WIDTH))


def varying_lengths() -> Step:
    model = torch.compile(network(), backend="irsched", dynamic=True)
    return lambda n: model(torch.randn(2 + n % 500, WIDTH)).sum().backward()


def replayed_decoding() -> Step:
    cache = torch.zeros(100, WIDTH)

    @torch.compile(backend="irsched", mode="reduce-overhead")
    def decode(x: Tensor, row: Tensor) -> Tensor:
        cache[row] = x
        dist.all_reduce(y := (x @ cache.T).softmax(-1))
        return y

    return lambda n: decode(torch.randn(1, WIDTH), torch.tensor([n % 100]))


def megabytes() -> str:
    host = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    sizes = host, torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    return "".join(f"{size / 1e6:10.2f}" for size in sizes)


def endure(device: str) -> list[str]:
    lines = []
    for build in (sharded_step, varying_lengths, replayed_decoding):
        with torch.device(device):
            step = build()
            for n in range(1, 10_001):
                step(n)
                if n in (1000, 10_000):
                    lines.append(f"{build.__name__:20}{n:8}{megabytes()}")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    device = default_device()
    lines = run_on_local_ranks(endure, parser.parse_args().ranks, device, device=device)
    print(f"{'MB on rank 0':20}{'steps':>8}{'host':>10}{'GPU':>10}{'reserved':>10}")
    print(*lines[0], sep="\n")


if __name__ == "__main__":
    main()
