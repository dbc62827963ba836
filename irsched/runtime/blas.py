"""Runs a matmul on fewer than all SMs.

cuBLAS starts one long-lived block on each SM. A collective that is due beside it then finds no SM
until the matmul ends, or holds some that the matmul has counted on.
"""

from __future__ import annotations

import ctypes
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from irsched.runtime.relay import with_warnings_relayed


def _first_carveout() -> None:
    """Torch warns of its setting once."""
    before = torch._C._get_sm_carveout_experimental()
    torch._C._set_sm_carveout_experimental(1)
    torch._C._set_sm_carveout_experimental(before)


@cache
def _set_sm_count() -> Callable[[int, int], int] | None:
    with warnings.catch_warnings(action="ignore"):
        with_warnings_relayed(_first_carveout)
    try:
        library = ctypes.CDLL(f"libcublas.so.{str(torch.version.cuda).partition('.')[0]}")
    except OSError:  # a build of torch that links it statically
        return None
    library.cublasSetSmCountTarget.argtypes = [ctypes.c_void_p, ctypes.c_int]
    return library.cublasSetSmCountTarget


def sparing(matmul: Callable[..., Any], sms: int, device: torch.device) -> Callable[..., Any]:
    if device.type != "cuda" or (set_sm_count := _set_sm_count()) is None:
        return matmul
    total = torch.cuda.get_device_properties(device).multi_processor_count
    spare = min(sms, total // 4)

    def run(*args: Any, **kwargs: Any) -> Any:
        # The handle steers cuBLAS, and torch's own setting steers cuBLASLt.
        handle, before = torch.cuda.current_blas_handle(), torch._C._get_sm_carveout_experimental()
        set_sm_count(handle, total - spare)
        torch._C._set_sm_carveout_experimental(spare)
        try:
            return matmul(*args, **kwargs)
        finally:
            set_sm_count(handle, 0)
            torch._C._set_sm_carveout_experimental(before)

    return run
