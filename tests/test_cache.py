"""A warm start does no work twice, and gives what a cold one would."""

import os
import pty
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stderr
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.distributed.fake_pg import FakeStore

import irsched
from against_eager import check, compiler
from irsched import progress, versions
from irsched.cache import keys, traces
from irsched.cache.store import Store
from irsched.frontend import dynamo
from irsched.passes.links import profile_text, straight
from irsched.runtime import rendezvous
from irsched.runtime.ranks import run_on_local_ranks
from programs import compiled_programs

c10d = torch.ops._c10d_functional
FAR = {"latency_us": 100, "bus_gb_per_s": 10}
KEY = "0" * 64


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("IRSCHED_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("IRSCHED_CACHE_MB")
    return tmp_path / "cache"


@contextmanager
def start(does):
    """As in a new process, which must do just these kinds of work."""
    torch._dynamo.reset()
    work = {"trace": (dynamo, "import_fx"), "compile": (versions, "verify")}
    work["parse"] = versions, "parse"
    with ExitStack() as stack:
        spies = {
            name: stack.enter_context(mock.patch.object(*at, wraps=getattr(*at)))
            for name, at in work.items()
        }
        yield stack.enter_context(compiled_programs())
    assert " ".join(name for name, spy in spies.items() if spy.called) == does


COLD, WARM = "trace compile", ""


def layer(x, w, seen):
    seen.mul_(0.5)
    return (x @ w).softmax(-1), seen[1:]


def layer_args(rows=4):
    return torch.randn(rows, 3), torch.randn(3, 5, requires_grad=True), torch.randn(6)


def test_a_warm_start_may_leave_out_other_gradients():
    def both(x):
        return x.sin().sum(), x.sqrt().sum()

    x = torch.zeros(2, requires_grad=True)
    for work, n, want in [(COLD, 1, torch.inf), ("compile parse", 0, 1), (WARM, 0, 1)]:
        with start(work):
            assert torch.autograd.grad(compiler()(both)(x)[n], x)[0].tolist() == [want, want]


def test_a_warm_start_gives_the_same_programs(mode):
    args, found = [x.detach().to(mode).requires_grad_(x.requires_grad) for x in layer_args()], []
    # Shuffled programs have their own code, which is written from the graph.
    for work in (COLD, "parse" if "IRSCHED_SHUFFLE_PROGRAMS" in os.environ else WARM):
        with start(work) as programs:
            check(layer, *args, backward=True)
        found.append([(x.ir, x.source, x.report, x.schedule) for x in programs])
    assert found[0] == found[1] and len(found[0]) == 2


def test_a_graph_with_effects_starts_warm():
    for _ in range(2):
        torch._dynamo.reset()
        x = (torch.eye(3) + 0.1).requires_grad_()
        check(lambda x: torch.linalg.inv(x) * 2, x, backward=True)


def test_a_backward_graph_is_compiled_when_it_is_needed_and_can_be_retained():
    x = torch.randn(4, requires_grad=True)

    def fn(x):
        return x.exp().cumsum(0).sin().sum()

    with start(COLD) as programs:
        compiler()(fn)(x)
    assert len(programs) == 1
    for work in ("compile parse", WARM):
        with start(work):
            y, want = compiler()(fn)(x), torch.autograd.grad(fn(x), x)
            for retain in (True, True, False):
                torch.testing.assert_close(torch.autograd.grad(y, x, retain_graph=retain), want)


def test_guards_that_compiling_added_come_back():
    def guarding(module, *args, **kwargs):
        bool(module.graph.find_nodes(op="placeholder")[0].meta["val"] == 8)
        return import_fx(module, *args, **kwargs)

    import_fx, run = dynamo.import_fx, compiler(dynamic=True)(lambda x: x.add_(1).cumsum(0))
    with mock.patch.object(dynamo, "import_fx", guarding), start(COLD):
        run(torch.zeros(4))
    with start(WARM):
        assert run(torch.zeros(4))[-1] == 4 and run(torch.zeros(6))[-1] == 6
    with start(COLD):
        assert run(torch.zeros(4))[-1] == 4 and run(torch.zeros(8))[-1] == 8


def test_inputs_that_overlap_are_noticed():
    def fn(a, b):
        return a.add_(1) * b

    x, y = torch.randn(2, 6).unbind()
    apart, overlapping = (x[:4].clone(), y[:4].clone()), (x[:4], x[1:5])
    with start(COLD):
        check(fn, *apart)
    with start(WARM):
        check(fn, *apart, then=[(x[:4], x.view(-1)[:4])])
    with start(COLD):
        check(fn, *overlapping)


def test_a_changed_custom_operator_is_traced_again():
    for size, factor, work in [(2, 2, COLD), (2, 2, "trace"), (2, 3, COLD), (3, 3, COLD)]:

        def head(x: torch.Tensor) -> torch.Tensor:
            return x[:size].clone()  # noqa: B023

        op = torch.library.custom_op("test_cache::head", head, mutates_args=())
        op.register_fake(lambda x, size=size: x.new_empty(size))
        op.register_autograd(lambda _, grad, k=factor: F.pad(grad * k, (0, 4 - len(grad))))
        with start(work):
            x = torch.randn(4, requires_grad=True)
            check(lambda x: torch.ops.test_cache.head(x) + 1, x, backward=True)


def test_bound_constants_are_this_process_s_own():
    for value, work in [(1.0, COLD), (2.0, "trace")]:
        numbers = [value] * 300
        with start(work):
            check(lambda x, numbers=numbers: x + torch.tensor(numbers), torch.randn(300))


def test_lower_skips_the_passes():
    def chain(x):
        for _ in range(200):
            x = x.sin()
        return x

    for work in ("compile", WARM):
        with start(work):
            program = irsched.lower(chain, (x := torch.randn(4),))
            torch.testing.assert_close(program(x), chain(x))
            with pytest.raises(ValueError, match="argument 0"):
                program(torch.randn(5))


@contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def test_what_changes_a_program_changes_its_key(tmp_path, folder):
    text, link = (
        irsched.lower(torch.sin, (torch.ones(4),), passes="irs-dce").ir,
        tmp_path / "l.json",
    )

    def is_new(context=None, text=text, **options):
        before = len(list(folder.iterdir()))
        with context or nullcontext():
            irsched.lower(text, **options)
        return len(list(folder.iterdir())) > before

    assert is_new() and not is_new()
    for latency_us in (1, 2):
        link.write_text(profile_text([straight(latency_us, 10)]))
        assert is_new(link=link) and is_new(passes=f'default{{link="{link}"}},irs-dce')
    assert is_new(text=text.replace("sin", "cos"))
    assert is_new(extra_memory_bytes=5) and is_new(rewrite_collectives="never")
    assert is_new(deterministic())
    assert is_new(mock.patch.dict(os.environ, TRITON_INTERPRET="1"))
    assert is_new(mock.patch.object(keys, "hardware", lambda device: "another GPU"))
    for library in ("torch", "triton"):
        with mock.patch.object(keys, "_software", keys._software.__wrapped__):
            assert is_new(mock.patch(f"{library}.__version__", "9.0"))


def test_an_edit_to_the_source_changes_every_key(tmp_path):
    (file := tmp_path / "a.py").write_text("1")
    before = keys.source_digest(tmp_path, time.time() + 1)
    file.write_text("2")
    assert keys.source_digest(tmp_path, time.time() + 1) != before
    with pytest.raises(keys.Uncacheable):
        keys.source_digest(tmp_path, imported_at=time.time() - 100)


def key_of_trace(fn, *args, context=None):
    found = []

    def backend(module, inputs):
        try:
            found.append(traces.trace_key(module, inputs))
        except Exception:
            found.append(None)
        return module

    torch._dynamo.reset()
    with context or nullcontext():
        torch.compile(fn, backend=backend, fullgraph=True)(*args)
    return found[0]


def test_what_changes_a_trace_changes_its_key():
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x)

    def attend_elsewhere(x):
        return F.scaled_dot_product_attention(x, x, x)

    x = torch.randn(1, 2, 4, 8)
    contexts = [
        torch.no_grad(),
        torch.autocast("cpu", torch.bfloat16),
        torch.autocast("cpu", torch.float16),
        sdpa_kernel(SDPBackend.MATH),
        deterministic(),
        torch._functorch.config.patch(activation_memory_budget=0.5),
    ]
    inputs = [x, x.double(), x.mT.contiguous().mT, x.clone().requires_grad_(), x.repeat(2, 1, 1, 1)]
    found = [key_of_trace(attend, y) for y in inputs] + [key_of_trace(attend_elsewhere, x)]
    found += [key_of_trace(attend, x, context=context) for context in contexts]
    assert all(found) and len(set(found)) == len(found)
    assert key_of_trace(attend, x + 1) == found[0]


