"""A quick run of the random programs, and proof that it bites. `python -m tests.fuzz` runs more."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.backends.common import aot_autograd

from fuzz.blanks import Setting
from fuzz.campaign import campaign, check, summarise
from fuzz.generate import generate
from fuzz.program import Program
from fuzz.referee import accepts
from fuzz.trial import AOT_EAGER, ROUTES, Options, Route, Trial
from programs import not_interpreted, slow_when_interpreted

pytestmark = pytest.mark.filterwarnings(
    "ignore:irsched leaves a graph to PyTorch, because it (writes|returns)"
)


def assert_clean(outcomes):
    print(summarise(outcomes))
    failed = [f"seed {o.seed} {o.summary}\n{o.report}" for o in outcomes if o.verdict == "failed"]
    if failed:
        pytest.fail("\n".join(failed), pytrace=False)
    assert sum(o.verdict == "passed" for o in outcomes) >= 0.7 * len(outcomes)


def options_for(backend, via, device, **more):
    route = ROUTES[via] if backend == "irsched" else AOT_EAGER
    interpret = "TRITON_INTERPRET" in os.environ
    return Options(route, device, interpret, reduce_s=3, **more)


def test_lowered_programs_match_eager(mode, backend):
    options = options_for(backend, "lower", mode)
    assert_clean([check(seed, options) for seed in range(16 if mode == "cpu" else 30)])


@slow_when_interpreted
@pytest.mark.parametrize(("seeds", "dynamic"), [(range(30, 39), False), (range(4), True)])
def test_compiled_programs_match_eager(mode, backend, seeds, dynamic):
    options = options_for(backend, "compile", mode, dynamic=dynamic)
    assert_clean([check(seed, options) for seed in seeds])


@not_interpreted
def test_gradients_match_eager(mode, backend):
    options = options_for(backend, "compile", mode, backward=True)
    assert_clean([check(seed, options) for seed in range(12)])


def test_programs_with_collectives_match_eager(backend):
    assert_clean(campaign(range(12), options_for(backend, "lower", "cpu", ranks=2)))


def test_a_seed_always_gives_the_same_program():
    assert generate(5, Setting()) == generate(5, Setting()) != generate(6, Setting())


@pytest.mark.parametrize(
    ("fit", "unfit"),
    [
        ("a[1:].add_(a[:-1].clone())", "a[1:].add_(a[:-1])"),
        ("a.unfold(0, 2, 2).zero_()", "a.unfold(0, 2, 1).zero_()"),
        (
            "a.as_strided_scatter(a[:4].view(2, 2), (2, 2), (2, 1))",
            "a.as_strided_scatter(a[:4].view(2, 2), (2, 2), (1, 1))",
        ),
        ("a.abs() > 1", "a.tanh() > 0.5"),
        ("a * 1000", "a * 10**8"),
        (
            "c10d.wait_tensor(c10d.all_reduce(a, 'sum', '2')); a.neg_()",
            "v = c10d.all_reduce(a, 'sum', '2'); a.neg_(); c10d.wait_tensor(v)",
        ),
        (
            "v, w = c10d.reduce_scatter_tensor_coalesced([a, -a], 'sum', 2, '2');"
            "c10d.wait_tensor(w); c10d.wait_tensor(v).neg_()",
            "v, w = c10d.reduce_scatter_tensor_coalesced([a, -a], 'sum', 2, '2');"
            "c10d.wait_tensor(v).neg_(); c10d.wait_tensor(w)",
        ),
    ],
)
def test_the_referee_refuses_what_has_no_single_answer(fit, unfit):
    setup = ("a = torch.arange(8.0)",)
    assert accepts(Program(setup, (fit,)), ranks=2)
    assert not accepts(Program(setup, (unfit,)), ranks=2)


# Wrong compilers. Each takes a program and gives what runs in its place.


def loses_writes(program):
    return lambda *args: program(*(arg.clone() for arg in args))


def copies_outputs(program):
    return lambda *args: torch.utils._pytree.tree_map_only(
        torch.Tensor,
        lambda t: t.new_empty(0).set_(
            t.untyped_storage().clone(), t.storage_offset(), t.shape, t.stride()
        ),
        program(*args),
    )


def makes_outputs_contiguous(program):
    return lambda *args: torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda t: t if t._is_view() else t.contiguous(), program(*args)
    )


def writes_before_a_view(program):
    def run(*args):
        outputs = program(*args)
        if all(arg.storage_offset() for arg in args[:1]):
            args[0].as_strided((), (), 0).fill_(9)
        return outputs

    return run


def forgets_flips(program):
    def compiler(graph, example):
        for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.flip.default):
            node.target, node.args = torch.ops.aten.clone.default, node.args[:1]
        graph.recompile()
        return graph

    return torch.compile(program, backend=aot_autograd(fw_compiler=compiler), fullgraph=True)


def leaves_rank_1_out(program):
    return program if dist.get_rank() == 0 else lambda *args: None


def crashes(program):
    os._exit(3)


def wrong(compiler, **more):
    name = compiler.__name__
    route = Route(f"{name}(program)", f"from test_random_programs import {name}")
    return Options(route, **more)


@pytest.mark.parametrize(
    ("compiler", "complaint"),
    [
        (loses_writes, "storage"),
        (copies_outputs, "aliases"),
        (makes_outputs_contiguous, "strides"),
        (writes_before_a_view, "storage"),
    ],
)
def test_a_wrong_compiler_is_caught(compiler, complaint):
    trials = (Trial(seed, generate(seed, Setting()), wrong(compiler)) for seed in range(200))
    assert any(complaint in failure.summary for trial in trials if (failure := trial.run()))


@pytest.mark.slow
def test_a_failure_is_reduced_to_a_script_that_fails(tmp_path):
    seeds = (seed for seed in range(200) if ".flip(" in generate(seed, Setting()).source)
    outcomes = (check(seed, wrong(forgets_flips)) for seed in seeds)
    report = next(outcome.report for outcome in outcomes if outcome.verdict == "failed")
    body = report.split("def program")[1].split("\n\n")[0]
    assert ".flip(" in body and len(body.splitlines()) <= 5

    (script := tmp_path / "reduced.py").write_text(report[report.index("import sys") :])
    root = Path(__file__).parent.parent
    run = subprocess.run([sys.executable, script], cwd=root, capture_output=True, text=True)
    assert "AssertionError: call " in run.stderr


def test_a_fault_of_torch_is_told_from_ours():
    untraceable = Program(("a = torch.ones(2)",), ("if a.sum() > 0: a.neg_()",))
    trial = Trial(0, untraceable, wrong(forgets_flips))
    assert trial.fault_of_torch(trial.run()).kind == "raises"
    silently_wrong = replace(trial, options=wrong(loses_writes))
    assert not silently_wrong.fault_of_torch(silently_wrong.run())


def test_a_hang_is_a_failure():
    options = wrong(leaves_rank_1_out, ranks=2, timeout_s=3, reduce_s=0)
    options = replace(options, route=replace(options.route, dynamo=False))
    [outcome] = campaign([0], options)
    assert outcome.verdict == "failed" and outcome.summary.startswith("hangs")


def test_a_crash_costs_one_program():
    outcomes = campaign([0, 1], wrong(crashes))
    assert [(o.seed, o.verdict) for o in outcomes] == [(0, "failed"), (1, "failed")]
    assert all("exit code 3" in o.summary and "def program" in o.report for o in outcomes)
