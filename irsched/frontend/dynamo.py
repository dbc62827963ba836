"""The torch.compile backend."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.descriptors import PlainAOTInput, PlainAOTOutput
from torch._functorch._aot_autograd.schemas import OutputType
from torch._subclasses.functional_tensor import FunctionalTensorMode

from irsched.cache.traces import Boxed, Compiled, cached_tracing
from irsched.frontend.autocast import autocast_noted, with_backward_outside
from irsched.frontend.decompositions import decompositions
from irsched.frontend.dynamo_nodes import differentiably_overwritten
from irsched.frontend.fx import import_fx
from irsched.frontend.guards import add_guards, integers_fit
from irsched.frontend.hazards import hazard_in
from irsched.frontend.masks import simplify_masks
from irsched.frontend.partition import partition
from irsched.frontend.repairs import (
    draw_into_new_tensors,
    hide_collectives_from_autograd,
    keep_strides_through_writes,
    overwritten_views_located,
    part_aliased_lists,
)
from irsched.frontend.shared_inputs import merges_noticed, placement_check
from irsched.frontend.symbols import Unsupported
from irsched.frontend.tangents import Tangents, missing_noted
from irsched.options import Options
from irsched.passes.editor import GraphPass
from irsched.passes.pipeline import collector_paused
from irsched.program import Program
from irsched.progress import progress
from irsched.runtime.inputs import Restride, UnfitArguments
from irsched.runtime.kernel import start_triton
from irsched.versions import Original

# What AOTAutograd says of a graph that it cannot trace, and what that means.
_REFUSALS = {
    "mutation on a view chain": "it writes through as_strided of a view",
    "views with different dtypes": "it writes to inputs that overlap and differ in dtype",
    "non-differentiable view input": "it writes to inputs that overlap, and one is detached",
    "Encountered a set_ on a graph input": "it writes to a tensor and assigns to its .data",
    "frozen storage": "it writes to a tensor and assigns to its .data",
    "ANY output aliasing": "it takes a tensor subclass and returns several views of one tensor",
    "no fake impl or Meta kernel": "torch cannot trace one of its operators",
}


def _warn(reason: object) -> None:
    warnings.warn(f"irsched leaves a graph to PyTorch, because {reason}", stacklevel=1)


def _user_names(module: fx.GraphModule) -> list[str]:
    """Dynamo spells `self.fc.weight` as `l_self_modules_fc_parameters_weight_`."""
    noise = re.compile(r"^[lg]_(self_)?|(modules|parameters|buffers)_|_$", re.IGNORECASE)
    return [noise.sub("", node.name) for node in module.graph.find_nodes(op="placeholder")]


def _aliases_of_inputs(module: fx.GraphModule) -> list[int]:
    """The outputs that AOTAutograd replaces with views of inputs, so that nobody reads them."""
    context = torch._guards.TracingContext.try_get()
    if not context or not context.fw_metadata:
        return []
    infos, kinds = context.fw_metadata.output_info, (OutputType.alias_of_input, OutputType.is_input)
    described = enumerate(module.graph.output_node().meta.get("desc", ()))
    plain = {n: x.idx for n, x in described if isinstance(x, PlainAOTOutput)}
    # With tensor subclasses among the outputs, the two lists are numbered differently.
    return [
        n for n, at in plain.items() if len(plain) == len(infos) and infos[at].output_type in kinds
    ]


def _saved_activations() -> Sequence[int]:
    """The inputs of a backward graph that nothing else refers to."""
    context = torch._guards.TracingContext.try_get()
    if not context or not context.fw_metadata:
        return ()
    saved: Sequence[int] = context.fw_metadata.bw_donated_idxs or ()
    # Torch would refuse `retain_graph` for fear that they are overwritten. They never are.
    context.fw_metadata.bw_donated_idxs = []
    return saved


def _build(original: Original, options: Options, first: Sequence[GraphPass] = ()) -> Boxed:
    with progress(original.name):
        program = Program(original, options, first=first)
        checks = [Restride(program.interface)] if original.name == "backward" else []
        return program.boxed(original.device, *checks, for_autograd=original.name == "forward")


def _compile(
    name: str,
    options: Options,
    names: Sequence[str],
    cached: bool,
    module: fx.GraphModule,
    inputs: Sequence[Any],
) -> Boxed:
    for node in module.graph.find_nodes(op="placeholder"):
        if (source := node.meta.get("desc")) and isinstance(source, PlainAOTInput):
            node.meta["name"] = names[source.idx] if source.idx < len(names) else node.name
    if name == "inference":  # `partition` has seen the others
        simplify_masks(module)
    backward = name == "backward"
    released = _saved_activations() if backward else ()
    try:
        aliases = () if backward else _aliases_of_inputs(module)
        imported = import_fx(module, name, functional=True, aliases=aliases)
        imported.graph.release(released)
        tangents = Tangents.of(module) if backward else None
        build: Callable[[], Boxed] = partial(_build, Original(imported, bool(tangents)), options)
        if tangents:
            build = partial(tangents.choosing, build)
    except Unsupported as reason:
        _warn(reason)

        def build() -> Boxed:  # which cannot be pickled, so every start warns
            return lambda args: fx.Interpreter(module).boxed_run(args)

    if cached:
        return Compiled(build, lazy=backward)
    run = build()
    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _traced(
    module: fx.GraphModule, inputs: Sequence[Any], options: Options
) -> tuple[Callable[..., Any], set[int]]:
    """The compiled graph, and the inputs that AOTAutograd merged."""
    names = _user_names(module)
    with (
        # Or checkpointed dropout on a GPU would draw from generators of its own, unlike eager.
        torch._functorch.config.patch(graphsafe_rng_functionalization=False),
        autocast_noted(FunctionalTensorMode),
        overwritten_views_located(),
        merges_noticed(inputs) as merged,
        cached_tracing(module, inputs, options) as cached,
    ):
        return aot_autograd(
            fw_compiler=partial(_compile, "forward", options, names, cached),
            bw_compiler=partial(_compile, "backward", options, names, cached),
            inference_compiler=partial(_compile, "inference", options, names, cached),
            partition_fn=partition,
            decompositions=decompositions(),
            keep_inference_input_mutations=True,
        )(module, inputs), merged


@collector_paused()
def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: dict[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    settings = Options.of(options or {}, mode)
    add_guards(module)
    hide_collectives_from_autograd(module)
    reason = hazard_in(module) if integers_fit(example_inputs) else "an integer is past 64 bits"
    if reason:
        _warn(reason)
        return module.forward
    draw_into_new_tensors(module)
    part_aliased_lists(module)
    keep_strides_through_writes(module)
    if any(isinstance(x, torch.Tensor) and x.is_cuda for x in example_inputs):
        start_triton()
    try:
        with progress("compiling"):
            compiled, merged = with_backward_outside(
                partial(_traced, module, example_inputs, settings)
            )
    except (RuntimeError, AssertionError) as error:
        if not (reasons := [x for words, x in _REFUSALS.items() if words in str(error)]):
            raise
        _warn(reasons[0])
        return module.forward
    overwritten = differentiably_overwritten(module)
    compiled = missing_noted(compiled, module, overwritten)
    fits = placement_check(example_inputs, merged, overwritten)

    def run(*args: Any) -> Any:
        if fits and not fits(args):
            return module(*args)
        try:
            return compiled(*args)
        except UnfitArguments:
            # Dynamo does not guard on how inputs overlap, or on where they start.
            return module(*args)

    return run
