"""Compares one program with eager, by running the very script that is printed if it fails."""

import linecache
import os
import re
import time
import traceback
import zlib
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from against_eager import assert_same

from .blanks import Setting
from .generate import with_weights
from .groups import discard_process_groups, process_groups
from .program import Program, function

# Whole numbers are exact, and the referee keeps all others small.
TOLERANCE = {"rtol": 0, "atol": 2e-4}
GRADIENT_TOLERANCE = {"rtol": 0.02, "atol": 0.02}  # gradients are random, and may pass through bf16
DELAY_S = 0.02
# What gloo tells the rank that runs out of time, and then its peers.
GAVE_UP = re.compile("Timed out|Connection (closed|reset) by peer|pair closure")


@dataclass(frozen=True)
class Route:
    """A way to compile: an expression in `program`, `example`, `passes` and `dynamic`."""

    expression: str
    imports: str = ""
    dynamo: bool = True


AOT_EAGER = Route('torch.compile(program, backend="aot_eager", fullgraph=True, dynamic=dynamic)')
MAKE_FX = Route(
    'make_fx(program, tracing_mode="fake")(*example)',
    "from torch.fx.experimental.proxy_tensor import make_fx",
    dynamo=False,
)
ROUTES = {
    "compile": Route(
        'torch.compile(program, backend="irsched", fullgraph=True, dynamic=dynamic, '
        'options={"passes": passes})'
    ),
    "lower": Route("irsched.lower(program, example, passes=passes)", "import irsched", False),
    "aot_eager": AOT_EAGER,
}
PIPELINES = (
    "default",
    "default,shuffle{seed=N}",
    "shuffle{seed=N},default,shuffle{seed=M}",
)
REWRITING = ("default{latency_us=1000 bus_gb_per_s=1 chunks=2}",)  # however small the tensors


@dataclass(frozen=True)
class Options:
    route: Route = ROUTES["compile"]
    device: str = "cpu"
    interpret: bool = False
    large: bool = False
    dynamic: bool = False
    ranks: int = 1
    pipelines: tuple[str, ...] = PIPELINES
    timeout_s: float = 30  # for one collective
    reduce_s: float = 60  # for one failure
    show_torch: bool = False
    backward: bool = False

    @property
    def tolerance(self) -> dict[str, float]:
        return GRADIENT_TOLERANCE if self.backward else TOLERANCE

    @property
    def setting(self) -> Setting:
        return Setting(self.large, self.dynamic, self.ranks, self.route.dynamo)


@dataclass(frozen=True)
class Failure:
    kind: str  # "differs", "raises", "hangs" or "eager raises"
    summary: str
    details: str = ""

    def resembles(self, other: "Failure") -> bool:
        """Whether the two could be one fault. An error's summary starts with its type."""
        same_error = self.summary.split(":")[0] == other.summary.split(":")[0]
        return self.kind == other.kind and (self.kind != "raises" or same_error)


