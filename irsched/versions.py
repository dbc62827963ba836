"""A graph before the passes and after them, in forms that the cache can keep.

Both are kept as text, which is slow to parse. A warm start needs no graph, so it parses none.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from xdsl.dialects.builtin import UnknownLoc

from irsched.backend.emit import Module, emit
from irsched.cache.keys import Uncacheable, program_key
from irsched.cache.store import Store, optional
from irsched.dialects.errors import place
from irsched.dialects.graph import GraphOp
from irsched.dialects.irs import graphs_in, parse, to_text
from irsched.dialects.verifier import verify
from irsched.frontend.importer import Imported
from irsched.passes.chain import chain_of, rewrites_of
from irsched.passes.editor import GraphPass
from irsched.passes.pipeline import collector_paused
from irsched.passes.report import Report, report_on
from irsched.progress import progress
from irsched.runtime.interface import Interface

_KEPT = "<kept>"


@collector_paused()
def _parsed(text: str) -> GraphOp:
    (graph,) = graphs_in(parse(text, _KEPT))
    for op in graph.walk():
        if place(op.location).startswith(_KEPT):
            op.location = UnknownLoc()
    return graph


class Version:
    """A graph that has been through the passes, and what there is to say about it."""

    def __init__(self, graph: GraphOp, stages: Sequence[GraphPass]) -> None:
        for n, stage in enumerate(stages, 1):
            with progress(f"pass {n} of {len(stages)}: {stage.name}"):
                stage.run(graph)
        verify(graph)
        self.graph, self.interface = graph, Interface.of(graph)

    def __getstate__(self) -> dict[str, Any]:
        return {"ir": self.ir, "module": self.module, "interface": self.interface}

    @cached_property
    def graph(self) -> GraphOp:
        return _parsed(self.ir)

    @cached_property
    def ir(self) -> str:
        return to_text(self.graph)

    @cached_property
    def module(self) -> Module:
        return emit(self.graph)

    @cached_property
    def report(self) -> Report:
        return report_on(self.graph)


class Original:
    """A graph as it was imported."""

    def __init__(self, imported: Imported, reused: bool = False) -> None:
        graph = imported.graph
        self.name, self.device, self.bound = graph.sym_name.data, imported.device, imported.bound
        self.hidden_outputs, self.offsets = imported.hidden_outputs, imported.offsets
        self.communicates, self.rewrites = bool(chain_of(graph)), rewrites_of(graph)
        self._graph: GraphOp | None = graph  # until the passes take it
        # For a key, or for another version, such as one that leaves the collectives as written.
        self._text = to_text(graph) if reused or self.communicates or Store.configured() else ""

    def __getstate__(self) -> dict[str, Any]:
        if self.bound or not self._text:
            raise Uncacheable("it refers to objects of this process")
        return vars(self) | {"_graph": None}

    @collector_paused()
    def compile(self, stages: Sequence[GraphPass]) -> Version:
        graph, self._graph = self._graph, None
        key = version = None
        if self._text and (store := Store.configured()):
            with optional("look for a program"):
                version = store.get(key := program_key(self._text, stages, self.device))
        if version is None:
            version = Version(graph or _parsed(self._text), stages)
            if key and store:
                store.put(key, version)
        return version