@torch.compiler.allow_in_graph
def hidden_from_dynamo(x):
    return x + 1


def test_a_graph_that_calls_the_user_s_code_has_no_key():
    assert key_of_trace(lambda x: hidden_from_dynamo(x), torch.ones(2)) is None


def test_the_ranks_of_a_group_are_in_the_key():
    def fn(x, name):
        return c10d.wait_tensor(c10d.all_reduce(x, "sum", name))

    found = set()
    for ranks in ([0, 1], [0, 2], [0, 1, 2]):
        dist.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
        try:
            found.add(key_of_trace(fn, torch.ones(2), dist.new_group(ranks).group_name))
        finally:
            dist.destroy_process_group()
    assert len(found - {None}) == 3


def start_twice_on_each_rank():
    def fn(xs, w):
        group = dist.group.WORLD.group_name
        sums = [c10d.wait_tensor(c10d.all_reduce(x.mul_(2), "sum", group)) for x in xs]
        return [x * w for x in sums]

    torch.manual_seed(rank := dist.get_rank())
    args = [torch.randn(3), torch.randn(3)], torch.randn(3, requires_grad=True)
    rendezvous.PATIENCE_S = 100
    check(fn, *args, compile=compiler(link=FAR), backward=True)
    dist.barrier()
    # A rank that starts warm agrees with one that has no cache.
    os.environ["IRSCHED_CACHE_MB"] = "0" if rank else ""
    with start(COLD if rank else WARM) as programs:
        check(fn, *args, compile=compiler(link=FAR), backward=True)
    assert programs[0].report.collectives == 1
    # The other rank runs eagerly, so this one needs its graph as written.
    rendezvous.PATIENCE_S = 0
    with start(WARM if rank else "compile parse") as programs:
        check(fn, *args, compile=(lambda fn: fn) if rank else compiler(link=FAR))
    assert rank or programs[0].report.collectives == 2