@dataclass(frozen=True)
class Trial:
    seed: int
    program: Program
    options: Options

    @property
    def source(self) -> str:
        if not self.options.backward:
            return self.program.source
        return with_weights(self.program, self.seed).source

    @property
    def definitions(self) -> str:
        """Source that defines `calls`, `program` and `compiled`."""
        options, seed, source = self.options, self.seed, self.source
        head = ["import torch", options.route.imports]
        if "torch.ops.fuzz" in source:
            head += ["import fuzz.custom_ops"]
        if options.ranks > 1:
            head += ["import torch.distributed as dist", "c10d = torch.ops._c10d_functional"]
        head += ["from against_eager import assert_same, observe", ""]
        if options.backward:
            head += ["import functools", "observe = functools.partial(observe, backward=True)"]
        if options.interpret:
            variables = f'TRITON_INTERPRET="1", IRSCHED_SHUFFLE_PROGRAMS="{seed}"'
            head += ["import os", f"os.environ.update({variables})"]
        head += [f'device, dynamic, rank = "{options.device}", {options.dynamic}, 0']
        head += ["seeded = lambda seed: torch.Generator().manual_seed(seed)\n"]

        calls = [f"arguments({call.seed} + rank, {call.size})" for call in self.program.calls]
        pipelines = options.pipelines + REWRITING * (
            options.ranks > 1 and options.pipelines == PIPELINES
        )
        passes = pipelines[seed % len(pipelines)]
        passes = passes.replace("{seed=N}", f"{{{{seed={{{8 * seed} + rank}}}}}}")
        passes = passes.replace("{seed=M}", f"{{{{seed={{{8 * seed + 4} + rank}}}}}}")
        passes = f'f"{passes}"' if "+ rank" in passes else f'"{passes}"'
        return "\n\n".join([
            "\n".join(head),
            source,
            function("calls()", f"return [{', '.join(calls)}]".replace(", None", "")),
            function(
                "compiled()",
                f"example, passes = calls()[0], {passes}",
                f"return {options.route.expression}",
            ),
        ])  # fmt: skip

    @property
    def script(self) -> str:
        """A program that repeats this trial when run from the root of the repository."""
        ranks = self.options.ranks
        tolerance = ", ".join(f"{name}={value}" for name, value in self.options.tolerance.items())
        body = [
            "want = observe(program, calls())",
            f"assert_same(observe(compiled(), calls()), want, {tolerance})",
        ]
        start = "    main()"
        if ranks > 1:
            body[:0] = [
                "from fuzz.groups import process_groups",
                f"globals().update(process_groups({self.options.timeout_s}), rank=dist.get_rank())",
            ]
            start = "    from irsched.runtime.ranks import run_on_local_ranks\n"
            start += f"    run_on_local_ranks(main, {ranks}, device=device)"
        return (
            f'import sys; sys.path.insert(0, "tests")\n{self.definitions}\n\n'
            f'{function("main()", *body)}\n\nif __name__ == "__main__":\n{start}\n'
        )

    def via(self, route: Route) -> "Trial":
        return replace(self, options=replace(self.options, route=route))

    def run(self) -> Failure | None:
        """With several ranks, all call this together and all get the same answer."""
        with mock.patch.dict(os.environ):
            failure = self.run_on_this_rank()
        if self.options.ranks == 1:
            return failure
        failures = [failure for failure in from_all_ranks(failure) if failure]
        if any(failure.kind != "differs" for failure in failures):
            discard_process_groups(self.options.timeout_s)  # they may hold half of a collective
        # A rank that raises leaves its peers hanging, and a hang leaves them with bad data.
        order = ["eager raises", "raises", "hangs", "differs"]
        return min(failures, key=lambda failure: order.index(failure.kind), default=None)

    def run_on_this_rank(self) -> Failure | None:
        scope = load(self.definitions)
        if self.options.ranks > 1:
            scope.update(process_groups(self.options.timeout_s), rank=dist.get_rank())
        observe, calls = scope["observe"], scope["calls"]
        try:
            want = observe(scope["program"], calls())
        except Exception as error:
            return failure_from(error, "eager raises")
        try:
            if self.options.route.dynamo:
                torch._dynamo.reset()
            got = observe(self.delayed(scope["compiled"]()), calls())
        except Exception as error:
            return failure_from(error, "hangs" if GAVE_UP.search(str(error)) else "raises")
        try:
            assert_same(got, want, **self.options.tolerance)
        except AssertionError as error:
            return Failure("differs", str(error).splitlines()[0], str(error))
        return None

    def delayed(self, compiled: Any) -> Any:
        """Holds one rank back, so that its peers' collectives are slow and a lost wait shows."""
        if self.options.ranks == 1 or dist.get_rank() != self.seed % self.options.ranks:
            return compiled
        return lambda *args: time.sleep(DELAY_S) or compiled(*args)

    def fault_of_torch(self, failure: Failure) -> Failure | None:
        """How torch goes wrong on this program without irsched, if that explains `failure`."""
        if failure.kind == "eager raises" or self.options.route == AOT_EAGER:
            return failure
        theirs = self.via(AOT_EAGER if self.options.route.dynamo else MAKE_FX).run()
        # An error from torch is no excuse for a silently wrong result.
        if theirs and (theirs.kind, failure.kind) != ("raises", "differs"):
            return theirs
        if failure.kind == "differs" and not self.options.route.dynamo:
            theirs = self.via(AOT_EAGER).run()
            return theirs if theirs and theirs.kind == "differs" else None
        return None


def from_all_ranks(value: Any) -> list[Any]:
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def load(source: str) -> dict[str, Any]:
    filename = f"<random program {zlib.crc32(source.encode()):08x}>"
    # Lets tracebacks and the compiler's remarks quote the line.
    linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)
    scope = {"__name__": "random_program"}
    exec(compile(source, filename, "exec"), scope)
    return scope


def failure_from(error: BaseException, kind: str) -> Failure:
    error = getattr(error, "inner_exception", error)  # Dynamo wraps what a backend raises
    summary = f"{type(error).__name__}: {error}".splitlines()[0][:200]
    details = traceback.format_exception(error, limit=-8, chain=False)
    return Failure(kind, summary, "".join(details))
