"""Training steps of other shapes than those in workloads.py.

python benchmarks/run.py --module other_models sharded_gpt parallel_mlp
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from link import WORLD
from workloads import (
    Compile,
    Job,
    Unshard,
    all_reduce,
    differentiable,
    group_name,
    state,
    training,
    workload,
)

Replicate = differentiable(lambda x, group: x.view_as(x), all_reduce)
Combine = differentiable(all_reduce, lambda grad, group: grad)


@workload
def sharded_gpt(compile: Compile, shrink: int) -> Job:
    """Four GPT-3 2.7B layers, with biases and LayerNorm, and every parameter sharded."""
    dim, seq, batch, heads, group = 2560 // shrink, 1024 // shrink, 6, 20, group_name()
    shapes = {"qkv": (3 * dim, dim), "o": (dim, dim), "up": (4 * dim, dim), "down": (dim, 4 * dim)}
    shapes |= {"norm1": (dim,), "norm2": (dim,)}
    shapes |= {f"{name}_bias": shape[:1] for name, shape in shapes.items()}
    layers = [
        {
            name: state(rows // WORLD, *rest, dtype=torch.float32, scale=dim**-0.5 if rest else 0.5)
            for name, (rows, *rest) in shapes.items()
        }
        for _ in range(4)
    ]

    def loss(x: Tensor) -> Tensor:
        for layer in layers:

            def w(name: str, layer: dict[str, Tensor] = layer) -> list[Tensor]:
                return [Unshard.apply(layer[key], group) for key in (name, f"{name}_bias")]

            h = F.linear(F.layer_norm(x, (dim,), *w("norm1")), *w("qkv"))
            q, k, v = h.view(batch, seq, 3, heads, -1).permute(2, 0, 3, 1, 4)
            h = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + F.linear(h.transpose(1, 2).reshape(-1, dim), *w("o"))
            h = F.linear(F.layer_norm(x, (dim,), *w("norm2")), *w("up"))
            x = x + F.linear(F.gelu(h, approximate="tanh"), *w("down"))
        return x.float().square().mean()

    return training(compile(loss), state(batch * seq, dim), layers)


@workload
def parallel_mlp(compile: Compile, shrink: int) -> Job:
    """Three of Megatron's MLP blocks without sequence parallelism, so each ends in all_reduce."""
    dim, tokens, group = 12288 // shrink, 6000 // shrink, group_name()
    hidden = 4 * dim // WORLD
    shapes = {"up": (hidden, dim), "down": (dim, hidden)}
    layers = [{n: state(*s, scale=s[1] ** -0.5) for n, s in shapes.items()} for _ in range(3)]

    def loss(x: Tensor) -> Tensor:
        for layer in layers:
            h = F.gelu(F.linear(Replicate.apply(F.layer_norm(x, (dim,)), group), layer["up"]))
            x = x + Combine.apply(F.linear(h, layer["down"]), group)
        return x.float().square().mean()

    return training(compile(loss), state(tokens, dim), layers)