def test_ranks_share_a_cache():
    run_on_local_ranks(start_twice_on_each_rank, 2, device="cpu")


@pytest.mark.slow
def test_another_process_starts_warm():
    script = (
        "import sys, test_cache as t\n"
        "with t.start(sys.argv[1]):\n"
        "    t.check(t.layer, *t.layer_args(), then=[t.layer_args(7)], backward=True,\n"
        "            compile=t.compiler(dynamic=True))"
    )
    for seed, work in enumerate([COLD, WARM]):
        env, here = os.environ | {"PYTHONHASHSEED": str(seed)}, os.path.dirname(__file__)
        subprocess.run([sys.executable, "-c", script, work], cwd=here, env=env, check=True)


def test_damaged_entries_are_replaced(folder):
    def run(work):
        with start(work):
            check(torch.sin, torch.randn(4))

    run(COLD)
    for damage in (lambda x: x[: len(x) // 2], lambda x: x[:-1] + bytes([x[-1] ^ 1])):
        for file in folder.iterdir():
            file.write_bytes(damage(file.read_bytes()))
        run(COLD)
    run(WARM)


@pytest.mark.parametrize("trouble", ["off", "not a folder", "full", "another torch"])
def test_compiling_needs_no_cache(trouble, folder, monkeypatch):
    if trouble == "off":
        monkeypatch.setenv("IRSCHED_CACHE_MB", "0")
    elif trouble == "not a folder":
        folder.touch()
    elif trouble == "full":
        monkeypatch.setattr(os, "replace", mock.Mock(side_effect=OSError(28, "No space left")))
    else:
        monkeypatch.delattr("torch._functorch._aot_autograd.autograd_cache.autograd_cache_key")
    with start(COLD):
        check(torch.sin, torch.randn(4))
    assert len(list(folder.glob("*"))) == (trouble == "another torch")


def test_readers_see_whole_entries_while_others_write(folder):
    store, values = Store(folder, 10**9), [bytes([n]) + os.urandom(50_000) for n in range(8)]

    def write_and_read(value):
        return all(store.put(KEY, value) or store.get(KEY) in values for _ in range(10))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(write_and_read, values))
    assert len(list(folder.iterdir())) == 1


def test_what_was_used_longest_ago_goes(folder):
    store, (a, b, c) = Store(folder, 25_000), (digit * 64 for digit in "abc")
    store.put(a, os.urandom(10_000))
    store.put(b, os.urandom(10_000))
    for name in (f"{KEY}.irsched.left_by_the_dead", "not_ours"):
        (folder / name).write_bytes(bytes(10_000))
    for file in folder.iterdir():
        os.utime(file, (1, 1))
    store.get(a)
    store.put(c, os.urandom(10_000))
    assert sorted(x.stem for x in folder.iterdir()) == [a, c, "not_ours"]


def test_only_the_user_s_own_entries_are_trusted(tmp_path, monkeypatch):
    monkeypatch.delenv("IRSCHED_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (store := Store.configured()).put(KEY, 1)
    assert store.get(KEY) == 1 and (tmp_path / "irsched").stat().st_mode & 0o077 == 0
    next(store.folder.iterdir()).chmod(0o666)
    assert store.get(KEY) is None


@pytest.mark.parametrize(("rank", "terminal"), [(0, True), (1, True), (0, False)])
def test_progress_shows_on_one_terminal(rank, terminal, monkeypatch):
    reader, writer = pty.openpty() if terminal else os.pipe()
    monkeypatch.setattr(progress, "DELAY_S", 0)
    monkeypatch.setattr(progress, "INTERVAL_S", 0.01)
    monkeypatch.setenv("RANK", str(rank))
    monkeypatch.setenv("TERM", "xterm")
    with open(writer, "w") as stream, open(reader, "rb", buffering=0) as screen:
        with redirect_stderr(stream), progress.progress("forward"), progress.progress("fuse"):
            time.sleep(0.3)
        print(file=stream, flush=True)
        shown = screen.readline().decode().rstrip("\r\n")
    if terminal and not rank:
        assert "irsched, 0 s: forward, fuse" in shown and shown.endswith("\r\x1b[K")
    else:
        assert not shown
