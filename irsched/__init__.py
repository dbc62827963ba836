"""A compiler for PyTorch programs that communicate and mutate."""

import time
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from irsched.all_to_all import all_to_all_single
    from irsched.dialects.errors import IRError
    from irsched.lowering import lower
    from irsched.ordering import control_deps, started
    from irsched.passes.control_deps import add_control_deps
    from irsched.program import Program
    from irsched.training.data_parallel import data_parallel
    from irsched.training.step import compile_step

__all__ = [
    "IRError",
    "Program",
    "add_control_deps",
    "all_to_all_single",
    "compile_step",
    "control_deps",
    "data_parallel",
    "lower",
    "started",
]

_IMPORTED_AT = time.time()  # the cache cannot vouch for files that have changed since

# Imported on first use, so that irsched-opt starts without torch.
_MODULES = {
    "IRError": "dialects.errors",
    "Program": "program",
    "add_control_deps": "passes.control_deps",
    "all_to_all_single": "all_to_all",
    "compile_step": "training.step",
    "control_deps": "ordering",
    "data_parallel": "training.data_parallel",
    "lower": "lowering",
    "started": "ordering",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'irsched' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"irsched.{_MODULES[name]}"), name)
    return globals()[name]
