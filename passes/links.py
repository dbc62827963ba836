"""How long collectives take. Every rank uses the same figures, so nothing here is measured."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Link:
    latency_us: float
    bus_gb_per_s: float

    def nanoseconds(self, kind: str, full_bytes: int, ranks: int) -> int:
        """`full_bytes` is the size of the larger buffer."""
        ring = (ranks - 1) / ranks
        share = {"all_reduce": 2 * ring, "send": 1, "recv": 1, "broadcast": 1}.get(kind, ring)
        return round(self.latency_us * 1e3 + full_bytes * share / self.bus_gb_per_s)


LINKS = {
    "nvlink": Link(latency_us=15, bus_gb_per_s=360),
    "ib": Link(latency_us=40, bus_gb_per_s=45),
    "pcie": Link(latency_us=20, bus_gb_per_s=20),
}
