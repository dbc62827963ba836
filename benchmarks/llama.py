"""Transformers' Llama, with Llama-3.2-1B's sizes and random weights.

python benchmarks/run.py --module llama llama_train llama_sharded
python benchmarks/run.py --module llama llama_decode_1 --with inductor+graphs,irsched+graphs
"""

from __future__ import annotations

import gc
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import irsched
from link import WORLD
from workloads import BF16, Job, workload

TOLERANCE = 0.1  # rounding to bf16 adds up over sixteen layers


def llama(shrink: int) -> Any:
    gc.collect()  # the model that gave the reference would count towards the peak
    config = transformers.LlamaConfig(
        num_hidden_layers=16 if shrink == 1 else 2,
        hidden_size=2048 // min(shrink, 16),
        intermediate_size=8192 // shrink,
        vocab_size=128256 // shrink,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
        attn_implementation="sdpa",
    )
    return transformers.LlamaForCausalLM(config)


def loss_on_a_batch(model: Any, shrink: int) -> Callable[[], Tensor]:
    tokens = torch.randint(model.config.vocab_size, (2, 2048 // shrink))
    return lambda: model(input_ids=tokens, labels=tokens, use_cache=False).loss


def sample(model: Any) -> list[nn.Parameter]:
    first, last = model.model.layers[0], model.model.layers[-1]
    parts = model.lm_head, first.self_attn.v_proj, first.input_layernorm, last.mlp.down_proj
    return [next(part.parameters()) for part in parts]


def checked_later(step: Callable[[], Sequence[Tensor]], **fields: Any) -> Job:
    """The first call takes three steps, so that a compiled and replayed one is checked."""
    skipped = iter(range(2))

    def run() -> Sequence[Tensor]:
        for _ in skipped:
            step()
        return step()

    return Job(run, tolerance=TOLERANCE, **fields)


@workload
def llama_train(compile: Any, shrink: int) -> Job:
    """The forward and backward passes in bf16, on two sequences of 2,048 tokens."""
    model = llama(shrink).to(BF16)
    loss, watched = compile(loss_on_a_batch(model, shrink)), sample(model)

    def step() -> list[Tensor]:
        model.zero_grad()
        (value := loss()).backward()
        return [value, *(weight.grad for weight in watched)]

    return Job(step, tolerance=TOLERANCE)


def decoding(compile: Any, shrink: int, batch: int) -> Job:
    model, length = llama(shrink).to(BF16).eval(), 1024 // shrink
    prompt = torch.randint(model.config.vocab_size, (batch, length // 8))
    cache = transformers.StaticCache(config=model.config, max_cache_len=length)
    token, position = prompt[:, :1].clone(), torch.tensor([prompt.shape[1]])
    torch._dynamo.mark_static_address(token)
    torch._dynamo.mark_static_address(position)
    # Transformers has renamed the cache, and older versions have to be told the position.
    takes = inspect.signature(model.forward).parameters
    given = {"cache" if "cache" in takes else "past_key_values": cache, "use_cache": True}
    with torch.no_grad():
        model(input_ids=prompt, **given)
    given |= {"cache_position": position} if "cache_position" in takes else {}

    @compile
    def decode(token: Tensor) -> Tensor:
        logits = model(input_ids=token, **given).logits
        if "cache_position" in given:
            position.add_(1)
        return logits

    positions = itertools.count(prompt.shape[1])

    @torch.no_grad()
    def step() -> list[Tensor]:
        if next(positions) % length == 0:
            cache.reset()
            position.zero_()
        return [decode(token)]

    return checked_later(step, least_bytes=sum(weight.nbytes for weight in model.parameters()))


@workload
def llama_decode_1(compile: Any, shrink: int) -> Job:
    """One token, with a static cache of 1,024 positions."""
    return decoding(compile, shrink, 1)


@workload
def llama_decode_8(compile: Any, shrink: int) -> Job:
    """The same for eight sequences."""
    return decoding(compile, shrink, 8)


def sharded_training(compile: Any, shrink: int, compiled_loss: bool) -> Job:
    model, whole = llama(shrink), compile.backend == "irsched"
    mesh = init_device_mesh(model.device.type, (WORLD,))
    precision = {"param_dtype": BF16, "reduce_dtype": torch.float32}
    if whole:
        irsched.data_parallel(model, mesh, shard=True, **precision)
    else:
        for block in model.model.layers:
            block.forward = compile(block.forward)
        if compiled_loss:
            model.loss_function = compile(model.loss_function)
        policy = MixedPrecisionPolicy(**precision)
        for part in (*model.model.layers, model):
            # Like data_parallel, it keeps gathered weights, which is its faster setting.
            fully_shard(part, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)
    loss, watched = loss_on_a_batch(model, shrink), sample(model)

    def train() -> Tensor:
        (value := loss()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return value

    run = irsched.compile_step(train, **compile.options) if whole else train
    return checked_later(
        lambda: [run(), *(optimizer.state[weight]["exp_avg"].to_local() for weight in watched)]
    )


@workload
def llama_sharded(compile: Any, shrink: int) -> Job:
    """A step with clipping and AdamW on fp32 shards, computed in bf16.

    For irsched it is `compile_step`. For any other contender it is FSDP2 with each block compiled.
    """
    return sharded_training(compile, shrink, compiled_loss=False)


@workload
def llama_sharded_loss(compile: Any, shrink: int) -> Job:
    """The same, and beside FSDP2 the loss is compiled too."""
    return sharded_training(compile, shrink, compiled_loss=True)
