"""Gives xdsl-opt the dialect and the passes."""

from collections.abc import Callable

from xdsl.universe import Universe

from irsched.dialects.irs import IRS
from irsched.passes.pipeline import PASSES


def _giving[Value](value: Value) -> Callable[[], Value]:
    return lambda: value


UNIVERSE = Universe(
    all_dialects={IRS.name: _giving(IRS)},
    all_passes={name: _giving(kind) for name, kind in PASSES.items()},
)
