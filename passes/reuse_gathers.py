"""Keeps a gathered tensor instead of gathering it again, where memory allows."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from irsched.dialects.collectives import AllGatherOp, Collective
from irsched.dialects.graph import GraphOp, is_returned, overwriter_of, users_of
from irsched.dialects.ops import KernelOp
from irsched.dialects.step import EmptyOp, version_of
from irsched.passes.chain import AGREEMENT_NS, ChainPass, chain_of, is_free, kind_of, rethread
from irsched.passes.editor import Editor
from irsched.passes.estimate_costs import cost_of
from irsched.passes.memory import Footprint, base_peak


def _is_plain_gather(start: Collective) -> bool:
    """Whether it alone fills a buffer of its own, which is then only read."""
    if not (isinstance(start, AllGatherOp) and len(start.written) == 1 and is_free(start)):
        return False
    result = start.finisher.results[0]
    own = isinstance(start.overwritten[0].owner, EmptyOp)
    return own and not (overwriter_of(result) or is_returned(result))


def _repeats(graph: GraphOp, chain: list[Collective], cap: int) -> dict[int, int]:
    """Maps each gather that can go to the one that stands for it, by their places."""
    footprint = Footprint(graph, graph.steps)
    buffers = {buffer.storage: buffer for buffer in footprint.buffers}
    live, latest, found = footprint.live, dict[object, tuple[int, int]](), dict[int, int]()
    for n, start in enumerate(chain):
        if _is_plain_gather(start):
            buffer, types = buffers[start.overwritten[0]], [x.type for x in start.values]
            key = (kind_of(start), version_of(start.read[0]), buffer.storage.type, *types)
            first, freed = latest.get(key, (n, len(live)))
            gap = range(freed + 1, buffer.users[0])
            if first != n and all(live[place] + buffer.size <= cap for place in gap):
                found[n] = first
                for place in gap:
                    live[place] += buffer.size
            latest[key] = (
                (first, max(freed, buffer.users[-1])) if n in found else (n, buffer.users[-1])
            )
    return found


def _drop(repeats: dict[int, int], graph: GraphOp) -> dict[int, int]:
    chain = chain_of(graph)
    with Editor(graph) as editor:
        for n, first in repeats.items():
            start, wait, kept = chain[n], chain[n].finisher, chain[first].finisher
            readers = users_of(wait.results[0])
            wait.results[0].replace_all_uses_with(kept.results[0])
            editor.remove(wait, [kept.token])
            editor.remove(start, [])
            editor.settle(readers)
            for old in readers:
                # A kernel that read both must take their one buffer once.
                if isinstance(old, KernelOp) and len(set(old.values)) < len(old.values):
                    new = KernelOp.running(old.nests, old.values, old.target, (), old.location)
                    new.set_label(old.label)
                    editor.replace([old], new, near=old)
    rethread(graph, chain_of(graph), graph.steps)
    return repeats


@dataclass(frozen=True)
class ReuseGathers(ChainPass):
    """Keep a gathered tensor for a later gather of the same data."""

    name = "reuse-gathers"

    def rewrite(self, graph: GraphOp, chain: list[Collective]) -> None:
        if sum(isinstance(start, AllGatherOp) for start in chain) > 1:
            # Half of the allowance is left for overlap, which gains more from it.
            peak = base_peak(graph)
            repeats = _repeats(graph, chain, peak + self.allowance(peak) // 2)
            if sum(cost_of(chain[n]) for n in repeats) >= AGREEMENT_NS:
                self.attempt(graph, partial(_drop, repeats))
