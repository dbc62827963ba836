"""Lets the ranks find out, before a call, whether all of them are about to run the same rewrites.

They meet in the process group's store, so the link is not involved and nothing waits for the GPU.
One counter decides: each rank adds itself, and one that tires of waiting cancels the meeting unless
it is complete. So all ranks get the same answer, and one that never comes makes it no.
"""

from __future__ import annotations

import time
import warnings
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

from irsched.runtime import c10d
from irsched.runtime.interface import Run

PATIENCE_S, LEAST_PATIENCE_S = 8.0, 0.005  # a quarter as long after each miss in a row
MAX_MISSES = 12
# The fields of the counter: arrivals, this flag, and then a checksum.
_CANCELLED, _CHECKSUM, _MODULUS = 1 << 17, 1 << 18, 1 << 28


@dataclass
class _History:
    life: int = 0  # of this rank in the store, which may outlast a job that is restarted
    position: object = None
    turn: int = 0  # meetings at that position, which a call that raised has not advanced
    spent: str = ""  # the key of the last complete meeting, which some rank may yet have to read
    abandoned: str = ""  # the rewrites of that meeting, if its call raised before it communicated
    replayed: int = 0  # collectives that ran without the backend counting them


_histories: WeakKeyDictionary[c10d.Group, _History] = WeakKeyDictionary()


def _history(group: c10d.Group) -> _History:
    return _histories.setdefault(group, _History())


def _position(groups: Sequence[c10d.Group]) -> list[int]:
    """How many collectives each group has started, or nothing if a backend does not count."""
    try:
        return [x._get_sequence_number_for_group() + _history(x).replayed for x in groups]
    except RuntimeError:
        return []


def counting_replays(run: Run, groups: Sequence[tuple[str, int]]) -> Run:
    """The backend sees nothing of a replayed CUDA graph, and one rank may replay while another
    records. Their positions must advance alike, or they could meet for different calls.
    """
    started = [0] * len(groups)  # by the last call that the backend saw

    def counted(args: list[Any]) -> list[Any]:
        found = [c10d.group(*group) for group in groups]
        before, results, after = _position(found), run(args), _position(found)
        if after != before:
            started[:] = (new - old for old, new in zip(before, after, strict=True))
        else:
            for group, count in zip(found, started, strict=True):
                _history(group).replayed += count
        return results

    return counted


def _checksum(groups: Sequence[c10d.Group]) -> int:
    """Cancels out over the ranks if each group plays the same role for all its members."""
    roles = (zlib.crc32(f"{n} {group.group_name}".encode()) for n, group in enumerate(groups))
    weights = (1 if group.rank() else 1 - group.size() for group in groups)
    return sum(role * weight for role, weight in zip(roles, weights, strict=True)) % _MODULUS


def _scope(groups: Sequence[c10d.Group]) -> c10d.Group:
    """A rank that declines in one group declines in all, so with several, all ranks decide."""
    return groups[0] if len(groups) == 1 else dist.group.WORLD


def _settled(store: Any, key: str, count: int, ranks: int, patience: float) -> int:
    """The counter, once all ranks have arrived or one of them has cancelled."""
    began = time.monotonic()
    while 0 < count % _CHECKSUM < ranks:
        if (waited := time.monotonic() - began) > patience:
            found = store.compare_set(key, str(count), cancelled := str(count + _CANCELLED))
            if found.decode() == cancelled:
                return count + _CANCELLED
        elif waited > 1e-3:
            time.sleep(min(1e-3, waited / 8))
        count = store.add(key, 0)
    return count


class Rendezvous:
    def __init__(self, rewrites: str, groups: Sequence[tuple[str, int]]) -> None:
        self.rewrites, self.groups, self.misses = rewrites, groups, 0

    def agreed(self) -> bool:
        groups = [c10d.group(*group) for group in self.groups]
        if all(dist.get_backend(group) == "fake" for group in groups):  # it has no peers
            return True
        if self.misses >= MAX_MISSES:
            return False
        self.misses = 0 if self.meet(groups) else self.misses + 1
        if self.misses == MAX_MISSES:
            warnings.warn(
                "irsched neither buckets nor splits this graph's collectives, "
                "because the other ranks do not run them the same way",
                stacklevel=1,
            )
        return not self.misses

    def abandon(self) -> None:
        """An agreed call has raised. The agreement stands unless that happens on all ranks."""
        groups = [c10d.group(*group) for group in self.groups]
        history = _history(scope := _scope(groups))
        if history.spent and not history.abandoned and history.position == _position(groups):
            history.abandoned = self.rewrites
            scope.get_group_store().add(f"{history.spent}/abandoned", 1)

    def meet(self, groups: Sequence[c10d.Group]) -> bool:
        # It counts every collective, so it tells apart a rank that ran a call without us.
        if not (position := _position(groups)):
            return False
        scope = _scope(groups)
        history, store, ranks = _history(scope), scope.get_group_store(), scope.size()
        patience = max(LEAST_PATIENCE_S, PATIENCE_S / 4**self.misses)
        if history.abandoned and history.position == position:
            key = f"{history.spent}/abandoned"
            if _settled(store, key, store.add(key, 0), ranks, patience) != ranks:
                if history.abandoned != self.rewrites:
                    raise RuntimeError(
                        "the other ranks are still in the call that raised on this one, and have "
                        "rewritten its collectives: repeat that call, with the same sizes"
                    )
                return True
        history.turn = history.turn + 1 if history.position == position else 0
        history.position, history.abandoned = position, ""
        history.life = history.life or store.add(f"irsched/lives/{scope.rank()}", 1)
        key = f"irsched/{history.life}/{self.rewrites}/{position}/{history.turn}"
        count = store.add(key, 1 + _checksum(groups) * _CHECKSUM)
        last, count = count % _CANCELLED == ranks, _settled(store, key, count, ranks, patience)
        complete = count % _CHECKSUM == ranks
        if last and (done := history.spent if complete else key):
            store.delete_key(done)
        history.spent = key if complete else history.spent
        return bool(complete and count // _CHECKSUM % _MODULUS == 0)
