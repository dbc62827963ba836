"""The launcher, the interpreter and the prelude. Most tests run on a GPU too, if there is one."""

import importlib.util
import itertools
import math
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from irsched.runtime import interpreter, prelude
from irsched.runtime.interpreter import LIBDEVICE, OutOfBoundsError, interpreted
from irsched.runtime.kernel import compile_all, kernel

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

TYPES = {
    torch.bool: "i1",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}
FLOATS = [0.0, -0.0, 0.1, 1.0, -1.0, 2.5, -7.0, 1e4, math.inf, -math.inf, math.nan]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def on(device, k):
    return k if device == "cuda" else interpreted(k, seed=0)


@pytest.fixture
def run(device, tmp_path):
    """Runs one program on copies of the tensors, and checks that it compiles too."""
    names = (f"generated{i}" for i in itertools.count())

    def run(body, **tensors):
        types = {name: f"*{TYPES[t.dtype]}" for name, t in tensors.items()}
        path = tmp_path / f"{next(names)}.py"
        path.write_text(
            f"@kernel(num_warps=4, **{types})\n@triton.jit\ndef generated({', '.join(types)}):\n"
            + textwrap.indent(textwrap.dedent(body), "    ")
        )
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        vars(module).update(
            kernel=kernel, triton=triton, tl=tl, libdevice=libdevice, prelude=prelude
        )
        spec.loader.exec_module(module)
        copies = [t.to(device, copy=True) for t in tensors.values()]
        on(device, module.generated)(1, *copies)
        assert module.generated.compile_for().asm["cubin"]
        return copies[-1].cpu()

    return run


def apply(run, expressions, dtype, **inputs):
    """A row of results for each expression over the inputs."""
    n = len(next(iter(inputs.values())))
    lines = [f"i = tl.arange(0, {triton.next_power_of_2(n)})"]
    lines += [f"{name} = tl.load({name}_ + i, i < {n})" for name in inputs]
    lines += [f"tl.store(out + {row * n} + i, {e}, i < {n})" for row, e in enumerate(expressions)]
    out = torch.zeros(len(expressions), n, dtype=dtype)
    return run("\n".join(lines), **{f"{name}_": t for name, t in inputs.items()}, out=out)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    zero = expected == 0
    assert torch.equal(actual[zero].signbit(), expected[zero].signbit())


@kernel(num_warps=4, x="*fp32", out="*fp32", n="int", factor="fp64")
@triton.jit
def scale(x, out, n, factor, WIDE: tl.constexpr):
    i = tl.program_id(0) * 512 + tl.arange(0, 512)
    tl.store(out + i, tl.load(x + i, i < n) * factor.to(tl.float32), i < n)


@kernel(num_warps=1, out="*i64", n="int", real="fp64")
@triton.jit
def describe(out, n, real, WIDE: tl.constexpr):
    tl.store(out, n)
    tl.store(out + 1, n.dtype.primitive_bitwidth)
    tl.store(out + 2, n % 16)
    tl.store(out + 3, real.to(tl.int64))


@kernel(num_warps=1, x="*i32")
@triton.jit
def shift(x):
    i = tl.program_id(0) * 4 + tl.arange(0, 4)
    tl.store(x + i, tl.load(x + i + 1))


@kernel(num_warps=1, x="*i32", n="int")
@triton.jit
def positive(x, n):
    i = tl.arange(0, 4)
    tl.device_assert(tl.load(x + i) > 0, "x must be positive", mask=i < n)


@kernel(num_warps=1, x="*fp32", out="*fp32")
@triton.jit
def total(x, out):
    v = libdevice.exp(tl.load(x + tl.arange(0, 4)))
    tl.store(out, tl.sum(v, 0) + tl.reduce(v, 0, prelude.maximum))


def test_types_must_match_the_parameters():
    with pytest.raises(TypeError, match="needs types for"):
        kernel(num_warps=1, y="*i32")(triton.jit(shift.fn))
    with pytest.raises(TypeError, match="not a pointer, int or fp64"):
        kernel(num_warps=1, x="float")(triton.jit(shift.fn))


def test_compiled_code():
    assert "ld.global.v4" in scale.compile_for().asm["ptx"]
    assert "%n: i32" in scale.compile_for().asm["ttir"]
    assert "%n: i64" in scale.compile_for(wide=True).asm["ttir"]
    assert "__assertfail" in positive.compile_for().asm["ptx"]
    assert "__assertfail" not in scale.compile_for().asm["ptx"]  # no overflow checks


