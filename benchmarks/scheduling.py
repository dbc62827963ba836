"""How good the scheduler's orders are, and how long it takes. It needs no GPU."""

from __future__ import annotations

import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from irsched.passes.pipeline import collector_paused
from irsched.passes.schedule import Schedule
from random_graphs import random_graph
from test_schedule import gap_to_optimum


def main() -> None:
    for extra in (0, 2000, 10**9):
        gaps = [100 * gap_to_optimum(seed, 10, extra) for seed in range(200)]
        mean, worst = statistics.mean(gaps), max(gaps)
        print(f"{extra:10} spare bytes: {mean:.2f}% above optimal, at worst {worst:.1f}%")
    for steps in (5_000, 12_500, 25_000, 50_000):
        graph, began = random_graph(0, steps, reach=16), time.perf_counter()
        with collector_paused():
            Schedule().run(graph)
        print(f"{steps:10} steps: {time.perf_counter() - began:.1f} s")


if __name__ == "__main__":
    main()
