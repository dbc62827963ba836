"""`irsched.lower`: what it takes, what it gives, and what it refuses."""

import random
import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import irsched
from against_eager import check
from irsched.runtime.inputs import UnfitArguments


def lowering(*args, **options):
    return lambda fn: irsched.lower(fn, args, **options)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(6, 4), nn.BatchNorm1d(4)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, scale=2.0):
        self.calls += 1
        return {"y": self.norm(self.linear(x)).relu() * scale, "calls": self.calls * 1}


def update(cache, row, at):
    cache[at] = row.exp()
    return cache[0].sum()


def test_a_function_with_nested_arguments_and_results(mode):
    def fn(pair, named, power):
        pair[0].add_(named["bias"])
        return [pair[0] ** power, (None, pair[1].t())], 3

    args = (
        [torch.randn(3, 4, device=mode) for _ in range(2)],
        {"bias": torch.ones(4, device=mode)},
        2,
    )
    check(fn, *args, compile=lowering(*args), twice=True)


def test_a_module_updates_its_own_state(mode):
    x = torch.randn(5, 6, device=mode)
    check(Counting().to(mode).requires_grad_(False), x, compile=lowering(x), twice=True)


def test_examples_are_left_unchanged():
    module, x = Counting(), torch.randn(5, 6)
    irsched.lower(lambda x: module(x.mul_(2)), (before := x.clone(),))
    assert torch.equal(before, x) and module.calls == 0 and type(module.calls) is torch.Tensor


def test_an_fx_graph():
    args = torch.zeros(4, 3), torch.randn(2, 3), torch.tensor([2, 0])
    traced = torch.fx.symbolic_trace(lambda cache, row, at: cache.index_copy_(0, at, row.exp()) + 1)
    check(traced, *args, compile=lowering(*args))


def test_an_exported_program():
    module, x = Counting().eval(), torch.randn(5, 6)
    program = irsched.lower(torch.export.export(module, (x,), {"scale": 3.0}))
    torch.testing.assert_close(program(x, 3.0)["y"], module(x, 3.0)["y"])


def test_an_exported_program_with_a_dynamic_size():
    module, x = Counting().eval(), torch.randn(5, 6)
    exported = torch.export.export(
        module, (x,), dynamic_shapes=({0: torch.export.Dim("batch", max=9)},)
    )
    program = irsched.lower(exported)
    for x in (torch.randn(rows, 6) for rows in (5, 9, 2)):
        torch.testing.assert_close(program(x)["y"], module(x)["y"])
    with pytest.raises(RuntimeError, match="outside the range"):
        program(torch.randn(10, 6))


@pytest.mark.parametrize("passes", ["", "default"])
def test_its_own_ir_as_text_and_as_a_file(mode, passes, tmp_path):
    args = [x.to(mode) for x in (torch.zeros(4, 3), torch.randn(2, 3), torch.tensor([2, 0]))]
    text = irsched.lower(update, args, passes=passes).ir
    (path := tmp_path / "é.mlir").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    for source in (text, path):
        check(update, *args, compile=lambda fn, source=source: irsched.lower(source))


def test_text_with_symbols_takes_any_size(mode):
    program = irsched.lower("""
        irs.graph @scale(mut %x: f32[s0, s1], %n: int<s2>) {
          %y, %t = irs.call "aten.mul_.Scalar"(mut %x, s2 + 1)
          irs.return(s0*s1)
        }""")
    for shape in [(3, 5), (1, 1), (0, 2), (70, 33)]:
        x = torch.ones(shape, device=mode)
        assert program(x, 4) == x.numel() and x.eq(5).all()
    with pytest.raises(UnfitArguments, match="argument 1"):
        program(x, -1)


def test_a_cache_update_allocates_nothing_of_its_size():
    args = torch.zeros(4096, 64), torch.randn(2, 64), torch.tensor([2, 0])
    report = irsched.lower(update, args).report
    assert (report.copies, report.calls) == (0, ()) and report.peak_bytes <= 64


def test_remarks_name_the_users_line():
    def shift(x):
        x[1:] = x[:-1].clone()

    report = irsched.lower(shift, (torch.zeros(100_000),)).report
    line = f"{__file__}:{shift.__code__.co_firstlineno + 1}: "
    assert report.copies == 2 and all(remark.startswith(line) for remark in report.remarks)
    assert any("loads what another iteration stores" in remark for remark in report.remarks)


def test_the_source_is_a_module_that_stands_alone(tmp_path):
    source = irsched.lower(lambda x: x.softmax(-1), (torch.zeros(4, 8),)).source
    (tmp_path / "generated.py").write_text(source)
    script = "import generated; print(generated.softmax_kernel.compile_for().name)"
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.strip() == "softmax_kernel", done.stderr


def test_overlapping_examples_and_calls(mode):
    def fn(a, b):
        a.add_(1)
        return a * b

    base = torch.randn(12, device=mode)
    for args in [(base[:8], base[4:]), (base, base)]:
        check(fn, *args, compile=lowering(*args))
    apart = irsched.lower(fn, (base[:6], base[6:]))
    before = base.clone()
    with pytest.raises(UnfitArguments, match="a and b may overlap"):
        apart(base[:6], base[3:9])
    assert torch.equal(base, before)


