"""Compiles a generated Triton kernel and launches it with little host time.

Triton's own launch path inspects every argument to learn its type. Here the types are declared,
so a launch only has to choose among variants and call the driver.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.runtime.cache import triton_key
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

# The interpreter patches triton.language, which the compiler reads, so they take turns.
LANGUAGE_LOCK = threading.RLock()

_OPTIONS = {
    "num_stages": 1,
    "enable_fp_fusion": False,
    "enable_reflect_ftz": False,
    "debug": True,  # without it, tl.device_assert compiles to nothing
    "sanitize_overflow": False,
}

# Written out for each kernel, since looping over the arguments would cost more than the rest.
_LAUNCH = """\
def launch(programs, {arguments}):
    if programs == 0:
        return
    {addresses}
    device = current_device()
    key = (device, {key})
    try:
        run, head, nested = entries[key]
    except KeyError:
        run, head, nested = entries[key] = entry(device, ({arguments}))
    if nested:
        run(programs, 1, 1, current_stream(device), *head, ({raw}))
    else:
        run(programs, 1, 1, current_stream(device), *head, {raw})
"""

# A launcher, what it takes after the stream, and whether it takes the arguments as one tuple.
_Entry = tuple[Callable[..., None], tuple[object, ...], bool]


@dataclass(frozen=True)
class Parameter:
    """What one variant of a kernel assumes about one argument."""

    type: str  # as Triton spells it
    divisible: bool = False  # by 16: an integer's value, or a pointer's address
    constant: object = None


Variant = tuple[Parameter, ...]


class Kernel:
    """A Triton function with declared parameter types: `kernel(programs, *arguments)` runs it."""

    def __init__(self, fn: Callable[..., None], num_warps: int, types: dict[str, str]) -> None:
        self.fn = fn
        self.name = fn.__name__
        self.num_warps = num_warps
        self._jit = JITFunction(fn)
        expected = [p.name for p in self._jit.params if not p.is_constexpr]
        if list(types) != expected:
            raise TypeError(f"{self.name} needs types for {expected}, but got {list(types)}")
        for name, declared in types.items():
            if not declared.startswith("*") and declared not in ("int", "fp64"):
                raise TypeError(f"{self.name}: {name} is {declared!r}, not a pointer, int or fp64")
        self.types = {name: types.get(name, "constexpr") for name in self._jit.arg_names}
        # Also keeps the code alive: Triton may unload a CompiledKernel that is collected.
        self._loaded: dict[tuple[int, Variant], CompiledKernel] = {}

    def __call__(self, *arguments: Any) -> None:
        self.launch(*arguments)

    @cached_property
    def launch(self) -> Callable[..., None]:
        """What calling the kernel calls: a launch on the current device's current stream."""
        scope: dict[str, Any] = {
            "current_device": torch._C._cuda_getDevice,
            "current_stream": torch._C._cuda_getCurrentRawStream,
            "entries": {},
            "entry": self._entry,
        }
        exec(compile(_launch_source(self.types.values()), f"<launch {self.name}>", "exec"), scope)
        launch: Callable[..., None] = scope["launch"]
        return launch

    def variant(self, arguments: Sequence[Any]) -> Variant:
        """The most specialised variant that is right for these arguments."""
        values = dict(zip(self.types, arguments, strict=True))
        for name, declared in self.types.items():
            if declared.startswith("*"):
                values[name] = values[name].data_ptr()
        return self._specialise(values)

    def compile_for(self, capability: int = 90, wide: bool = False) -> CompiledKernel:
        """Compiles the variant in which all pointers and integers are aligned. Needs no GPU."""
        with _compiling([self]):
            return self._compile(self._aligned(wide), capability)

    def _specialise(self, values: dict[str, Any]) -> Variant:
        def parameter(declared: str, value: Any) -> Parameter:
            if declared == "constexpr":
                return Parameter(declared, constant=value)
            if declared == "fp64":
                return Parameter(declared)
            if declared == "int":
                narrow = -(2**31) <= value < 2**31 and not values.get("WIDE")
                declared = "i32" if narrow else "i64"
            return Parameter(declared, divisible=value % 16 == 0)

        return tuple(parameter(declared, values[name]) for name, declared in self.types.items())

    def _aligned(self, wide: bool = False) -> Variant:
        return self._specialise(dict.fromkeys(self.types, False) | {"WIDE": wide})

    def _compile(self, variant: Variant, capability: int) -> CompiledKernel:
        source = ASTSource(
            self._jit,
            {name: p.type for name, p in zip(self.types, variant, strict=True)},
            {(i,): p.constant for i, p in enumerate(variant) if p.type == "constexpr"},
            {(i,): [["tt.divisibility", 16]] for i, p in enumerate(variant) if p.divisible},
        )
        options = {**_OPTIONS, "num_warps": self.num_warps}
        return triton.compile(source, GPUTarget("cuda", capability, 32), options)

    def _load(self, device: int, variant: Variant, compiled: CompiledKernel) -> None:
        with torch.cuda.device(device):
            compiled._init_handles()
        self._loaded.setdefault((device, variant), compiled)

    def _entry(self, device: int, arguments: Sequence[Any]) -> _Entry:
        for name, argument in zip(self.types, arguments, strict=True):
            if isinstance(argument, torch.Tensor) and not argument.is_cuda:
                raise ValueError(f"{self.name}: {name} is on {argument.device}, not on a GPU")
        variant = self.variant(arguments)
        if (device, variant) not in self._loaded:
            with _compiling([self]):
                self._load(device, variant, self._compile(variant, _capability(device)))
        return _entry_point(self._loaded[device, variant])


