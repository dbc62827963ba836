"""Every operator that becomes a kernel agrees with eager, on torch's own samples and on edge cases.

A few cases of each operator run by default. IRSCHED_OP_SAMPLES=each runs each of torch's samples
once, in place and backward too, and then one case for every other dtype. A number runs up to so
many for each dtype, and `all` runs every case in every dtype, which takes hours.
"""

import contextlib
import functools
import itertools
import math
import os
import random
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace

import pytest
import torch
from torch._inductor import inductor_prims
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

import irsched
from against_eager import copy_with_aliasing
from irsched.frontend.decompositions import decompositions
from irsched.passes.lowering import RULES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

aten, prims, F = torch.ops.aten, torch.ops.prims, torch.nn.functional
SAMPLES = os.environ.get("IRSCHED_OP_SAMPLES")
FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
DTYPES = (*FLOATS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)

# By the last part of an OpInfo's name, which brings all its variants.
POINTWISE = """
    abs acos acosh add addcdiv addcmul asin asinh atan atan2 atanh bitwise_and bitwise_left_shift
    bitwise_not bitwise_or bitwise_right_shift bitwise_xor ceil celu clamp clamp_max clamp_min
    copysign cos cosh div elu eq erf erfc erfinv exp exp2 expm1 floor floor_divide fmax fmin fmod
    frac ge gelu gt hardshrink hardsigmoid hardswish hardtanh hypot isfinite isinf isnan isneginf
    isposinf le leaky_relu lerp lgamma log log10 log1p log2 logaddexp logical_and logical_not
    logical_or logical_xor logit logsigmoid lt masked_fill maximum minimum mish mul nan_to_num ne
    neg pow prelu reciprocal relu relu6 remainder round rsqrt rsub sgn sigmoid sign signbit silu sin
    sinh softplus softshrink sqrt square sub tan tanh threshold trunc where xlogy
"""
REDUCTIONS = """
    all amax amin aminmax any argmax argmin count_nonzero log_softmax logsumexp max mean min
    normalize prod softmax std std_mean sum var var_mean vector_norm _softmax_backward_data
"""
OTHERS = """
    arange bfloat16 bool byte cat char constant_pad_nd double embedding eye fill flip float full
    full_like gather half index_add index_copy index_fill index_put index_select int long new_full
    new_ones new_zeros ones ones_like repeat roll scalar_tensor scatter scatter_add scatter_reduce
    short stack tril triu zero_ zeros zeros_like __getitem__ select narrow
    batch_norm binary_cross_entropy_with_logits cross_entropy glu group_norm huber_loss
    instance_norm layer_norm mse_loss native_dropout_backward nll_loss rms_norm smooth_l1_loss
"""
FOREACH = """
    abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min copy cos cosh div erf erfc exp
    expm1 floor frac lerp lgamma log log10 log1p log2 max maximum minimum mul neg norm pow
    reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc zero
"""
NAMES = [*f"{POINTWISE}{REDUCTIONS}{OTHERS}".split(), *(f"_foreach_{x}" for x in FOREACH.split())]
# Their gradients have rules or decompositions of their own.
BACKWARD = """
    batch_norm binary_cross_entropy_with_logits cross_entropy elu embedding gelu glu group_norm
    hardshrink hardsigmoid hardswish hardtanh huber_loss layer_norm leaky_relu log_softmax logit
    logsigmoid mish mse_loss narrow nll_loss prelu relu rms_norm select sigmoid silu smooth_l1_loss
    softmax softplus softshrink tanh
"""
# Eager's own kernels disagree about which zero these give.
ANY_ZERO = "clamp clamp_max clamp_min fmax fmin gelu hardtanh maximum minimum relu relu6 softshrink"
FLOAT32_SIXTH = ("hardsigmoid", "hardswish")  # eager's 1/6 is a float32, whatever the dtype
MASKABLE = ("index_put", "__getitem__")
TOLERANCES = dict(zip(FLOATS, (2e-5, 1e-9, 2e-3, 1.6e-2), strict=True))
DIVISIONS = ("div", "floor_divide", "fmod", "remainder")


