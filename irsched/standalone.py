"""Runs IR text on local ranks, with inputs that are given as text or made up."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _register_process_group, _unregister_process_group
from xdsl.ir import SSAValue

from irsched.dialects.errors import IRError
from irsched.dialects.graph import GraphOp
from irsched.dialects.index import Atom, Index, evaluate
from irsched.dialects.types import IntType, integers_in, is_tensor, layout_of
from irsched.lowering import lower
from irsched.runtime.evaluator import torch_dtype
from irsched.runtime.ranks import RankError, run_on_local_ranks
from irsched.runtime.tensors import conform

MAX_PRINTED = 64  # elements; a larger tensor is summarised


@dataclass(frozen=True)
class Job:
    texts: list[str]  # for each rank
    groups: dict[str, tuple[int, ...]]  # the members of each
    inputs: list[dict[str, str]]  # for each rank: JSON, or the path of a saved tensor
    sizes: dict[str, int]
    passes: str
    device: str
    seed: int


def _decoded(value: SSAValue, text: str) -> Any:
    try:
        given = torch.load(text, weights_only=True) if text.endswith(".pt") else json.loads(text)
        if not is_tensor(value):
            return given
        return torch.as_tensor(given, dtype=torch_dtype(layout_of(value).dtype))
    except Exception as error:  # a damaged file can make the unpickler raise anything
        reason = (str(error).strip() or "it is empty").splitlines()[0]
        raise IRError(f"cannot read the input {value.name_hint} from {text}: {reason}") from None


def _inputs(graph: GraphOp, job: Job, rank: int) -> list[Any]:
    texts = job.inputs[rank]
    given = {x: _decoded(x, texts[x.name_hint]) for x in graph.inputs if x.name_hint in texts}
    symbols: dict[Atom, int] = {}
    for symbol, (value, position) in graph.binders().items():
        found = given.get(value)  # type: ignore[call-overload]
        numbers = (*found.shape, *found.stride()) if isinstance(found, Tensor) else (found,)
        known = numbers[position] if position < len(numbers) else None
        default = job.sizes.get(symbol.name, graph.estimate(symbol.index))
        symbols[symbol] = known if isinstance(known, int) else default

    def numbers_of(indices: tuple[Index, ...]) -> tuple[int, ...]:
        return tuple(evaluate(index, symbols.__getitem__) for index in indices)

    chance, inputs = torch.Generator().manual_seed(job.seed * 1000 + rank), []
    for value in graph.inputs:
        if not is_tensor(value):
            default_number = (
                numbers_of(integers_in(value.type))[0] if isinstance(value.type, IntType) else 1.0
            )
            inputs.append(given.get(value, default_number))
            continue
        layout = layout_of(value)
        shape, dtype = numbers_of(layout.shape), torch_dtype(layout.dtype)
        random = torch.randn(shape, generator=chance)
        tensor = given.get(value, (random if dtype.is_floating_point else random > 0).to(dtype))
        tensor = tensor.to(layout.device or job.device)
        inputs.append(
            conform(tensor, shape, numbers_of(layout.strides), tensor.dtype)
            if tensor.shape == shape
            else tensor
        )
    return inputs


def _spelled(value: Any) -> str:
    if not isinstance(value, Tensor):
        return repr(value)
    if value.numel() > MAX_PRINTED:
        return f"{value.dtype}{list(value.shape)} with sum {value.double().sum().item():.6g}"

    def numbers(x: Any) -> str:
        if isinstance(x, list):
            return f"[{', '.join(map(numbers, x))}]"
        return f"{x:.6g}" if isinstance(x, float) else str(x)

    return numbers(value.tolist())


def _name_groups(groups: dict[str, tuple[int, ...]]) -> None:
    made: dict[str, Any] = {name: dist.new_group(list(ranks)) for name, ranks in groups.items()}
    for name, group in made.items():
        if dist.get_rank() in groups[name]:
            _unregister_process_group(name)  # type: ignore[arg-type, unused-ignore]
            _register_process_group(name, group)  # type: ignore[arg-type, unused-ignore]


def _run_rank(job: Job) -> list[str]:
    rank = dist.get_rank() if job.groups or len(job.texts) > 1 else 0
    _name_groups(job.groups)
    program = lower(job.texts[rank], passes=job.passes)
    inputs = _inputs(program.graph, job, rank)
    results = program(*inputs)
    count = len(program.graph.terminator.arguments.values)
    lines = [
        f"result {n} = {_spelled(x)}"
        for n, x in enumerate([results] if count == 1 else results or ())
    ]
    return lines + [f"%{x.name_hint} = {_spelled(inputs[x.index])}" for x in program.graph.writable]


def run_job(job: Job, timeout_s: float) -> list[list[str]]:
    """The lines that describe what each rank computed. Raises `IRError` if one fails."""
    try:
        if len(job.texts) == 1 and not job.groups:
            return [_run_rank(job)]
        return run_on_local_ranks(
            _run_rank, len(job.texts), job, device=job.device, timeout_s=timeout_s
        )
    except IRError:
        raise
    except RankError as error:
        raise IRError(f"rank {error.rank}: {error.summary}") from None
    except Exception as error:  # from whichever operator the program called
        raise IRError(str(error).strip().partition("\n")[0]) from None
