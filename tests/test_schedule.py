"""The scheduler against exhaustive search."""

import statistics

import pytest

from irsched.dialects.verifier import verify
from irsched.passes.memory import Footprint
from irsched.passes.pipeline import parse_passes
from irsched.passes.report import report_on
from irsched.passes.schedule import Schedule
from irsched.passes.search import Search
from random_graphs import random_graph


def all_orders(before, order=()):
    if len(order) == len(before):
        yield list(order)
    for n, earlier in enumerate(before):
        if n not in order and set(earlier) <= set(order):
            yield from all_orders(before, (*order, n))


def gap_to_optimum(seed, steps, extra):
    graph = random_graph(seed, steps)
    given = report_on(graph)
    search = Search(graph, Schedule(extra).allowance)
    orders = sorted(all_orders(search.before), key=search.time)
    best = next(x for x in orders if max(search.footprint.live_in(x)) <= search.cap)
    Schedule(extra).run(graph)
    verify(graph)
    found = report_on(graph)
    assert found.peak_bytes <= given.peak_bytes + extra
    assert found.step_us <= given.step_us + 1e-3
    assert given.lower_bound_us * 1e3 <= search.time(orders[0]) + 1
    return found.step_us * 1e3 / search.time(best) - 1


@pytest.mark.parametrize("extra", [0, 2000, 10**9])
def test_schedules_are_nearly_optimal(extra):
    gaps = [gap_to_optimum(seed, 9, extra) for seed in range(30)]
    assert min(gaps) > -1e-5
    assert statistics.mean(gaps) < 0.02


@pytest.mark.parametrize("extra", [0, 3000, 50000])
def test_the_cap_holds_through_all_passes(extra):
    for seed in range(10):
        graph = random_graph(seed, 60, reach=8)
        peak = Footprint(graph, graph.steps).peak
        options = f"extra_memory_bytes={extra} latency_us=100 bus_gb_per_s=0.1"
        for stage in parse_passes(f"default{{{options}}}"):
            stage.run(graph)
        verify(graph)
        assert report_on(graph).peak_bytes <= peak + extra