@dataclass(frozen=True)
class Case:
    label: str
    function: Callable
    args: tuple
    kwargs: dict

    def __str__(self):
        def brief(x):
            return f"{x.dtype}{list(x.shape)}/{list(x.stride())}"

        return f"{self.label} {tree_map_only(torch.Tensor, brief, (self.args, self.kwargs))}"

    def mapped(self, label, change):
        args, kwargs = tree_map_only(torch.Tensor, change, (self.args, self.kwargs))
        return Case(f"{self.label}, {label}", self.function, args, kwargs)

    def flat(self):
        """A function of tensors alone, and those tensors."""
        leaves, structure = tree_flatten((self.args, self.kwargs))

        def function(*tensors):
            given = iter(tensors)
            filled = [next(given) if torch.is_tensor(x) else x for x in leaves]
            args, kwargs = tree_unflatten(filled, structure)
            return tree_leaves(self.function(*args, **kwargs))

        return function, [x.detach() for x in leaves if torch.is_tensor(x)]


@functools.cache
def infos():
    # Imported late, since it takes seconds. It also forbids setting backend flags.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal import common_methods_invocations as db

    found = {}
    tables = [x for name, x in vars(db).items() if name.startswith("foreach_") and "op_db" in name]
    for info in itertools.chain(db.op_db, *tables):
        if not info.name.startswith(("masked.", "special.", "torch.ops.")):
            found.setdefault(info.name.rpartition(".")[2], []).append(info)
    return found


def edge_values(dtype, device):
    if dtype.is_floating_point:
        large, small = torch.finfo(dtype).max, torch.finfo(dtype).smallest_normal / 4
        sizes = [0.0, small, 0.1, 0.5, 1.0, 2.0, 2.5, 3.0, 7.3, 30.0, 200.0, large, math.inf]
        values = [*sizes, *(-x for x in sizes), math.nan]
    elif dtype is torch.bool:
        values = [False, True]
    else:
        limits = torch.iinfo(dtype)
        values = [0, 1, 2, 3, 7, 8, 31, 64, 100, -1, -2, -3, -7, limits.min + 1, limits.max]
        values = [x for x in values if x >= limits.min]
    return torch.tensor(values, dtype=dtype, device=device)


def divisible(x, divisor=False):
    """Integers raise on zero, and the CPU's fmod is wrong where the quotient overflows."""
    if x.is_floating_point():
        return x[~((x.abs() > 1e3) & x.isfinite() | (x.abs() < 1e-3) & (x != 0))]
    return x[x != 0] if divisor else x


def samples_of(info, device, dtype, **options):
    """As `info.sample_inputs`, which spends most of its time on reading the stack."""
    return iter(info.sample_inputs_func(info, device, dtype, False, **options))


def edge_cases(name, info, dtype, device):
    """All pairs of awkward values, then operands of other types: tensors, 0-d ones and numbers."""
    kind, x = type(info).__name__, edge_values(dtype, device)
    if kind == "UnaryUfuncInfo":
        yield Case("edges", info.op, (x,), info.sample_kwargs(device, dtype, x)[0])
    if kind == "BinaryUfuncInfo":
        kwargs = next(samples_of(info, device, dtype)).kwargs
        others = [edge_values(y, device) for y in (dtype, *DTYPES) if y in info.dtypes]
        if name in DIVISIONS:
            x, others = divisible(x), [divisible(y, divisor=True) for y in others]
        scalars = [y[-1] if y.dtype is torch.bool else y[3] for y in others[1::3]]
        for y in [*others, *scalars, 3, -2, 0.1, -0.0, 0.5, True]:
            yield Case("edges", info.op, (x[:, None], y), kwargs)


def reordered(x):
    """The same values with gaps between them, and the dimensions the other way round."""
    storage = x.new_zeros(*x.shape[::-1], 2)[..., 1]
    return storage.permute(tuple(range(x.dim()))[::-1]).copy_(x)


