"""Runs a program eagerly and refuses it unless it has exactly one right answer.

Two things could make a correct compiler disagree with eager. One is a race that eager itself does
not define, such as an operator writing what it also reads elsewhere. The other is rounding. Inputs
are small whole numbers, so most floats are exact in any order of evaluation; those that are not are
tracked, kept small, and kept away from comparisons and casts.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from . import custom_ops, groups  # noqa: F401
from .program import Call, Program

MAX_ELEMENTS = 2**23
# Well below where whole numbers start to round, which leaves room for partial sums.
MAX_EXACT = {torch.float32: 2**14, torch.bfloat16: 2**7}
MAX_ROUNDED = 16
MAX_ROUNDED_TERMS = 256

ROUNDING = {"_softmax", "div", "mean", "rsqrt", "sigmoid", "tanh"}
SUMMING = {"addmm", "bmm", "cumsum", "dot", "mm", "mv", "sum"}
SUMMING |= {"index_add", "index_put", "scatter_add", "scatter_reduce"}
# These keep their input's strides, so they write through its overlaps.
VIEW_SCATTERS = {"as_strided_scatter", "diagonal_scatter", "select_scatter", "slice_scatter"}

# Collectives as if every rank held the same data, so that judging needs no process group. A
# group's name is its size.
STAND_INS = {
    "all_reduce": lambda x, ranks: x * ranks,
    "all_gather_into_tensor": lambda x, ranks: torch.cat([x] * ranks),
    "reduce_scatter_tensor": lambda x, ranks: x[: len(x) // ranks] * ranks,
    "all_to_all_single": lambda x, ranks: x.clone(),
    "broadcast": lambda x, ranks: x.clone(),
}
DIST_STAND_IN = SimpleNamespace(
    ReduceOp=torch.distributed.ReduceOp,
    all_reduce=lambda x, op, group: x.mul_(group.size),
    all_gather_into_tensor=lambda out, x, group: fill(out, torch.cat([x] * group.size)),
    reduce_scatter_tensor=lambda out, x, group: fill(out, x[: len(x) // group.size] * group.size),
    all_to_all_single=lambda out, x, group: fill(out, x),
)


class Refused(Exception):
    """The statement or program is not fit to test with."""


def require(condition: bool, reason: str) -> None:
    if not condition:
        raise Refused(reason)


@contextmanager
def refusing_errors() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, IndexError, ValueError, TypeError) as error:
        raise Refused(str(error)) from error


def fill(out: Tensor, x: Tensor) -> None:
    require(out.shape == x.shape and out.dtype == x.dtype, "buffers do not match")
    require(out.is_contiguous() and x.is_contiguous(), "not sendable")
    out.copy_(x)


def tensors_in(tree: Any) -> list[Tensor]:
    if isinstance(tree, list | tuple):
        return [tensor for branch in tree for tensor in tensors_in(branch)]
    return [tree] if isinstance(tree, Tensor) else []


def storage(tensor: Tensor) -> torch.UntypedStorage:
    return tensor.untyped_storage()


def layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


def footprint(tensor: Tensor) -> Tensor:
    """For each byte of the storage, whether an element of the tensor covers it."""
    width = tensor.element_size()
    covered = tensor.new_zeros(storage(tensor).nbytes(), dtype=torch.bool)
    strides = [stride * width for stride in tensor.stride()]
    offset = tensor.storage_offset() * width
    covered.as_strided((*tensor.shape, width), (*strides, 1), offset).fill_(True)
    return covered


def overlaps_itself(tensor: Tensor) -> bool:
    return not tensor.is_contiguous() and int(footprint(tensor).count_nonzero()) < tensor.nbytes


def overlap(a: Tensor, b: Tensor) -> bool:
    return storage(a) is storage(b) and bool((footprint(a) & footprint(b)).any())


def written_by(op: Any, args: tuple[Any, ...]) -> Iterator[Tensor]:
    for parameter, value in zip(op._schema.arguments, args, strict=False):
        if parameter.is_write:
            yield from tensors_in(value)


class Referee(TorchDispatchMode):
    """Judges each ATen operator as it runs."""

    def __init__(self) -> None:
        super().__init__()
        self.effects = 0  # counts writes and collectives
        self.rounded: set[torch.UntypedStorage] = set()
        # For the storage of each future, the storages that its collective is still using.
        self.in_flight: dict[torch.UntypedStorage, set[torch.UntypedStorage]] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__.removesuffix("_")
        if name == "wait_tensor":
            del self.in_flight[storage(args[0])]
            return args[0]
        operands, written = tensors_in(args), list(written_by(op, args))
        self.check_races(op, name, operands, written)
        collective = op.namespace == "_c10d_functional"
        self.effects += collective or bool(written)
        if name == "as_strided_scatter":
            require(not overlaps_itself(args[0].as_strided(*args[2:])), "writes an address twice")
        if collective:
            result = self.start(name, args, in_place=bool(written))
            name = "mean" if any(arg == "avg" for arg in args[1:]) else name
        else:
            result = op(*args, **(kwargs or {}))
        for tensor in written or tensors_in(result):
            require(0 < tensor.numel() <= MAX_ELEMENTS and tensor.dim() <= 5, "unwieldy shape")
            if not op.is_view:
                self.check_rounding(name, operands, tensor)
        return result

    def start(self, name: str, args: tuple[Any, ...], in_place: bool) -> Any:
        sent, ranks, futures = args[0], int(args[-1]), []
        if name == "all_to_all_single":
            require(sum(args[1]) == sum(args[2]) == len(sent), "splits do not add up")
        for tensor in tensors_in(sent):
            require(tensor.is_contiguous() and tensor.dtype != torch.bool, "not sendable")
            require("scatter" not in name or len(tensor) % ranks == 0, "rows do not divide")
            future = STAND_INS[name.removesuffix("_coalesced")](tensor, ranks)
            futures.append(tensor.copy_(future) if in_place else future)
            require(storage(futures[-1]) not in self.in_flight, "two futures share a storage")
            self.in_flight[storage(futures[-1])] = {storage(tensor)}
        # Gloo fills every output of a coalesced reduce_scatter again at each of its waits.
        for future in futures if "scatter" in name else ():
            self.in_flight[storage(future)].update(map(storage, futures))
        return futures if isinstance(sent, list) else futures[0]

    def check_races(self, op: Any, name: str, operands: list[Tensor], written: list[Tensor]):
        require(all(storage(t) not in self.in_flight for t in operands), "used before its wait")
        require(name not in VIEW_SCATTERS or not overlaps_itself(operands[0]), "overlapping input")
        elementwise = torch.Tag.pointwise in op.tags or name == "copy"
        # Written operands come first in every schema.
        for position, target in enumerate(written):
            in_use = any(storage(target) in used for used in self.in_flight.values())
            require(not in_use, "written while being sent")
            require(not overlaps_itself(target), "writes an address twice")
            for other in operands[position + 1 :]:
                same_index = elementwise and layout(other) == layout(target)
                require(same_index or not overlap(target, other), "writes what it reads")

    def check_rounding(self, name: str, operands: list[Tensor], result: Tensor) -> None:
        rounded = [t for t in operands if storage(t) in self.rounded]
        limit = MAX_EXACT.get(result.dtype)
        if rounded or name in ROUNDING:
            require(result.dtype == torch.float32, "would amplify rounding")
            few_terms = all(t.numel() <= MAX_ROUNDED_TERMS for t in rounded)
            require(few_terms or name not in SUMMING, "would accumulate rounding")
            self.rounded.add(storage(result))
            limit = MAX_ROUNDED
        require(limit is None or float(result.abs().max()) <= limit, "too large to be accurate")


class Rehearsal:
    """A run of a program on the CPU, under the referee. `scope` holds its variables."""

    def __init__(self, program: Program, call: Call, ranks: int) -> None:
        self.referee = Referee()
        scope = {
            "torch": torch,
            "device": "cpu",
            "seeded": lambda seed: torch.Generator().manual_seed(seed),
            "seed": call.seed,
            "size": call.size,
            "c10d": torch.ops._c10d_functional,
            "dist": DIST_STAND_IN,
            "rank": 0,
        }
        for group, partition in groups.partitions(ranks).items():
            size = len(partition[0])
            scope[group] = SimpleNamespace(size=size, group_name=str(size))
        with refusing_errors():
            exec("\n".join(program.setup), scope)
        self.run(scope, *program.statements, *program.outputs)

    def run(self, scope: dict[str, Any], *lines: str) -> None:
        with refusing_errors(), self.referee:
            exec("\n".join(lines), scope)
        self.scope = scope


def accepts(program: Program, ranks: int) -> bool:
    try:
        return not any(Rehearsal(program, call, ranks).referee.in_flight for call in program.calls)
    except Refused:
        return False