@pytest.mark.parametrize("first", ["", "import triton; del os.environ['TRITON_INTERPRET']"])
@pytest.mark.parametrize("late", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_compiles_and_interprets_under_triton_interpret(first, late, tmp_path):
    script = f"""
        import os
        {"import triton" if late else ""}
        os.environ["TRITON_INTERPRET"] = "1"
        {first}
        from test_kernel_runtime import interpreted, torch, total
        before = os.environ.get("TRITON_INTERPRET")
        total.compile_for(90)
        out = torch.zeros(())
        interpreted(total, None)(1, torch.zeros(4), out)
        total.compile_for(80)
        assert os.environ.get("TRITON_INTERPRET") == before
        print(out.item())
    """
    path = os.pathsep.join([os.path.dirname(__file__), *sys.path])
    env = os.environ | {"TRITON_CACHE_DIR": str(tmp_path), "PYTHONPATH": path}
    command = [sys.executable, "-c", textwrap.dedent(script)]
    assert subprocess.check_output(command, env=env, text=True) == "5.0\n"


@kernel(num_warps=1, x="*fp32")
@triton.jit
def changes_type_in_a_loop(x):
    count = 0
    for i in range(4):
        count += tl.load(x + i)
    tl.store(x, count)


@pytest.mark.parametrize("mode", ["triton"], indirect=True)
def test_triton_mode_compiles_what_it_interprets(mode):
    x, out = torch.ones(4), torch.zeros(4)
    interpreter.interpreted(scale, 0)(1, x, out, 4, 2.0, True)
    assert out.eq(2).all()
    interpreted(changes_type_in_a_loop, 0)(1, x)  # the interpreter alone has no objection
    with pytest.raises(triton.CompilationError):
        interpreter.interpreted(changes_type_in_a_loop, 0)(1, x)


def test_every_alignment(device):
    for start, out_start, n in itertools.product([0, 1], [0, 3], [1024, 1001, 0]):
        x = torch.randn(1100, device=device)[start : start + n]
        out = torch.zeros(1100, device=device)
        expected = out.clone()
        expected[out_start : out_start + n] = x * 3
        on(device, scale)(triton.cdiv(n, 512), x, out[out_start:], n, 3.0, False)
        assert torch.equal(out, expected)


def test_scalar_arguments(device):
    out = torch.zeros(4, dtype=torch.int64, device=device)
    for n, wide in itertools.product([16, 1, 2**31 - 1, 2**31, -(2**31), 2**40 + 1], [False, True]):
        on(device, describe)(1, out, n, 2.0**40 + 1, wide)
        bits = 32 if -(2**31) <= n < 2**31 and not wide else 64
        assert out.tolist() == [n, bits, n % 16, 2**40 + 1]


def test_the_declared_pointee_wins(device):
    x = torch.arange(5, dtype=torch.int32, device=device)
    on(device, shift)(1, x.view(torch.uint8))
    assert x.tolist() == [1, 2, 3, 4, 4]


def test_shuffling_exposes_a_race():
    def after(launch):
        launch(16, x := torch.arange(65, dtype=torch.int32))
        return x[:64].tolist()

    shuffled = interpreted(shift, seed=0)
    first, second = after(shuffled), after(shuffled)
    assert after(interpreted(shift, seed=None)) == list(range(1, 65)) != first != second
    assert after(interpreted(shift, seed=0)) == first


def test_stray_accesses_raise_and_leave_triton_unpatched():
    before = tl.load, tl.core.where, libdevice.exp, triton.JITFunction.__call__
    with pytest.raises(OutOfBoundsError, match="load"):
        interpreted(shift, None)(1, torch.zeros(4, dtype=torch.int32))
    for size in (0, 7):
        with pytest.raises(OutOfBoundsError, match="store"):
            interpreted(scale, None)(1, torch.ones(8), torch.zeros(size), 8, 1.0, False)
    assert before == (tl.load, tl.core.where, libdevice.exp, triton.JITFunction.__call__)


def test_device_assert_honours_its_mask():
    x = torch.tensor([1, 1, 1, 0], dtype=torch.int32)
    interpreted(positive, None)(1, x, 3)
    with pytest.raises(RuntimeError, match="x must be positive"):
        interpreted(positive, None)(1, x, 4)


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_casts_round_to_nearest_even(run, half):
    ties = torch.tensor([257, 259, 2049, 2051, 1023, 0, 1, 100])
    inputs = {TYPES[t] + "x": ties.to(t) for t in TYPES}
    expected = torch.stack([x.to(half) for x in inputs.values()])
    assert_same(apply(run, list(inputs), half, **inputs), expected)
    x = torch.tensor([*FLOATS, 1e-40, 3.4e38])
    assert_same(apply(run, ["x"], half, x=x)[0], x.to(half))
    x = torch.tensor([0.0, 0.5, 1.0, 2.75, 100.0], dtype=half)
    casts = [f"x.to(tl.{tl.str_to_ty(name, None).codegen_name()})" for name in TYPES.values()]
    expected = torch.stack([x.to(t).double() for t in TYPES])
    assert_same(apply(run, casts, torch.float64, x=x), expected)


def test_double_rounds_once_to_bfloat16(run):
    x = torch.tensor([257 + 1e-9, 259 - 1e-9], dtype=torch.float64)
    assert apply(run, ["x"], torch.bfloat16, x=x).tolist() == [[258, 258]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_libdevice(run, dtype):
    x = torch.tensor([-1.5, -0.3, 0.0, 0.5, 0.9, 2.5], dtype=dtype)
    y = x.flip(0)
    binary = {"atan2", "pow", "fmod", "copysign", "hypot"}
    calls = [f"libdevice.{f}({'x, y' if f in binary else 'x'})" for f in LIBDEVICE]
    for name, row in zip(LIBDEVICE, apply(run, calls, dtype, x=x, y=y), strict=True):
        reference = getattr(torch, {"nearbyint": "round"}.get(name, name))
        expected = reference(x, y) if name in binary else reference(x)
        torch.testing.assert_close(row, expected.to(dtype), equal_nan=True, msg=name)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_prelude_on_floats(run, dtype):
    x, y = torch.cartesian_prod(*[torch.tensor(FLOATS, dtype=dtype)] * 2).T.contiguous()
    names = ["floor_divide", "remainder", "maximum", "minimum"]
    rows = apply(run, [f"prelude.{name}(x, y)" for name in names], dtype, x=x, y=y)
    wide = torch.promote_types(dtype, torch.float32)
    for name, row in zip(names, rows, strict=True):
        expected = getattr(torch, name)(x.to(wide), y.to(wide)).to(dtype)
        if name in ("maximum", "minimum"):  # either zero may win
            row, expected = row + 0.0, expected + 0.0
        assert_same(row, expected)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64])
