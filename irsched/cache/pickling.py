"""Pickles that can hold index expressions and loop nests."""

from __future__ import annotations

import io
import pickle
from functools import cached_property
from typing import Any

from irsched.dialects.dtypes import DTYPES, DType
from irsched.dialects.index import Keyed
from irsched.dialects.nest import Nest
from irsched.passes.pipeline import collector_paused


def _dtype(name: str) -> DType:
    return DTYPES[name]


def _keyed(kind: type[Keyed], key: str) -> Keyed:
    """A symbol is in its own set of symbols, so it needs its hash before the rest."""
    value = object.__new__(kind)
    value.key = key
    return value


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, DType):  # compared by identity
            return _dtype, (value.name,)
        if not isinstance(value, Keyed):
            return NotImplemented
        kind = type(value)
        # Operands come before their users, so that a long chain does not overflow the stack.
        state = {"values": value.values} if isinstance(value, Nest) else {}
        for name, part in vars(value).items():
            if not isinstance(getattr(kind, name, None), cached_property):
                state[name] = part
        return _keyed, (kind, value.key), state


@collector_paused()
def dumps(value: object) -> bytes:
    _Pickler(stream := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return stream.getvalue()


loads = collector_paused()(pickle.loads)
