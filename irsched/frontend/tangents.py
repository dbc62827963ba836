"""Tells a backward graph which results got no gradient, before autograd makes zeros for them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import fx
from torch._dynamo import compiled_autograd
from torch._dynamo.eval_frame import skip_code
from torch._functorch._aot_autograd.descriptors import (
    GradAOTOutput,
    IntermediateBaseAOTOutput,
    PlainAOTOutput,
)

from irsched.cache.traces import Boxed
from irsched.frontend.dynamo_nodes import tensors_of
from irsched.passes.editor import GraphPass
from irsched.passes.unreached import ZeroUnreached

type Place = tuple[str, int] | None  # of what a tangent belongs to

_MISSING = "irsched_missing"  # in the metadata of an autograd node
_current_node: Any = torch._C._current_autograd_node


def _note_missing(gradients: Sequence[Any]) -> None:
    if not torch.compiler.is_compiling() and (node := _current_node()):
        # Overwritten inputs come first, then the results, then the bases of those that are views.
        traced = node._forward_cls.metadata
        places: list[Place] = [None] * traced.num_mutated_inp_runtime_indices
        places += [("result", n) for n in range(traced.num_outputs)]
        places += [("base", n) for n in range(traced.num_intermediate_bases)]
        node.metadata[_MISSING] = {
            x for x, y in zip(places, gradients, strict=False) if x and y is None
        }


skip_code(_note_missing.__code__)  # `backward()` may be called inside a compiled function


def missing_noted(
    run: Callable[..., Any], module: fx.GraphModule, overwritten: Sequence[int]
) -> Callable[..., Any]:
    """`run` stands for this graph from Dynamo, whose `overwritten` inputs get tangents too."""
    outputs: Any = module.graph.output_node().args[0]
    given = enumerate(outputs if isinstance(outputs, list | tuple) else ())
    tracked = [n for n, x in given if x and any(y.grad_fn for y in tensors_of(x))]
    if not tracked or len(tracked) + len(overwritten) < 2:
        return run

    def noted(*args: Any) -> Any:
        results = run(*args)
        if compiled_autograd.compiled_autograd_enabled:  # which may crash on such a hook
            return results
        bases = (x if (x := results[n])._base is None else x._base for n in tracked)
        for node in {x.grad_fn for x in bases}:
            if type(node).__name__ == "CompiledFunctionBackward":
                node.register_prehook(_note_missing)
        return results

    return noted


def _whole(description: Any) -> Any:
    """Of the tensor subclass, if this describes a part of one."""
    return _whole(description.base) if hasattr(description, "base") else description


@dataclass(frozen=True)
class Tangents:
    """Of a backward graph."""

    places: dict[int, Place]  # by input
    gradients: tuple[int, ...]  # among the outputs

    @staticmethod
    def of(module: fx.GraphModule) -> Tangents | None:
        """None unless there are several."""
        bases: dict[object, int] = {}
        places: dict[int, Place] = {}
        for n, node in enumerate(module.graph.find_nodes(op="placeholder")):
            if (source := node.meta.get("desc")) and source.is_tangent():
                places[n], output = None, _whole(source).output
                if isinstance(output, PlainAOTOutput):
                    places[n] = "result", output.idx
                elif isinstance(output, IntermediateBaseAOTOutput):
                    places[n] = "base", bases.setdefault(output, len(bases))
        described = enumerate(module.graph.output_node().meta.get("desc", ()))
        gradients = tuple(n for n, x in described if isinstance(_whole(x), GradAOTOutput))
        return Tangents(places, gradients) if len(set(places.values())) > 1 else None

    def choosing(self, build: Callable[..., Boxed]) -> Boxed:
        """Builds a program, from the passes to put first, for each choice of missing ones."""

        @cache
        def built(missing: tuple[int, ...]) -> Boxed:
            present = tuple(n for n in self.places if n not in missing)
            first: list[GraphPass] = [ZeroUnreached(missing, present, self.gradients)]
            return build(first if missing else [])

        def run(args: list[Any]) -> Any:
            noted = node.metadata.pop(_MISSING, ()) if (node := _current_node()) else ()
            return built(tuple(n for n, place in self.places.items() if place in noted))(args)

        return run
