"""The key of a graph from Dynamo: all that AOTAutograd and the importer could make use of.

Torch's own key is not enough. It does not see a custom operator's fake or gradient, which inputs
share memory, the ranks of a group, or source lines. Only what is listed here is described, and a
graph with anything else is traced again.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import Enum
from pathlib import Path
from types import EllipsisType, NoneType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, fx
from torch._C._distributed_c10d import _resolve_process_group
from torch._subclasses import FakeTensor

from irsched.cache.keys import Uncacheable, hardware, key_of

_LITERALS = (
    *(NoneType, EllipsisType, bool, int, float, complex, str),
    *(torch.dtype, torch.layout, torch.memory_format, torch.device),
)
_NAMESPACES = re.compile(r"aten|prims|irsched|_?c10d_functional(_autograd)?")
_HIGHER_ORDER = ("autograd_function_apply", "tag_activation_checkpoint", "invoke_subgraph")
_MODULES = re.compile(r"torch(\..*)?|_operator|math|builtins")
_META = ("example_value", "stack_trace", "custom", "recompute", "ac_graph_id")
_VARIABLES = re.compile(r"TORCH_(?!NCCL_|FR_|LOGS|TRACE)")
# These steer what composite operators, such as attention, turn into.
ATTENTION_SWITCHES = [
    *(f"_get_{name}_sdp_enabled" for name in ("flash", "mem_efficient", "math", "cudnn")),
    *("_get_overrideable_sdp_enabled", "_get_sdp_priority_order"),
]
_SWITCHES = """
    _get_cudnn_enabled _get_mkldnn_enabled
    _get_math_sdp_allow_fp16_bf16_reduction _get_cudnn_deterministic
    _get_deterministic_algorithms _get_deterministic_algorithms_warn_only
    _get_deterministic_fill_uninitialized_memory _get_default_device get_default_dtype
    is_grad_enabled is_inference_mode_enabled is_autocast_cache_enabled is_anomaly_enabled
    _is_view_replay_enabled _is_torch_function_enabled
"""


def _require(holds: object, otherwise: object) -> None:
    if not holds:
        raise Uncacheable(otherwise)


def _callee(node: fx.Node) -> str:
    """Only torch's own functions are known by their names."""
    from torch._functorch._aot_autograd.autograd_cache import check_node_safe

    target: Any = node.target
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        _require(_NAMESPACES.fullmatch(str(target).partition(".")[0]), target)
        return str(target)
    if isinstance(target, torch._ops.HigherOrderOperator):
        _require(target.name() in _HIGHER_ORDER, target)
        return str(target.name())
    if target is not torch.autograd.function.FunctionCtx:
        check_node_safe(node)
    _require(_MODULES.fullmatch(target.__module__) and "is_wrapped" not in node.meta, target)
    if code := getattr(target, "__code__", None):  # a patch may have taken torch's name
        _require(code.co_filename.startswith(str(Path(torch.__file__).parent) + os.sep), target)
    return f"{target.__module__}.{target.__name__} {target.__qualname__}"


class _Description:
    def __init__(self) -> None:
        self.strings: set[str] = set()
        self.devices: set[torch.device] = set()

    def value(self, x: Any) -> object:
        if type(x) is str:
            self.strings.add(x)
        if type(x) in _LITERALS or isinstance(x, Enum):
            return x
        if isinstance(x, fx.Node):
            return "node", x.name
        if isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool):
            return "symbolic", str(x.node.expr), x.node.hint
        if isinstance(x, list | tuple):
            return type(x).__name__, *map(self.value, x)
        if isinstance(x, dict):
            return "dict", *map(self.value, x.items())
        if isinstance(x, slice):
            return "slice", self.value((x.start, x.stop, x.step))
        _require(type(x) in (Tensor, torch.nn.Parameter, FakeTensor), type(x))
        _require(x.layout == torch.strided and not (x.is_nested or x.is_quantized), x.layout)
        self.devices.add(x.device)
        flags = x.requires_grad, x.is_leaf, x._is_view(), x.is_conj(), x.is_neg(), x.is_inference()
        geometry = self.value((*x.shape, *x.stride(), x.storage_offset()))
        return type(x).__name__, x.dtype, x.device, geometry, flags

    def graph(self, module: Any) -> Iterator[object]:
        _require(isinstance(module, fx.GraphModule), type(module))
        _require(not module.meta.get("_checkpoint_context_fn"), "a policy for checkpoints")
        for node in module.graph.nodes:
            _require(node.op != "call_module", node.target)
            target = _callee(node) if node.op == "call_function" else node.target
            static = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
            meta = [node.meta.get(name) for name in _META]
            if node.op == "get_attr":
                meta[0] = None
                yield list(self.graph(getattr(module, target)))
            elif target == "torch.autograd.function.FunctionCtx FunctionCtx":
                meta[0] = None
            yield node.name, node.op, target, self.value((node.args, node.kwargs, static, meta))

    def groups(self) -> Iterator[object]:
        for name in sorted(self.strings) if dist.is_initialized() else ():
            with suppress(RuntimeError):
                group = _resolve_process_group(name)  # type: ignore[arg-type, unused-ignore]
                yield name, group.rank(), dist.get_process_group_ranks(group)

    def settings(self) -> Iterator[object]:
        from torch._inductor import config as inductor
        from torch.fx.experimental import _config as shapes

        switches = [*ATTENTION_SWITCHES, *_SWITCHES.split()]
        yield self.value([getattr(torch._C, name)() for name in switches])
        yield sorted((name, os.environ[name]) for name in filter(_VARIABLES.match, os.environ))
        for device in sorted(self.devices, key=str):
            casts = device.type != "meta" and torch.is_autocast_enabled(device.type)
            yield hardware(device), casts and torch.get_autocast_dtype(device.type)
        yield self.value(torch._functorch.config.get_config_copy())
        for config in (torch._dynamo.config, shapes, inductor):
            yield [x for x in config.get_config_copy().items() if isinstance(x[1], int | float)]
        yield torch.compiler.config.cache_key_tag


def _require_plain_tracing(context: Any) -> None:
    config = torch._functorch.config
    unusual = {
        "hooks on saved tensors": torch._C._autograd._top_saved_tensors_default_hooks(True),
        "a mode": torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack(),
        "a transform": torch._C._functorch.peek_interpreter_stack(),
        "forward gradients": torch.autograd.forward_ad._current_level >= 0,
        "DDP's split graphs": context.fakify_first_call or context.ddp_optimizer_ctx,
        "torch's own precompiling": config.bundled_autograd_cache,
        "ranks that partition together": config._sync_decision_cross_ranks,
    }
    for reason, found in unusual.items():
        _require(not found, reason)


def trace_key(module: fx.GraphModule, inputs: Sequence[Any], *more: object) -> str:
    """Raises for a graph that has none."""
    _require_plain_tracing(context := torch._guards.TracingContext.get())
    _require(all(isinstance(x, Tensor | torch.SymInt) for x in inputs), "an input is an object")
    description = _Description()
    parts = [description.value(inputs), *description.graph(module)]
    storages = [x.untyped_storage() for x in inputs if isinstance(x, Tensor)]
    # AOTAutograd would add guards on how they overlap, which an entry does not hold.
    _require(len({x._cdata for x in storages}) == len(storages), "inputs share memory")
    sizes: Any = context.fake_mode and context.fake_mode.shape_env
    facts = [x.expr for x in sizes.guards], sizes.var_to_range, sizes.var_to_hint_override
    return key_of("trace", parts, facts, [*description.groups(), *description.settings()], more)
