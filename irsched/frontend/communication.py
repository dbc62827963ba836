"""Imports torch's functional collectives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import _resolve_process_group
from xdsl.dialects.builtin import IntegerAttr

from irsched.dialects import collectives as irs
from irsched.dialects.arguments import leaves
from irsched.dialects.errors import IRError, place
from irsched.dialects.layout import Layout
from irsched.dialects.ops import CallOp
from irsched.frontend.builder import Ref, Write
from irsched.frontend.importer import Importer, Operation, handles
from irsched.frontend.symbols import Unsupported

_C10D = "_c10d_functional"


def _group(importer: Importer, op: Operation) -> dist.ProcessGroup:
    if not isinstance(name := op.bound()["group_name"], str):
        raise Unsupported("a process group is an input of the graph")
    try:
        return _resolve_process_group(name)  # type: ignore[arg-type, unused-ignore]
    except RuntimeError:
        at = place(importer.builder.location) if importer.builder.location else ""
        raise IRError(f"there is no process group named {name!r}", at) from None


def _stride(group: dist.ProcessGroup) -> int:
    """How far apart its ranks are, which tells the cost model what lies between them."""
    ranks = dist.get_process_group_ranks(group)
    return (max(ranks) - min(ranks)) // max(1, len(ranks) - 1)


def _contiguous(importer: Importer, ref: Ref) -> Ref:
    layout = ref.layout
    if layout.is_contiguous:
        return ref
    return importer.builder.clone(ref, Layout.contiguous(layout.dtype, layout.shape, layout.device))


def _start(
    importer: Importer,
    op: Operation,
    kind: type[irs.Collective],
    outputs: Sequence[Ref],
    inputs: Sequence[Ref] = (),
    **settings: Any,
) -> Any:
    """Starts one collective for each dtype, and gives the outputs as `op` does."""
    builder, group, named = importer.builder, _group(importer, op), op.bound()
    if "reduce_op" in named:
        if named["reduce_op"] not in irs.REDUCE_OPS:
            raise Unsupported(f"it reduces by {named['reduce_op']}")
        settings["op"] = named["reduce_op"]
    settings |= {"group": named["group_name"], "ranks": group.size()}
    if any(ref.layout.dtype.name.startswith("c") for ref in (*outputs, *inputs)):
        raise Unsupported("it communicates complex numbers")
    # NCCL would treat a strided buffer as contiguous, and corrupt its neighbours.
    buffers = [_contiguous(importer, ref) for ref in outputs]
    inputs = [_contiguous(importer, ref) for ref in inputs]
    for n, ref in enumerate(inputs):
        if any(x.storage is ref.storage and not x.layout.apart_from(ref.layout) for x in buffers):
            inputs[n] = builder.clone(ref, ref.layout.packed())
    results = list(outputs)
    for dtype in dict.fromkeys(ref.layout.dtype for ref in buffers):
        members = [n for n, ref in enumerate(buffers) if ref.layout.dtype is dtype]
        operands = [*(Write(buffers[n]) for n in members), *(inputs[n] for n in members if inputs)]
        start = builder.step(kind, operands, settings)
        start.check()
        if (stride := _stride(group)) > 1:
            start.attributes["stride"] = IntegerAttr(stride, 64)
        for n in members:
            results[n] = replace(outputs[n], unwaited=start)
    for output, buffer in zip(outputs, buffers, strict=True):
        if output is not buffer:
            builder.copy(output, buffer)
    return results if isinstance(op.fake, list | tuple) else results[0]


def _new_outputs(importer: Importer, op: Operation) -> list[Ref]:
    if "out" in op.kwargs:
        return [op.kwargs["out"]]
    return [importer.builder.empty(importer.symbols.layout(fake)) for fake in leaves(op.fake)]


def _updated(importer: Importer, op: Operation) -> list[Ref]:
    """The buffers of a collective that works in place: the arguments, or copies of them."""
    given = list(leaves(op.args[0]))
    if op.target._opname.endswith("_"):
        return given
    layouts = map(importer.symbols.layout, leaves(op.fake))
    return [importer.builder.clone(*pair) for pair in zip(given, layouts, strict=True)]


@handles(_C10D, "all_reduce all_reduce_ all_reduce_coalesced all_reduce_coalesced_")
def _all_reduce(importer: Importer, op: Operation) -> Any:
    return _start(importer, op, irs.AllReduceOp, _updated(importer, op))


@handles(_C10D, "broadcast broadcast_")
def _broadcast(importer: Importer, op: Operation) -> Any:
    return _start(importer, op, irs.BroadcastOp, _updated(importer, op), peer=op.bound()["src"])


@handles(
    _C10D, "all_gather_into_tensor all_gather_into_tensor_coalesced all_gather_into_tensor_out"
)
def _all_gather(importer: Importer, op: Operation) -> Any:
    return _start(
        importer, op, irs.AllGatherOp, _new_outputs(importer, op), list(leaves(op.args[0]))
    )


@handles(_C10D, "reduce_scatter_tensor reduce_scatter_tensor_coalesced reduce_scatter_tensor_out")
def _reduce_scatter(importer: Importer, op: Operation) -> Any:
    return _start(
        importer, op, irs.ReduceScatterOp, _new_outputs(importer, op), list(leaves(op.args[0]))
    )


@handles(_C10D, "all_to_all_single")
def _all_to_all(importer: Importer, op: Operation) -> Any:
    splits = {
        f"{side}_splits": op.bound()[f"{side}_split_sizes"] or None for side in ("output", "input")
    }
    return _start(importer, op, irs.AllToAllOp, _new_outputs(importer, op), [op.args[0]], **splits)


@handles(_C10D, "irecv")
def _recv(importer: Importer, op: Operation) -> Any:
    return _start(importer, op, irs.RecvOp, [op.args[0]], peer=op.args[1], tag=op.args[2])


@handles(_C10D, "isend")
def _send(importer: Importer, op: Operation) -> Ref:
    (tensor, peer, tag, name), group = op.args, _group(importer, op)
    settings = {"peer": peer, "tag": tag, "group": name, "ranks": group.size()}
    start = importer.builder.step(irs.SendOp, [_contiguous(importer, tensor)], settings)
    return replace(importer.builder.empty(importer.symbols.layout(op.fake)), unwaited=start)


def _waited(importer: Importer, ref: Ref) -> Ref:
    builder, storage = importer.builder, ref.storage
    if start := ref.unwaited or storage.filler:
        builder.wait_here(start)
    elif storage.input is not None and not storage.arrival:
        # The collective started outside the graph, if there is one.
        target = f"{_C10D}.wait_tensor.default"
        storage.arrival.append(builder.step(CallOp, [ref], target=target, effects=["pinned"]).token)
    return replace(ref, unwaited=None)


@handles(_C10D, "wait_tensor")
def _wait(importer: Importer, op: Operation) -> Ref:
    return _waited(importer, op.args[0])


@handles(_C10D, "wait_tensors")
def _wait_for_each(importer: Importer, op: Operation) -> list[Ref]:
    return [_waited(importer, ref) for ref in op.args[0]]


@handles(_C10D, "_wrap_tensor_autograd")
def _unwrapped(importer: Importer, op: Operation) -> Any:
    return op.args[0]


@handles(_C10D, "*")
@handles("c10d_functional", "*")
@handles("_c10d_functional_autograd", "*")
def _unknown(importer: Importer, op: Operation) -> None:
    raise Unsupported(f"{op.target} is a collective that irsched does not model")
