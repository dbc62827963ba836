"""The options of torch.compile(backend="irsched") and of `irsched.lower`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from os import PathLike, fspath
from typing import Any

import torch

from irsched.dialects.errors import IRError, unknown
from irsched.passes.chain import ChainPass
from irsched.passes.editor import GraphPass
from irsched.passes.estimate_costs import GPUS, EstimateCosts
from irsched.passes.pipeline import parse_passes

_LINK_KEYS = ("latency_us", "bus_gb_per_s")
_REWRITE = ("agreed", "always", "never")


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


@dataclass(frozen=True)
class Options:
    link: str | PathLike[str] | Mapping[str, float] = "cluster"
    extra_memory_bytes: int | None = None
    cuda_graphs: bool = False
    passes: str = "default"
    rewrite_collectives: str = "agreed"

    @staticmethod
    def of(given: Mapping[str, Any], mode: str | None = None) -> Options:
        names = [field.name for field in fields(Options)]
        for name in given:
            if name not in names:
                raise ValueError(unknown("option", str(name), names))
        if mode not in (None, "default", "reduce-overhead"):
            raise ValueError(unknown("mode", str(mode), ["default", "reduce-overhead"]))
        return Options(**{"cuda_graphs": mode == "reduce-overhead", **given})

    def __post_init__(self) -> None:
        link, extra = self.link, self.extra_memory_bytes
        if isinstance(link, Mapping):
            fits = set(link) == set(_LINK_KEYS) and all(map(_is_number, link.values()))
        else:
            fits = isinstance(link, str | PathLike)
        if not fits:
            raise ValueError(
                f"link is a name, a path or a dict of {' and '.join(_LINK_KEYS)}: not {link!r}"
            )
        if extra is not None and not (_is_number(extra) and 0 <= extra < 2**62):
            raise ValueError(f"extra_memory_bytes is a number of bytes, not {extra!r}")
        if not isinstance(self.cuda_graphs, bool):
            raise ValueError(f"cuda_graphs is True or False, not {self.cuda_graphs!r}")
        if not isinstance(self.passes, str):
            raise ValueError(f'passes is a string such as "default", not {self.passes!r}')
        if self.rewrite_collectives not in _REWRITE:
            raise ValueError(
                unknown("rewrite_collectives", str(self.rewrite_collectives), _REWRITE)
            )
        try:
            EstimateCosts(**self.link_settings()).model()
            self.pipeline(torch.device("cpu"))
        except IRError as error:
            raise ValueError(str(error)) from None

    def link_settings(self) -> dict[str, Any]:
        return dict(self.link) if isinstance(self.link, Mapping) else {"link": fspath(self.link)}

    def pipeline(self, device: torch.device) -> list[GraphPass]:
        extra = self.extra_memory_bytes
        defaults = {
            **self.link_settings(),
            "extra_memory_bytes": None if extra is None else int(extra),
            "deterministic": torch.are_deterministic_algorithms_enabled(),
            # That newer backend starts a coalesced collective's members one by one.
            "coalesces": not hasattr(torch._C._distributed_c10d, "ProcessGroupNCCL2"),
        }
        name = torch.cuda.get_device_name(device).lower() if device.type == "cuda" else ""
        defaults["gpu"] = next((gpu for gpu in GPUS if gpu in name), EstimateCosts.gpu)
        if device.type == "cuda":
            gpu = torch.cuda.get_device_properties(device)
            defaults["wide_products"] = gpu.major >= 8
            if not self.cuda_graphs:  # a recording would draw other numbers
                defaults["gpu_threads"] = (
                    gpu.multi_processor_count * gpu.max_threads_per_multi_processor
                )
        passes, never = parse_passes(self.passes, defaults), self.rewrite_collectives == "never"
        return [stage for stage in passes if not (never and isinstance(stage, ChainPass))]