def test_prelude_on_integers(run, dtype):
    limits = torch.iinfo(dtype)
    values = torch.tensor([-7, -2, -1, 0, 1, 2, 3, 6, limits.min, limits.max]).to(dtype)
    x, y = torch.cartesian_prod(values, values).T.contiguous()
    d = torch.where((y == 0) | ((x == limits.min) & (y == -1)), 5, y)
    cases = {
        "floor_divide(x, d)": x // d,
        "floor_divide(x, 3)": x // 3,
        "floor_divide(i - 64, 4)": ((torch.arange(len(x)) - 64) // 4).to(dtype),
        "remainder(x, d)": x % d,
        "power(x, y)": x**y,
        "power(2, y)": torch.full_like(y, 2) ** y,
        "maximum(x, y)": x.maximum(y),
        "minimum(x, 1)": x.clamp(max=1),
    }
    rows = apply(run, [f"prelude.{call}" for call in cases], dtype, x=x, y=y, d=d)
    assert dict(zip(cases, rows.tolist(), strict=True)) == {c: t.tolist() for c, t in cases.items()}


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.bfloat16, torch.float32])
def test_reductions(run, dtype):
    x = torch.tensor([[1, 2, -3, 4], [0, 1, 2, 3], [0, 0, 0, 0], [-1, -2, -1, -1]]).to(dtype)
    if dtype.is_floating_point:
        x[1, 2] = math.nan
    body = """
        rows = tl.arange(0, 4)[:, None]
        v = tl.load(x + rows * 4 + tl.arange(0, 4)[None, :])
        tl.store(out + rows, tl.reduce(v, 1, prelude.maximum, keep_dims=True))
        tl.store(out + 4 + rows, tl.reduce(v, 1, prelude.multiply, keep_dims=True))
        tl.store(out + 8 + tl.arange(0, 4), tl.reduce(v, 0, prelude.minimum))
        tl.store(out + 12, tl.reduce(v, None, prelude.maximum))
    """
    expected = torch.cat([x.amax(1), x.prod(1).to(dtype), x.amin(0), x.max()[None]])
    torch.testing.assert_close(run(body, x=x, out=x.new_zeros(13)), expected, equal_nan=True)