def with_specials(x):
    if not x.is_floating_point() or x.numel() < 4:
        return x
    flat, rng = x.flatten().clone(), random.Random(x.numel())
    for place in rng.sample(range(len(flat)), min(4, len(flat) // 4)):
        flat[place] = rng.choice([math.nan, math.inf, -math.inf, -0.0])
    return flat.view(x.shape)


def gradient_of(function):
    def gradient(*args, **kwargs):
        def leaf(x):
            return x.detach().requires_grad_(x.is_floating_point())

        x = leaf(args[0])
        with torch.enable_grad():
            y = function(x, *args[1:], **kwargs)
            weights = torch.arange(y.numel(), device=y.device).view(y.shape) % 5 - 1.5
            return torch.autograd.grad(y, x, weights.to(y.dtype))

    return gradient


def cases_of(name, dtype, device, rng):
    """The first is the most telling, and the others come in random order."""
    cases = []
    for info in infos()[name]:
        if dtype not in info.supported_dtypes(device):
            continue
        torch.manual_seed(0)
        plain = list(edge_cases(name, info, dtype, device))
        sizes = {"num_input_tensors": [3]} if name.startswith("_foreach") else {}
        for sample in samples_of(info, device, dtype, **sizes):
            args = (sample.input, *sample.args)
            if name == "narrow" and torch.is_tensor(args[2]):
                continue  # a view that starts where the data says is left to PyTorch
            plain.append(Case("sample", info.op or info.method_variant, args, sample.kwargs))
        for case in plain:
            case = replace(case, label=f"{info.variant_test_name} {case.label}".strip())
            forms = [case]
            if "sample" in case.label:
                forms.append(case.mapped("reordered", reordered))
                # Eager's running mean turns some infinities into NaN.
                if name in f"{POINTWISE}{REDUCTIONS}".split() and not name.endswith("_mean"):
                    forms += [case.mapped("specials", with_specials)] * dtype.is_floating_point
            cases += forms
            if info.inplace_variant:
                case = rng.choice(forms)
                cases.append(Case(f"{case.label}, in place", info.inplace_variant, *args_of(case)))
            dense = not case.kwargs.get("sparse")
            if name in BACKWARD.split() and dtype.is_floating_point and dense:
                case = rng.choice(forms[:2])  # eager's own kernels disagree about NaN here
                if name in ("elu", "softshrink") and "edges" in case.label:  # and here
                    case = case.mapped("numbers", lambda x: x[~x.isnan()])
                cases.append(Case(f"{case.label}, backward", gradient_of(info.op), *args_of(case)))
    return cases[:1] + rng.sample(cases[1:], len(cases[1:]))


def args_of(case):
    return case.args, case.kwargs


def observed(function, tensors):
    """The results, then the whole storage of each argument."""
    tensors = copy_with_aliasing(tensors)
    results = [x for x in tree_leaves(function(*tensors)) if torch.is_tensor(x)]
    return results, [x.new_empty(0).set_(x.untyped_storage()) for x in tensors]


def close(got, want):
    if not got.is_floating_point():
        return got == want
    tolerance = TOLERANCES[got.dtype]
    return torch.isclose(got.double(), want.to(got.dtype).double(), tolerance, tolerance, True)


def widened(x):
    """In float64, at the same place in its storage."""
    whole = x.new_empty(0).set_(x.untyped_storage())
    whole = whole.double() if x.is_floating_point() else whole
    return whole.as_strided(x.shape, x.stride(), x.storage_offset())


def type_of(x):
    """The stride of an axis of length one addresses nothing."""
    return x.dtype, [(n, x.stride(d)) if n > 1 and x.numel() else n for d, n in enumerate(x.shape)]


def traced(function, tensors):
    """The results as torch's fake tensors have them, if they can tell."""
    with contextlib.suppress(Exception), FakeTensorMode(allow_non_fake_inputs=True) as fake:
        return [x for x in function(*map(fake.from_tensor, tensors)) if torch.is_tensor(x)]


def check(case, name=""):
    """Gives False if torch refuses the case."""
    function, tensors = case.flat()
    try:
        wanted = tree_leaves(observed(function, tensors))
    except (RuntimeError, TypeError, ValueError, IndexError):
        return False
    try:
        program = irsched.lower(function, tensors)
    except Exception:
        if traced(function, tensors) is None:
            return False
        raise
    results, storages = observed(program, tensors)
    # Where torch's tracing is mistaken about eager, a backend has to follow the tracing.
    if list(map(type_of, results)) != list(map(type_of, wanted[: len(results)])):
        assert list(map(type_of, results)) == list(map(type_of, traced(function, tensors)))
        if any(got.dtype != want.dtype for got, want in zip(results, wanted, strict=False)):
            return False
    signed = name in POINTWISE.split() and name not in ANY_ZERO.split()
    for n, (got, want) in enumerate(zip(results + storages, wanted, strict=True)):
        assert got.shape == want.shape
        agrees = close(got, want)
        if name in FLOAT32_SIXTH and got.dtype is torch.float64:
            agrees = close(got.float(), want)
        if not agrees.all() and got.is_floating_point() and name not in DIVISIONS:
            # Eager rounds more often than a fused kernel does.
            precise = tree_leaves(observed(function, list(map(widened, tensors))))
            agrees |= close(got, precise[n])
        if signed and got.is_floating_point() and "backward" not in case.label:
            agrees &= (got != 0) | (want != 0) | (got.signbit() == want.signbit())
        where = (~agrees).nonzero()[:3].tolist()
        assert not where, f"result {n} at {where}: {got[~agrees][:3]}, not {want[~agrees][:3]}"
    empty = not all(x.numel() for x in (*tensors, *results))
    devices = {x.device for x in (*tensors, *results)}  # work on the host stays a call
    if not (empty or len(devices) > 1 or may_stay_a_call(name, case, tensors)):
        calls = program.report.calls
        assert not calls, f"{calls} did not become kernels"
    return True


def may_stay_a_call(name, case, tensors):
    if name == "call":
        return True
    first = tensors[0] if tensors else None
    options = [*case.args, *case.kwargs.values()]
    numbers = [x for x in tree_leaves(options) if isinstance(x, int | float | complex)]
    types = [x.dtype for x in tensors] + [x for x in options if isinstance(x, torch.dtype)]
    integers = [torch.iinfo(x) for x in types if x in DTYPES[4:-1]]
    if any(x not in DTYPES for x in types) or any(isinstance(x, complex) for x in numbers):
        return True
    if any(not limits.min <= x <= limits.max for x in numbers for limits in integers):
        return True  # eager knows whether that wraps or is an error
    if name.startswith(("index_", "scatter", "gather", "roll", "__getitem__")):
        masked = any(x.dtype is torch.bool for x in tensors[1:]) and name in MASKABLE
        combines = name in ("index_add", "scatter_add", "scatter_reduce") or case.kwargs.get(
            "accumulate", case.kwargs.get("reduce")
        )
        reduction = next((x for x in options if isinstance(x, str)), "sum")
        atomic = first.dtype in (torch.int32, torch.int64) and reduction in ("amax", "amin")
        atomic |= first.dtype in DTYPES[:6] and reduction in ("sum", "add")
        atomic &= case.kwargs.get("include_self", True)
        short_rows = name in ("index_put", "__getitem__") and first.dtype in FLOATS[2:]
        if short_rows and (combines or "backward" in case.label):
            return True
        scalar = not first.dim() or (
            name.startswith(("scatter", "gather")) and not tensors[1].dim()
        )
        return masked or scalar or bool(combines and not atomic)
    return {
        "all": case.kwargs.get("dim") == (),
        "any": case.kwargs.get("dim") == (),
        "div": case.kwargs.get("rounding_mode") == "trunc" and set(types) & set(FLOATS[2:]),
        "embedding": "max_norm" in case.kwargs,
        "arange": integers and any(isinstance(x, float) for x in numbers),
        "batch_norm": case.kwargs.get("training") or (first is not None and first.is_cuda),
        "instance_norm": "running_mean" in case.kwargs or (first is not None and first.is_cuda),
        "hardtanh": torch.uint8 in types,  # whose lower limit is -1
        "narrow": name == "narrow" and case.args[3:] == (0,),  # its gradient is empty
        "round": "decimals" in case.kwargs,
    }.get(name)


@pytest.mark.parametrize("name", NAMES)
def test_agrees_with_eager(name, mode):
    rng = random.Random(zlib.crc32(name.encode()))
    dtypes = [x for x in DTYPES if any(x in i.supported_dtypes(mode) for i in infos()[name])]
    if SAMPLES:
        most = int(SAMPLES) if SAMPLES.isdigit() else {"all": None, "each": 1}[SAMPLES]
        enough = math.inf
    else:
        rng.shuffle(dtypes)
        most, enough = (1, 1) if os.environ.get("TRITON_INTERPRET") else (2, 4)
    total, failures = 0, []
    for dtype in dtypes:
        if total >= enough:
            break
        ran, cases = 0, cases_of(name, dtype, mode, rng)
        if whole := SAMPLES == "each" and dtype is dtypes[0]:
            cases = [x for x in cases if re.search(r"sample($|.*(in place|backward))", x.label)]
        for case in cases:
            try:
                ran += check(case, name)
            except Exception as error:
                ran += 1
                failures.append(f"{case}: {type(error).__name__}: {error}"[:600])
            if ran == most and not whole:
                break
        total += ran
    assert total, "eager refused every sample"
    assert not failures, f"{len(failures)} of {total} failed:\n" + "\n".join(failures[:40])


def direct_cases(device):
    """Overloads that no sample reaches. Those named "call" look like a rule's, but differ."""
    torch.manual_seed(0)
    x, y = (torch.randn(3, 4, device=device) for _ in range(2))
    whole, places = (x * 50).long(), torch.tensor([2, 0], device=device)
    weight, positive, wild = y[0], y[1].abs(), places.new_tensor([-1, 9, 3, 3])
    f64 = edge_values(torch.float64, device)
    placed = {"dtype": torch.int32, "device": x.device, "requires_grad": False}
    statistics = (x, weight, weight, weight, positive)
    listed = [
        ("", aten.add.Scalar, x, 2, 3),
        ("", aten.rsub.Scalar, x, 2, 3),
        ("", aten.pow.Scalar, 2, x),
        ("", aten.remainder.Scalar_Tensor, 5, x),
        ("", aten.bitwise_xor.Scalar_Tensor, 5, whole),
        ("", aten.max.other, x, y),
        ("", aten.fill.Tensor, x, y[0, 0]),
        ("", inductor_prims.fma, x, y, y[0]),  # as Dynamo spells an optimizer's addcmul_
        ("", aten.zero.default, x),
        ("", aten.mm.default, x[:, :1], y[:1]),
        ("", aten.bmm.default, x[:, :, None].half(), y[:, None].half()),
        ("call", aten.mm.default, x, y.T),
        ("", aten.copy.default, x, whole[0]),
        (
            "",
            aten._safe_softmax.default,
            x.masked_fill(places.new_tensor([[1], [0], [0]]) > 0, -math.inf),
            1,
        ),
        ("", aten._unsafe_index.Tensor, x, [None, places]),
        ("", aten._unsafe_masked_index.default, x, wild < 4, [None, wild], 1.5),
        ("", aten._unsafe_masked_index_put_accumulate.default, x, wild < 4, [None, wild], y),
        ("", aten.embedding_dense_backward.default, y, wild[:3].abs(), 10, 1, True),
        ("", aten._index_put_impl_.default, x, [places], y[:2], True, False),
        ("", aten._fused_rms_norm.default, x, [4], weight, 1e-5),
        ("", aten._native_batch_norm_legit.no_stats, x, weight, weight, True, 0.1, 1e-5),
        ("", aten._native_batch_norm_legit_functional.default, *statistics, True, 0.1, 1e-5),
        ("", aten._native_batch_norm_legit_no_training.default, *statistics, 0.1, 1e-5),
        ("", aten.__lshift__.Scalar, whole, 3),
        ("", aten.__rshift__.Tensor, whole, whole % 5),
        ("", aten.eq.Scalar, f64, 0.1),
        ("", aten.le.Scalar, f64, 7.3),
        ("", aten.add.Tensor, f64, 0.1),
        ("", aten.mul.Tensor, x.half() / 1e3, 1e6),
        ("", prims.convert_element_type.default, x, torch.float16),
        ("", prims.rev.default, x, [1]),
        ("", prims.sum.default, x, [1]),
        ("", functools.partial(prims.iota.default, start=7, step=-2, **placed), 5),
        ("call", prims.div.default, whole, whole.abs() + 1),
        ("call", prims.var.default, x, [1], 0),
        ("call", aten.var.default, x, False),
        ("call", aten.std.dim, x, [1], False, True),
        ("call", functools.partial(aten.round.decimals, decimals=1), x),
        ("call", aten.any.dims, x > 0, []),
        ("call", lambda x, y: aten.add.out(x, x, out=y), x, y),
        ("call", lambda x, y: aten.sum.IntList_out(x, [0], out=y[0]), x, y),
        ("call", aten.__ilshift__.Scalar, whole, 3),
        ("call", aten.index.Tensor, x, [x > 0]),
    ]
    return [(name, Case(str(fn), fn, tuple(args), {})) for name, fn, *args in listed]


def test_overloads_without_samples(mode):
    for name, case in direct_cases(mode):
        try:
            assert check(case, name), "torch refused it"
        except Exception as error:
            error.add_note(str(case))
            raise


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.add(op._opname)
        return op(*args, **(kwargs or {}))


def test_every_rule_and_decomposition_has_cases():
    cases = [case for _, case in direct_cases("cpu")]
    wanted = set(RULES) | {op._opname for op in decompositions() if op.namespace == "aten"}
    recorder = Recorder()
    for name in set(NAMES) - (wanted - set(BACKWARD.split()) - {"index_add", "index_put"}):
        if not name.startswith("_foreach"):
            cases += cases_of(name, torch.float32, "cpu", random.Random(0))[:60]
    for case in cases:
        function, tensors = case.flat()
        with contextlib.suppress(RuntimeError, TypeError, ValueError, IndexError), recorder:
            function(*(x.clone() for x in tensors))
    seen = {name.removesuffix("_") for name in recorder.seen | set(NAMES)}
    seen |= {"_fused_rms_norm", "_fused_rms_norm_backward"}  # by rms_norm, but only on CUDA
    seen.add("native_dropout")  # among the random fills of test_compile.py
    assert not {name.removesuffix("_") for name in wanted} - seen


def test_masked_lanes_do_not_divide_by_zero(mode):
    def function(a, b):
        return torch.cat([a // (b - 1), a % b, F.pad(a // (b - 1), (1, 2))])

    a = torch.arange(2, 7, device=mode)
    assert check(Case("", function, (a * 7, a), {}))


INDEXED = {
    "index": lambda x, i: x[i],
    "index_select": lambda x, i: x.index_select(0, i),
    "gather": lambda x, i: x.gather(0, i[:, None]),
    "embedding": lambda x, i: F.embedding(i, x),
    "expanded": lambda x, i: x[:1].expand(x.shape)[i],
    "nll_loss": lambda x, i: F.nll_loss(x.T, i),
    "index_put": lambda x, i: x.index_put_((i,), x.new_ones(())),
    "accumulate": lambda x, i: x.index_put_((i,), x.new_ones(()), accumulate=True),
    "index_add": lambda x, i: x.index_add_(0, i, x.new_ones(2, 2)),
    "index_copy": lambda x, i: x.index_copy_(0, i, x.new_ones(2, 2)),
    "index_fill": lambda x, i: x.index_fill_(0, i, 1),
    "scatter": lambda x, i: x.scatter_(0, i[:, None], 1.0),
    "scatter_add": lambda x, i: x.scatter_add_(0, i[:, None], x.new_ones(2, 1)),
}
WRAPPING = ("index", "expanded", "index_put", "accumulate", "index_fill")


@pytest.mark.parametrize("name", INDEXED)
def test_indices_out_of_range_raise_and_write_nowhere_else(name, mode):
    if mode == "cuda":
        pytest.skip("a failed assert on the device ends the process's use of it")
    for rows in (3, 1) if SAMPLES or not os.environ.get("TRITON_INTERPRET") else (3,):
        memory = torch.zeros(rows + 8, 2)
        x = memory[4:-4]
        program = irsched.lower(INDEXED[name], (x, torch.tensor([0, 0])))
        # The last would be in range if it were cut to 32 bits.
        for bad in (rows, -rows - 1 if name in WRAPPING else -1, 2**32):
            with pytest.raises((IndexError, RuntimeError), match=r"out of (bounds|range)"):
                program(x, torch.tensor([0, bad]))
            assert not memory[:4].any() and not memory[5:].any()
