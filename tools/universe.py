"""Gives xdsl-opt the dialect and the passes."""

from collections.abc import Callable
from typing import TypeVar

from xdsl.universe import Universe

from irsched.dialects.irs import IRS
from irsched.passes.pipeline import PASSES

Value = TypeVar("Value")


def _giving(value: Value) -> Callable[[], Value]:
    return lambda: value


UNIVERSE = Universe(
    all_dialects={IRS.name: _giving(IRS)},
    all_passes={name: _giving(kind) for name, kind in PASSES.items()},
)