@pytest.mark.parametrize("dtype", [t for t in TYPES if t.itemsize > 1])
def test_atomics_with_repeated_addresses(run, dtype):
    x, index = torch.tensor([3, -5, 7, -2, 4, -6, 1, 9]).to(dtype), torch.arange(8) % 2
    ops = {"add": "sum"} if dtype.itemsize == 2 else {"add": "sum", "max": "amax", "min": "amin"}
    body = "i = tl.arange(0, 8)\n" + "\n".join(
        f"tl.atomic_{op}(out + {2 * row} + i % 2, tl.load(x + i), i < 7, sem='relaxed')"
        for row, op in enumerate(ops)
    )
    out = torch.full((len(ops), 2), -3, dtype=dtype)
    expected = [out[0].scatter_reduce(0, index[:7], x[:7], how) for how in ops.values()]
    assert_same(run(body, x=x, out=out), torch.stack(expected))


def test_shapes_pointer_casts_and_exact_arithmetic(run):
    x = torch.rand(8) + 1
    body = """
        i = tl.arange(0, 8)
        v = tl.load(x.to(tl.pointer_type(tl.int32)) + i).to(tl.float32, bitcast=True)
        even, odd = tl.split(tl.reshape(v, (4, 2)))
        tl.debug_barrier()
        tl.store(out + i, tl.reshape(tl.join(odd, even), (8,)))
        tl.store(out + 8 + i, tl.div_rn(tl.sqrt_rn(v), tl.broadcast_to(tl.load(x), (8,))))
    """
    expected = torch.cat([x.view(4, 2).flip(1).flatten(), x.double().sqrt().float() / x[:1]])
    assert_same(run(body, x=x, out=torch.zeros(16)), expected)


def test_random_numbers(run):
    body = """
        i = tl.arange(0, 1024)
        tl.store(out + i, tl.rand(tl.load(seed), i))
        tl.store(out + 1024 + i, tl.randn(tl.load(seed), i))
        a, b, c, d = tl.randint4x(0, i)
        tl.store(out + 2048 + i, a.to(tl.uint32))
    """
    out = torch.zeros(3, 1024, dtype=torch.float64)
    uniform, normal, bits = run(body, seed=torch.tensor(2**40 + 1), out=out)
    assert uniform.min() >= 0 and uniform.max() < 1 and abs(uniform.mean() - 0.5) < 0.05
    assert abs(normal.mean()) < 0.15 and abs(normal.std() - 1) < 0.1
    assert bits[0] == 0x6627E8D5  # Philox4x32-10 of a zero key and counter


@pytest.mark.gpu
def test_launch_refuses_cpu_tensors():
    fresh = kernel(num_warps=1, x="*i32")(triton.jit(shift.fn))
    with pytest.raises(ValueError, match="not on a GPU"):
        fresh(1, torch.zeros(5, dtype=torch.int32))


@pytest.mark.gpu
def test_compile_all_leaves_nothing_to_the_first_launch(monkeypatch):
    kernels = [kernel(num_warps=n, x="*i32")(triton.jit(shift.fn)) for n in (1, 2, 4)]
    compile_all([*kernels, scale])
    monkeypatch.delattr(triton, "compile")
    for k in kernels:
        k(1, x := torch.ones(5, dtype=torch.int32, device="cuda").cumsum(0, dtype=torch.int32))
        assert x[0] == 2


@pytest.mark.gpu
def test_graph_capture():
    x, out = torch.ones(64, device="cuda"), torch.zeros(64, device="cuda")
    scale(1, x, out, 64, 1.0, False)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        scale(1, x, out, 64, 2.0, False)
    assert out.eq(1).all()
    x.fill_(4)
    graph.replay()
    assert out.eq(8).all()


@pytest.mark.gpu
def test_launch_follows_the_current_stream():
    x, out = torch.ones(64, device="cuda"), torch.zeros(64, device="cuda")
    scale(1, x, out, 64, 1.0, False)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)  # a launch on any other stream would overtake the fill
        x.fill_(4)
        scale(1, x, out, 64, 2.0, False)
    torch.cuda.synchronize()
    assert out.eq(8).all()


def test_launches_from_other_threads(device):
    x, outs = torch.ones(64, device=device), torch.zeros(8, 64, device=device)
    launch = on(device, scale)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda i: launch(1, x, outs[i], 64, float(i), False), range(8)))
    assert outs[:, -1].tolist() == list(range(8))
