"""Times collectives on the ranks of the default process group."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from itertools import accumulate

import torch
import torch.distributed as dist

from irsched.passes.links import KINDS, Group
from irsched.runtime import c10d

ROUNDS, BACK_TO_BACK = 5, 4


def _starter(
    kind: str, group: c10d.Group, size: int, device: torch.device
) -> Callable[[], dist.Work]:
    full, other = (torch.zeros(size // 4, device=device) for _ in range(2))
    part = other[: size // 4 // group.size()]
    return {
        "all_reduce": lambda: c10d.all_reduce(group, [full], "sum"),
        "all_gather": lambda: c10d.all_gather(group, [full], [part]),
        "reduce_scatter": lambda: c10d.reduce_scatter(group, [part], [full], "sum"),
        "all_to_all": lambda: c10d.all_to_all(group, [full], [other]),
    }[kind]


def _microseconds(start: Callable[[], dist.Work], device: torch.device) -> float:
    """On a GPU a pause lets the host queue a round, so that its own time does not count."""

    def one_round() -> float:
        start().wait()  # lines the ranks up
        if device.type != "cuda":
            began = time.perf_counter()
            for _ in range(BACK_TO_BACK):
                start().wait()
            return (time.perf_counter() - began) * 1e6
        torch.cuda._sleep(2_000_000)
        start().wait()
        first = torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
        for work in [start() for _ in range(BACK_TO_BACK)]:
            work.wait()
        last = torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
        last.synchronize()
        return float(first.elapsed_time(last)) * 1e3

    return statistics.median(one_round() for _ in range(ROUNDS)) / BACK_TO_BACK


def _shapes(world: int) -> list[tuple[int, int]]:
    """The ranks and the stride of the whole job, and of both axes of 2-D meshes."""
    inner = [n for n in (2, 4, 8, 16, 32, 64) if n < world and world % n == 0]
    return [(world, 1), *((n, 1) for n in inner), *((world // n, n) for n in inner)]


def measure_groups(device: torch.device, max_bytes: int) -> list[Group]:
    """All groups of one shape run at once, as they do in a job, and the slowest rank counts."""
    world, found = dist.get_world_size(), []
    for ranks, stride in _shapes(world):
        rows = torch.arange(world).view(-1, ranks, stride).mT.reshape(-1, ranks)
        group, _ = dist.new_subgroups_by_enumeration(rows.tolist())
        unit, wanted = 16 * ranks, [0, *(max_bytes >> n for n in range(10, -1, -2))]
        sizes, tables = sorted({max(unit, size // unit * unit) for size in wanted}), {}
        for kind in KINDS:
            times = [_microseconds(_starter(kind, group, size, device), device) for size in sizes]
            dist.all_reduce(slowest := torch.tensor(times, device=device), dist.ReduceOp.MAX)
            rising = accumulate((round(us, 1) for us in slowest.tolist()), max)
            tables[kind] = list(zip(sizes, rising, strict=True))
        found.append(Group(ranks, stride, tables))
        dist.destroy_process_group(group)
    return found
