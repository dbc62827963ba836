"""`irsched.lower`: compiles a program ahead of its first call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from irsched.dialects.errors import IRError
from irsched.dialects.irs import graphs_in, parse
from irsched.frontend.arguments import Binding
from irsched.frontend.fx import import_fx
from irsched.frontend.hazards import confused_region_in
from irsched.frontend.importer import Imported
from irsched.frontend.symbols import Unsupported
from irsched.frontend.tracing import Replay, refuse_subclass, trace
from irsched.options import Options
from irsched.program import Program
from irsched.progress import progress
from irsched.runtime.inputs import OverlapCheck, UnfitArguments
from irsched.runtime.interface import Interface
from irsched.versions import Original


def _from_text(text: str, file: str, options: Options) -> Program:
    graphs = graphs_in(parse(text, file))
    if len(graphs) != 1:
        raise IRError(f"expected one irs.graph, found {len(graphs)}", file)
    return Program(Original(Imported(graphs[0], torch.device("cpu"))), options, any_device=True)


def _symbolic_sizes(tensors: Sequence[Tensor]) -> list[Any]:
    return [size for tensor in tensors for size in tensor.shape if not isinstance(size, int)]


def _assert_ranges(inputs: Sequence[Tensor]) -> None:
    """An exported program holds only for the sizes that it was exported for."""
    for size in _symbolic_sizes(inputs):
        limits = size.node.shape_env.bound_sympy(size.node.expr)
        message = f"a size is outside the range {limits} that the program was exported for"
        if limits.lower > 2:  # torch takes every size to be at least 2
            torch.ops.aten._assert_scalar(size >= int(limits.lower), message)
        if limits.upper < 2**62:
            torch.ops.aten._assert_scalar(size <= int(limits.upper), message)


def _traced(
    source: Callable[..., Any], binding: Binding, symbolic: Sequence[Tensor] = ()
) -> tuple[Imported, Callable[..., Any]]:
    function = Replay(source).run if isinstance(source, fx.GraphModule) else source
    shapes, name = [], getattr(source, "__name__", type(source).__name__)

    def flat(*inputs: Tensor) -> list[Any]:
        _assert_ranges(inputs)
        before = tree_leaves(arguments := binding.arguments(inputs))
        results, shape = tree_flatten(function(*arguments))
        if list(map(id, before)) != list(map(id, tree_leaves(arguments))):
            raise IRError(
                f"{name} changes a list or dict that it is given, which a program cannot repeat: "
                "update a tensor in place, or use torch.compile"
            )
        shapes.append(shape)
        return results

    for example in binding.examples:
        refuse_subclass(example)
    module = trace(flat, symbolic or [x.detach() for x in binding.examples], source)
    for node, given in zip(module.graph.find_nodes(op="placeholder"), binding.names, strict=True):
        node.meta["name"] = given
    try:
        if hazard := confused_region_in(module):
            raise Unsupported(hazard)
        imported = import_fx(module, name, functional=False)
    except Unsupported as reason:
        raise IRError(f"cannot lower {name}, because {reason}") from None
    return imported, lambda results: tree_unflatten(results, shapes[0])


@progress("lower")
def lower(source: Any, example_args: Sequence[Any] | None = None, **options: Any) -> Program:
    """Compiles a function, module, FX graph or exported program, or IR text or a path to it.

    The program takes arguments like the examples, which it leaves unchanged.
    """
    settings = Options.of(options)
    if isinstance(source, str):
        return _from_text(source, "<text>", settings)
    if isinstance(source, PathLike):
        return _from_text(Path(source).read_text(encoding="utf-8-sig"), str(source), settings)
    if isinstance(source, torch.export.ExportedProgram):
        return _from_export(source, example_args, settings)
    if not callable(source):
        raise TypeError(f"cannot lower a {type(source).__name__}: pass a function, a graph or IR")
    if not isinstance(example_args, list | tuple):
        raise TypeError("example_args must be a tuple of the arguments of one call")
    return _from_callable(source, tuple(example_args), settings)


def _from_export(exported: Any, example_args: Sequence[Any] | None, options: Options) -> Program:
    args, kwargs = (example_args, {}) if example_args else exported.example_inputs or (None, {})
    if args is None:
        raise TypeError("this exported program has no example inputs: pass example_args")
    module, count = exported.module(check_guards=False), len(args)

    def forward(*given: Any) -> Any:
        return module(*given[:count], **dict(zip(kwargs, given[count:], strict=True)))

    fakes = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    tensors = [fake for fake in fakes if isinstance(fake, Tensor)]
    sizes = _symbolic_sizes(tensors)
    source, examples = forward if kwargs else module, (*args, *kwargs.values())
    if not sizes:
        return _from_callable(source, examples, options)
    guards, binding = sizes[0].node.shape_env.guards, Binding(source, examples, joins=False)
    known, (imported, unflatten) = len(guards), _traced(source, binding, tensors)
    if guards[known:]:  # what was traced holds only for some of the sizes
        return _from_callable(source, examples, options)
    return Program(Original(imported), options, flatten=binding.inputs, unflatten=unflatten)


def _from_callable(source: Callable[..., Any], args: tuple[Any, ...], options: Options) -> Program:
    binding = Binding(source, args, joins=False)
    imported, unflatten = _traced(source, binding)
    try:
        OverlapCheck(Interface.of(imported.graph))([*binding.examples, *imported.bound])
    except UnfitArguments:
        binding = Binding(source, args, joins=True)
        imported, unflatten = _traced(source, binding)
    return Program(Original(imported), options, flatten=binding.inputs, unflatten=unflatten)