def kernel(num_warps: int, **types: str) -> Callable[[Any], Kernel]:
    """Declares a `@triton.jit` function's parameters: "*<dtype>", "int" or "fp64", in order.

    Integers are 32 bits wide unless they do not fit or the constexpr `WIDE` is true.
    """
    return lambda jitted: Kernel(jitted.fn, num_warps, types)


@cache
def start_triton() -> tuple[Future[str], Future[Any]]:
    """Before its first kernel, Triton hashes itself and builds its driver: a second each.

    Both let go of the GIL, so they can run beside tracing. Neither has a lock of its own.
    """
    pool = ThreadPoolExecutor(2)
    started = pool.submit(triton_key), pool.submit(lambda: triton.runtime.driver.active)
    pool.shutdown(wait=False)
    return started


def compile_all(kernels: Iterable[Kernel]) -> None:
    """Compiles and loads, in parallel, the variants that first launches are likely to need.

    Kernels with integer parameters are left to their first launch, which knows the values.
    """
    static = [k for k in kernels if "int" not in k.types.values()]
    if not static:
        return
    device, (hashing, driver) = torch.cuda.current_device(), start_triton()
    capability = _capability(device)
    hashing.result()
    missing = [k for k in static if (device, k._aligned()) not in k._loaded]
    # Triton's passes release the GIL, and ptxas and the C compiler are other processes.
    with _compiling(missing), ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        compiled = pool.map(lambda k: k._compile(k._aligned(), capability), missing)
        driver.result()
        list(pool.map(lambda k, c: k._load(device, k._aligned(), c), missing, compiled))


def _capability(device: int) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def _launch_source(types: Iterable[str]) -> str:
    """A launch function whose key tells apart all that `Kernel.variant` does."""
    arguments, raw, pointers, addresses, key = [], [], [], [], []
    for i, declared in enumerate(types):
        name = f"a{i}"
        arguments.append(name)
        if declared.startswith("*"):
            addresses.append(f"p{i} = {name}.data_ptr()")
            pointers.append(name := f"p{i}")
        elif declared == "int":
            key += [f"{name} & 15 == 0", f"{-(2**31)} <= {name} < {2**31}"]
        elif declared == "constexpr":
            key.append(name)
        raw.append(name)

    def listed(items: Iterable[str]) -> str:
        return "".join(f"{item}, " for item in items)

    if pointers:
        each = listed(f"{pointer} & 15 == 0" for pointer in pointers)
        key.append(f"({' | '.join(pointers)}) & 15 and ({each})")
    return _LAUNCH.format(
        arguments=listed(arguments),
        addresses="; ".join(addresses),
        key=listed(key),
        raw=listed(raw),
    )


def _entry_point(compiled: CompiledKernel) -> _Entry:
    """The C launcher for Triton versions whose convention is known, else its Python wrapper."""
    wrapper, metadata = compiled.run, compiled.metadata
    described = (compiled.packed_metadata, None, None, None)  # no launch metadata and no hooks
    if not (
        metadata.global_scratch_size
        or metadata.profile_scratch_size
        or metadata.instrumentation_mode
    ):
        start = (compiled.function, metadata.launch_cooperative_grid, metadata.launch_pdl)
        scratch = (None, None)
        if triton.__version__.startswith("3.6."):
            return wrapper.launch, (*start, *scratch, *described), False
        if triton.__version__.startswith("3.9."):
            signature = (wrapper.arg_annotations, wrapper.kernel_signature)
            return wrapper.launch, (*start, *described, *scratch, *signature), True
    return wrapper, (compiled.function, *described), False


@cache
def _jitted(fn: Callable[..., Any]) -> JITFunction:
    return JITFunction(fn)


@contextmanager
def _compiling(kernels: Sequence[Kernel]) -> Iterator[None]:
    """Undoes TRITON_INTERPRET for a while: what was decorated under it cannot be compiled."""
    with LANGUAGE_LOCK, ExitStack() as undo:
        if triton.knobs.runtime.interpret:
            undo.enter_context(triton.knobs.runtime.scope())
            triton.knobs.runtime.interpret = False
        libraries = ("triton.language", "irsched.runtime.prelude")
        scopes = [vars(m) for name, m in sys.modules.copy().items() if name.startswith(libraries)]
        scopes += {id(k.fn.__globals__): k.fn.__globals__ for k in kernels}.values()
        for scope in scopes:
            for name, value in scope.copy().items():
                if isinstance(value, InterpretedFunction):
                    scope[name] = _jitted(value.fn)
                    undo.callback(scope.__setitem__, name, value)
        yield
