"""Makes one transfer of the reads from one tensor. Torch traces `.tolist()` as a read for each."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from irsched.dialects.graph import GraphOp, users_of
from irsched.dialects.ops import ItemOp
from irsched.dialects.step import Step, version_of
from irsched.dialects.types import layout_of
from irsched.passes.editor import GraphPass, arrange


@dataclass(frozen=True)
class MergeReads(GraphPass):
    """Read all the numbers that the host needs from a tensor at once."""

    name = "merge-reads"

    def run(self, graph: GraphOp) -> None:
        order: dict[Step, Step] = {step: step for step in graph.steps}
        late, alike = graph.late_binders(), defaultdict[object, list[Step]](list)
        for step in order:
            if isinstance(step, ItemOp) and len(set(map(version_of, step.values))) == 1:
                layouts = list(map(layout_of, step.values))
                # With the same edges, each read could have stood where the first does.
                if all(layout.symbols.isdisjoint(late) for layout in layouts):
                    key = (version_of(step.values[0]), layouts[0].dtype, frozenset(step.after))
                    alike[key].append(step)
        for reads in (reads for reads in alike.values() if len(reads) > 1):
            old = [value for read in reads for value in read.fresh]
            merged = ItemOp.of(
                [value for read in reads for value in read.values],
                returns=[value.type for value in old],
                after=reads[0].after,
                location=reads[0].location,
            )
            graph.add(merged).set_label(reads[0].label)
            for before, after in zip(old, merged.fresh, strict=True):
                before.replace_all_uses_with(after)
            for read in reads:
                read.token.replace_all_uses_with(merged.token)
            for user in users_of(merged.token):
                user.set_after(user.after)
            order[reads[0]] = merged
            for read in reads[1:]:
                del order[read]
        arrange(graph, order.values())
