"""The process groups that programs use: all ranks, and the rows and columns of a mesh two wide."""

import functools
from datetime import timedelta

import torch.distributed as dist


def partitions(ranks: int) -> dict[str, list[list[int]]]:
    everyone = list(range(ranks))
    return {
        "world": [everyone],
        "row": [everyone[:2], everyone[2:]] if ranks > 2 else [everyone],
        "column": [everyone[::2], everyone[1::2]],
    }


def sizes(group: str, ranks: int) -> list[int]:
    return [len(members) for members in partitions(ranks)[group]]


@functools.cache
def process_groups(timeout_s: float) -> dict[str, dist.ProcessGroup]:
    """This rank's groups. None is the default group, which so survives a program that hangs."""
    timeout = timedelta(seconds=timeout_s)
    return {
        group: dist.new_subgroups_by_enumeration(partition, timeout)[0]
        for group, partition in partitions(dist.get_world_size()).items()
    }


def discard_process_groups(timeout_s: float) -> None:
    for group in process_groups(timeout_s).values():
        dist.destroy_process_group(group)
    process_groups.cache_clear()