def test_one_tensor_given_twice_is_two_arguments():
    x = torch.ones(2)
    assert irsched.lower(torch.sub, (x, x))(x * 3, x).tolist() == [2, 2]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((torch.ones(2, 3), 2), r"argument 0 \(x\) must be f32\[3, 2\] on cpu"),
        ((torch.ones(3, 2).double(), 2), "not torch.float64"),
        ((torch.ones(2, 3).t(), 2), r"strides \[1, 3\]"),
        ((torch.ones(3, 2), 3), "compiled in as 2, not 3"),
        ((torch.ones(3, 2), 2.0), "compiled in as 2, not 2.0"),
        ((torch.ones(3, 2),), "differ in number"),
        ((None, 2), "not None"),
    ],
)
def test_other_arguments_are_refused(args, message):
    program = irsched.lower(lambda x, k: x.mul_(k), (torch.ones(3, 2), 2))
    with pytest.raises(ValueError, match=message):
        program(*args)


def test_an_input_that_is_only_read_may_have_other_strides():
    x = torch.randn(2, 3).t()
    torch.testing.assert_close(irsched.lower(torch.sin, (torch.ones(3, 2),))(x), x.sin())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"extra_memory": 0}, "Did you mean extra_memory_bytes"),
        ({"extra_memory_bytes": -1}, "number of bytes"),
        ({"link": "nvlnk"}, "nvlink"),
        ({"link": {"latency_us": 1}}, "bus_gb_per_s"),
        ({"link": {"latency_us": 1, "bus_gb_per_s": 0}}, "positive"),
        ({"passes": "fusee"}, "Did you mean fuse"),
        ({"passes": "shuffle{seed=a}"}, "takes one int"),
        ({"cuda_graphs": 1}, "True or False"),
    ],
)
def test_bad_options_name_the_valid_ones(options, message):
    with pytest.raises(ValueError, match=message):
        irsched.lower(torch.sin, (torch.ones(1),), **options)


def test_a_module_that_rebinds_its_state_is_refused_and_kept():
    class Rebinding(Counting):
        def forward(self, x):
            self.calls = self.calls + 1

    module = Rebinding()
    for source in (module, module.forward, lambda x: module(x)):
        with pytest.raises(irsched.IRError, match=r"assigns to self\.calls"):
            irsched.lower(source, (torch.ones(1),))
        assert type(module.calls) is torch.Tensor


def test_other_updates_that_a_program_cannot_repeat_are_refused():
    weight, history = nn.Parameter(torch.ones(1)), []
    weight.grad = torch.ones(1)
    optimizer = torch.optim.SGD([weight])
    for fn, message in [
        (lambda state: optimizer.step(), r"read \.grad"),
        (lambda state: setattr(state["x"], "data", state["x"] + 1), r"assign to \.data"),
        (lambda state: state.update(x=state["x"] + 1), "changes a list or dict"),
        (lambda state: history.append(state["x"] * 2), r"test_lower\.py:\d+: .* stored outside"),
    ]:
        with pytest.raises(irsched.IRError, match=message):
            irsched.lower(fn, ({"x": torch.ones(1)},))


def test_a_module_may_be_called_with_other_weights():
    def halved(weights, x):
        x.data += 1
        return torch.func.functional_call(module, weights, x) / 2

    module, args = nn.Linear(2, 2), ({"weight": torch.randn(2, 2)}, torch.randn(2))
    with torch.no_grad():
        check(halved, *args, compile=lowering(*args))
    assert type(module.weight) is nn.Parameter and "@halved(" in irsched.lower(halved, args).ir


@pytest.mark.parametrize(
    "fn",
    [
        torch.vmap(lambda x: x.sin() * 2),
        torch.func.grad(lambda x: x.sin().sum()),
        lambda x: torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,)),
    ],
)
def test_transforms_and_branches(fn):
    check(fn, x := torch.rand(3), compile=lowering(x), then=[(-x,)])


def test_an_unregistered_operator_is_named():
    text = (
        'irs.graph @f() { %t = irs.call "os.system"("true") {effects = ["ordered"]} irs.return() }'
    )
    with pytest.raises(irsched.IRError, match=r'"os\.system" is not a registered operator'):
        irsched.lower(text)()


def test_dumps(tmp_path, monkeypatch):
    monkeypatch.setenv("IRSCHED_DUMP_DIR", str(tmp_path / "new"))
    program = irsched.lower(torch.sin, (torch.ones(1),))
    dumped = {path.suffix: path.read_text() for path in (tmp_path / "new").glob("rank0.*")}
    assert dumped == {".mlir": program.ir, ".py": program.source, ".txt": f"{program.report}\n"}


def test_a_write_to_interleaved_rows(mode):
    def fn(x):
        x.unfold(0, 2, 1).diagonal(0, 1, 2).copy_(x[:3, 2:] * 2).add_(1)

    x = torch.randn(4, 4, device=mode)
    check(fn, x, compile=lambda fn: irsched.lower(fn, (x,)))


def test_a_functions_name_changes_nothing():
    def backward(x):
        y = x * 2
        return y, y.view(-1)

    check(backward, x := torch.randn(2, 3), compile=lambda fn: irsched.lower(fn, (x,)))


def test_overlap_is_noticed_wherever_inputs_move():
    def fn(a, b, c):
        return a.add_(1), b * 2, c * 2

    memory, chance = torch.zeros(24), random.Random(0)
    program = irsched.lower(fn, (torch.ones(6), torch.ones(2), torch.ones(4)))
    for _ in range(200):
        a, b, c = (chance.randrange(18) for _ in range(3))
        overlaps = a - 2 < b < a + 6 or a - 4 < c < a + 6
        with pytest.raises(ValueError, match="may overlap") if overlaps else nullcontext():
            program(memory[a : a + 6], memory[b : b + 2], memory[c : c + 4])
