"""Orders that the user states survive every pass, in the IR and in the generated code."""

import re

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch._inductor.fx_passes.control_dependencies import preserve_node_ordering
from torch.fx.experimental.proxy_tensor import make_fx

import irsched
from against_eager import check
from irsched.dialects.irs import graphs_in, parse, to_text
from programs import compiled_programs
from ranks import assert_passes

c10d = torch.ops._c10d_functional
PLAN = ["all_gather", "mm", "wait"] * 2


def order_in(program):
    """The gathers, matmuls and waits, as the IR has them and as the generated code does."""
    body = program.source.partition("def run(")[2]
    in_ir = re.findall(r'= irs\.(?:call "aten\.)?(all_gather|mm|wait)\b', program.ir)
    in_code = re.findall(r"(?:c10d\.|aten_|\.)(all_gather|mm|wait)(?:_out)?\(", body)
    assert in_ir == in_code
    return in_ir


def unordered(a, b, x, y):
    group = dist.group.WORLD.group_name
    first, second = (c10d.all_gather_into_tensor(t, 2, group) for t in (a, b))
    return c10d.wait_tensor(first) + 1, c10d.wait_tensor(second) + 1, x @ x, y @ y


def with_raw_collectives(a, b, x, y):
    group, results, done = dist.group.WORLD.group_name, [], []
    for shard, matrix in ((a, x), (b, y)):
        start = irsched.control_deps(done, c10d.all_gather_into_tensor, shard, 2, group)
        product = irsched.control_deps([start], torch.mm, matrix, matrix)
        done = irsched.control_deps([product], c10d.wait_tensor, start)
        results += [done + 1, product]
    return results


def with_functional_collectives(a, b, x, y):
    results, done = [], []
    for shard, matrix in ((a, x), (b, y)):
        whole = irsched.control_deps(done, funcol.all_gather_tensor, shard, 0, dist.group.WORLD)
        product = irsched.control_deps([irsched.started(whole)], torch.mm, matrix, matrix)
        done = irsched.control_deps([product], funcol.wait_tensor, whole)
        results += [done + 1, product]
    return results


def arguments(device):
    torch.manual_seed(dist.get_rank())
    return [torch.randn(shape, device=device) for shape in [(4, 8)] * 2 + [(8, 8)] * 2]


def lowered_matches(program, fn, args):
    torch.testing.assert_close(list(program(*args)), list(fn(*args)))
    return order_in(program)


def without_edges_the_order_differs(args):
    assert lowered_matches(irsched.lower(unordered, args), unordered, args) != PLAN


def in_plain_python(args):
    for fn in (with_raw_collectives, with_functional_collectives):
        for passes in ("default", "shuffle{seed=1},default,shuffle{seed=2}"):
            assert lowered_matches(irsched.lower(fn, args, passes=passes), fn, args) == PLAN


def under_torch_compile(args):
    for fn in (with_raw_collectives, with_functional_collectives):
        with compiled_programs() as programs:
            check(fn, *args)
        assert [order_in(program) for program in programs] == [PLAN]


def as_torchs_higher_order_op(args):
    module = make_fx(unordered, tracing_mode="fake")(*args)
    kinds = (c10d.all_gather_into_tensor, torch.ops.aten.mm, c10d.wait_tensor)
    nodes = [module.graph.find_nodes(op="call_function", target=op.default) for op in kinds]
    plan = [node for pair in zip(*nodes, strict=True) for node in pair]
    preserve_node_ordering(module.graph, {plan[n]: [plan[n - 1]] for n in range(1, 6)})
    assert lowered_matches(irsched.lower(module, args), unordered, args) == PLAN


def on_the_ir(args):
    (graph,) = graphs_in(parse(irsched.lower(unordered, args, passes="").ir))
    kinds = ("irs.all_gather", "aten.mm.default", "irs.wait")
    steps = [[x for x in graph.steps if kind in (x.name, x.target)] for kind in kinds]
    plan = [step for pair in zip(*steps, strict=True) for step in pair]
    with pytest.raises(irsched.IRError, match=r"(?s)cycle.*all_gather.*irs\.wait"):
        irsched.add_control_deps(graph, {plan[0]: [plan[2]]})
    irsched.add_control_deps(graph, {plan[n]: [plan[n - 1]] for n in range(1, 6)})
    assert lowered_matches(irsched.lower(to_text(graph)), unordered, args) == PLAN


CHECKS = {
    fn.__name__: fn
    for fn in (
        without_edges_the_order_differs,
        in_plain_python,
        under_torch_compile,
        as_torchs_higher_order_op,
        on_the_ir,
    )
}


def run_check(name, device):
    CHECKS[name](arguments(device))


@pytest.mark.xdist_group("control_deps")
@pytest.mark.parametrize(
    "mode", ["aten", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize("name", CHECKS)
def test_gather_mm_wait_twice(name, mode, request):
    assert_passes(request, run_check, 2, mode)


def test_an_edge_does_not_stop_other_fusion():
    def fn(x, y):
        first = y.cos() * 3
        return irsched.control_deps(first, torch.exp, x) * 4, first

    program = irsched.lower(fn, (torch.randn(8), torch.randn(8)))
    assert re.findall(r'irs.kernel "(.*?)"', program.ir) == ["cos+mul", "exp+mul"]


@pytest.mark.parametrize("backend", ["irsched", "aot_eager"])
def test_gradients_pass_through(backend):
    def fn(x, y):
        return irsched.control_deps([y.cos()], torch.mm, x, y).sum(0)

    x, y = (torch.randn(4, 4, requires_grad=True) for _ in range(2))
    check(
        fn, x, y, compile=lambda f: torch.compile(f, backend=backend, fullgraph=True), backward=True
    )


def test_a_cycle_in_torchs_op_is_printed():
    module = make_fx(lambda x: x.sin().cos())(torch.randn(2))
    _, sin, cos, _ = module.graph.nodes
    preserve_node_ordering(module.graph, {sin: [cos]})
    with pytest.raises(irsched.IRError, match=r"cycle: .*(sin.*cos|cos.*sin)"):
        irsched.lower(module, (torch.randn(2),))


def test_misuse_is_explained():
    with pytest.raises(TypeError, match="a dependency is a tensor"):
        irsched.control_deps(["mm"], torch.zeros, 1)
    with pytest.raises(irsched.IRError, match=r"test_control_deps.py:\d+: .*needs the result of a"):
        irsched.lower(lambda x: irsched.control_deps(irsched.started(x), x.sin), (torch.ones(1),))


def test_an_order_beside_an_input_that_is_overwritten(mode):
    def fn(x, y):
        irsched.control_deps(doubled := y * 2, x.add_, 1)
        return doubled

    check(fn, torch.randn(4, device=mode), torch.randn(4, device=mode), twice=True)
