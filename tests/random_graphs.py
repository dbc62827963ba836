"""Random graphs of calls and collectives with given costs, for testing the scheduler."""

import random

from xdsl.dialects.builtin import IntegerAttr
from xdsl.ir import Block, Region

from irsched.dialects.arguments import Mut
from irsched.dialects.collectives import AllGatherOp, WaitOp
from irsched.dialects.dtypes import U8
from irsched.dialects.graph import GraphOp, ReturnOp
from irsched.dialects.layout import Layout
from irsched.dialects.ops import CallOp
from irsched.dialects.types import TensorType, layout_of


def random_graph(seed, steps, reach=4):
    """Each step reads up to two of the last `reach` values, and gathers may read the input."""
    chance, graph = random.Random(seed), GraphOp.of("random", Region(Block()))
    values = [graph.block.insert_arg(TensorType(Layout.contiguous(U8, [1000])), 0)]
    chain = []
    while steps > 0:
        cost = {"cost_ns": IntegerAttr(chance.choice([1, 2, 5, 10, 20, 40]) * 10**4, 64)}
        recent = [values[0], *values[-reach:]]
        if steps > 1 and chance.random() < 0.35:
            source = chance.choice(recent)
            out = graph.empty(Layout.contiguous(U8, [layout_of(source).numel * 2]))
            settings = {"group": "0", "ranks": 2}
            start = AllGatherOp.of([Mut(out), source], settings, after=chain[-1:], attributes=cost)
            chain.append(graph.add(start).token)
            values.append(graph.add(WaitOp.of([start.future])).results[0])
            steps -= 2
        else:
            result = TensorType(Layout.contiguous(U8, [chance.choice([500, 1000, 4000])]))
            reads = list(dict.fromkeys(chance.choices(recent, k=chance.randint(1, 2))))
            call = CallOp.of(reads, target="demo.work.default", returns=result, attributes=cost)
            values.append(graph.add(call).results[0])
            steps -= 1
    graph.add(ReturnOp.of([values[-1]]))
    return graph
