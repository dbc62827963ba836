"""The passes, their default order, and the spelling of a pipeline."""

from __future__ import annotations

import dataclasses
import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, get_args, get_origin, get_type_hints

from xdsl.utils.arg_spec import ArgSpec, parse_pipeline
from xdsl.utils.exceptions import ArgSpecParseError

from irsched.dialects.errors import IRError, unknown
from irsched.passes.accumulate_matmuls import AccumulateMatmuls
from irsched.passes.bucket import Bucket
from irsched.passes.control_deps import AddControlDeps
from irsched.passes.cse import MergeEqualCalls
from irsched.passes.dce import RemoveDeadCode
from irsched.passes.editor import GraphPass
from irsched.passes.elide_copies import ElideCopies
from irsched.passes.estimate_costs import EstimateCosts
from irsched.passes.fuse import Fuse
from irsched.passes.lower_copies import LowerCopies
from irsched.passes.lower_dropout import LowerDropout
from irsched.passes.lower_to_kernels import LowerToKernels
from irsched.passes.merge_matmuls import MergeMatmuls
from irsched.passes.merge_reads import MergeReads
from irsched.passes.pack_kernels import PackKernels
from irsched.passes.plan_memory import PlanMemory
from irsched.passes.prefetch import Prefetch
from irsched.passes.reserve_sms import ReserveSms
from irsched.passes.reuse_gathers import ReuseGathers
from irsched.passes.schedule import Schedule
from irsched.passes.shuffle import Shuffle
from irsched.passes.split import Split
from irsched.passes.split_reductions import SplitReductions
from irsched.passes.stream_matmuls import StreamMatmuls
from irsched.passes.widen_matmuls import WidenMatmuls

# They come after fusion, so that they know the real kernels and the real peak of memory.
OVERLAP: tuple[type[GraphPass], ...] = (
    ReuseGathers,
    Prefetch,  # which leaves gathers side by side
    Bucket,
    Split,  # what stays exposed even so
    Schedule,  # keeps the order of collectives that the four above leave
    ReserveSms,
)
DEFAULT: tuple[type[GraphPass], ...] = (
    MergeEqualCalls,  # while equal work is still easy to see
    RemoveDeadCode,
    MergeReads,
    StreamMatmuls,
    AccumulateMatmuls,  # while the additions are still calls
    MergeMatmuls,  # whose copies later passes elide or fuse
    WidenMatmuls,  # while the casts are still calls
    LowerDropout,
    LowerToKernels,
    SplitReductions,  # before fusion gives a starved reduction more to do
    ElideCopies,  # before fusion, which then faces the in-place hazards that this creates
    LowerCopies,
    Fuse,
    RemoveDeadCode,  # stores that fusion left without a reader
    EstimateCosts,  # of the kernels that will really run
    *OVERLAP,
    PackKernels,  # only neighbours, so the schedule stands
    PlanMemory,  # last, since frees depend on the order
)
_OTHERS: tuple[type[GraphPass], ...] = (AddControlDeps, Shuffle)
PASSES = {kind.name: kind for kind in DEFAULT + _OTHERS}
_type_hints = cache(get_type_hints)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Python's cycle collector would walk the growing graph again and again, for half the time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _converted(name: str, values: tuple[Any, ...], wanted: Any) -> Any:
    if get_origin(wanted) is tuple:
        return tuple(map(str, values))
    kind = next(x for x in get_args(wanted) or [wanted] if x is not type(None))
    value = values[0] if len(values) == 1 else None if values or kind is not bool else True
    try:
        if type(value) is kind:
            return value
        if kind in (int, float) and not isinstance(value, bool) and value is not None:
            if (number := kind(float(value))) == float(value):
                return number
    except (ValueError, OverflowError):
        pass
    given = ", ".join(map(str, values)) or "nothing"
    raise IRError(f"the option {name} takes one {kind.__name__}, not {given}")


def _instances(spec: ArgSpec, defaults: Mapping[str, Any]) -> list[GraphPass]:
    if spec.name != "default" and spec.name not in PASSES:
        raise IRError(unknown("pass", spec.name, ["default", *PASSES]))
    classes = DEFAULT if spec.name == "default" else (PASSES[spec.name],)
    fields = {kind: [field.name for field in dataclasses.fields(kind)] for kind in classes}
    types = {name: _type_hints(kind)[name] for kind in classes for name in fields[kind]}
    settings = dict(defaults)
    for spelled, values in spec.parameters.items():
        if (name := spelled.replace("-", "_")) not in types:
            raise IRError(unknown(f"option of {spec.name},", spelled, types))
        settings[name] = _converted(spelled, tuple(values), types[name])
    return [kind(**{k: settings[k] for k in fields[kind] if k in settings}) for kind in classes]


def parse_passes(text: str, defaults: Mapping[str, Any] = {}) -> list[GraphPass]:
    """Reads `a,b{option=1}`. Each pass takes from `defaults` the options that it has."""
    try:
        specs = list(parse_pipeline(text))
    except ArgSpecParseError as error:
        raise IRError(
            f'cannot read the pipeline "{text}": {str(error).splitlines()[-1].strip()}'
        ) from None
    return [instance for spec in specs for instance in _instances(spec, defaults)]
