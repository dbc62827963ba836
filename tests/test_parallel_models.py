"""Torch's own ways to spread a model over ranks, and irsched's."""

import io
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import irsched
from irsched.dialects.types import layout_of
from irsched.passes.chain import chain_of
from programs import compiled_programs, not_interpreted
from ranks import assert_passes
from test_models import llama

CHECKS = {}


def on_every_rank(fn):
    CHECKS[fn.__name__] = fn
    return fn


class Chain(nn.Sequential):
    def forward(self, x):  # Dynamo starts no graph in a forward of torch's own
        return super().forward(x)


def blocks(device):
    torch.manual_seed(0)
    layers = ([nn.LayerNorm(8), nn.Linear(8, 12), nn.GELU(), nn.Linear(12, 8)] for _ in range(2))
    return Chain(*(Chain(*block) for block in layers)).to(device)


def whole(tree):
    return tree_map_only(DTensor, DTensor.full_tensor, tree)


def trains_as_in_eager(spread, device):
    """`spread` takes a model and a function that compiles a module in place."""

    def trained(compile):
        model = spread(blocks(device), compile)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
        torch.manual_seed(dist.get_rank())
        for _ in range(3):
            model(torch.randn(2, 4, 8, device=device)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return whole(model.state_dict())

    with compiled_programs() as programs:
        got = trained(lambda module: module.compile(backend="irsched") or module)
    torch.testing.assert_close(got, trained(lambda module: module))
    assert programs
    return programs


def tensor_parallel(block, mesh):
    up, down = ColwiseParallel(input_layouts=Shard(1)), RowwiseParallel(output_layouts=Shard(1))
    return parallelize_module(block, mesh, {"0": SequenceParallel(), "1": up, "3": down})


@on_every_rank
def stock_ddp(device):
    trains_as_in_eager(lambda model, compile: DistributedDataParallel(compile(model)), device)


@on_every_rank
def tensor_and_sequence_parallel(device):
    mesh = init_device_mesh(device, (2,))

    def spread(model, compile):
        return compile(Chain(*(tensor_parallel(block, mesh) for block in model)))

    assert all(program.report.collectives for program in trains_as_in_eager(spread, device))


@on_every_rank
def fsdp2_with_each_block_compiled(device):
    mesh = init_device_mesh(device, (2,))

    def spread(model, compile):
        for block in model:
            fully_shard(compile(block), mesh=mesh)
        return fully_shard(model, mesh=mesh)

    trains_as_in_eager(spread, device)


@on_every_rank
def fsdp2_around_tensor_parallel(device):
    mesh = init_device_mesh(device, (1, 2), mesh_dim_names=("dp", "tp"))

    def spread(model, compile):
        for block in model:
            fully_shard(compile(tensor_parallel(block, mesh["tp"])), mesh=mesh["dp"])
        return fully_shard(model, mesh=mesh["dp"])

    trains_as_in_eager(spread, device)


@on_every_rank
def sharding_in_the_graph(device):
    def spread(model, compile):
        return compile(irsched.data_parallel(model, shard=True))

    assert all(program.report.collectives for program in trains_as_in_eager(spread, device))


@on_every_rank
def a_result_without_a_gradient_spoils_no_shard(device):
    model = blocks(device)
    irsched.data_parallel(model, init_device_mesh(device, (dist.get_world_size(),)))

    def with_metric(x):
        return (h := model[0](x)).sum(), (model[1](h) * 0).sqrt().sum()

    torch.compile(with_metric, backend="irsched")(torch.randn(2, 8, device=device))[0].backward()
    used, unused = ([whole(x.grad) for x in block.parameters()] for block in model)
    assert all(x.any() and x.isfinite().all() for x in used) and not any(map(torch.any, unused))


def trained_by_steps(model, compile, device, rank):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)

    @compile
    def step(x):
        model(x).float().square().mean().backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        return norm

    torch.manual_seed(rank)
    norms = [whole(step(torch.randn(2, 4, 8, device=device))) for _ in range(3)]
    return norms, whole(model.state_dict())


@on_every_rank
def mixed_precision_follows_fsdp2(device):
    mesh, rank = init_device_mesh(device, (2,)), dist.get_rank()
    dtypes = {"param_dtype": torch.bfloat16, "reduce_dtype": torch.float32}
    peer = fully_shard(blocks(device)[0], mesh=mesh, mp_policy=MixedPrecisionPolicy(**dtypes))
    model = irsched.data_parallel(blocks(device)[0], mesh, shard=True, **dtypes)
    with compiled_programs() as programs:
        got = trained_by_steps(model, irsched.compile_step, device, rank)
    want = trained_by_steps(peer, lambda fn: fn, device, rank)
    torch.testing.assert_close(got, want, atol=2e-3, rtol=2e-2)
    moved = {(x.name, layout_of(x.values[-1]).dtype.bytes) for x in chain_of(programs[0].graph)}
    assert moved == {("irs.all_gather", 2), ("irs.reduce_scatter", 4), ("irs.all_reduce", 4)}


def follows_fsdp2_beside_tensor_parallel(shape, device, whole_step, shard=True):
    mesh = init_device_mesh(device, shape, mesh_dim_names=("dp", "tp"))

    def trained(spread, compile):
        model = blocks(device)
        model = Chain(tensor_parallel(model[0], mesh["tp"]))
        return trained_by_steps(spread(model), compile, device, dist.get_rank() // shape[1])

    def in_the_graph(model):
        irsched.data_parallel(model, mesh["dp"], shard=shard)
        if not whole_step:
            model.compile(backend="irsched", fullgraph=True)
        return model

    with compiled_programs() as programs:
        got = trained(in_the_graph, irsched.compile_step if whole_step else lambda fn: fn)
    want = trained(lambda model: fully_shard(model, mesh=mesh["dp"]), lambda fn: fn)
    torch.testing.assert_close(got, want)
    assert len(programs) == (1 if whole_step else 2) and programs[0].report.collectives


@on_every_rank
def sharding_beside_tensor_parallel(device):
    follows_fsdp2_beside_tensor_parallel((2, 1), device, whole_step=False)


@on_every_rank
def a_step_beside_tensor_parallel(device):
    follows_fsdp2_beside_tensor_parallel((1, 2), device, whole_step=True)


@on_every_rank
def outside_forward_a_weight_is_the_parameter(device):
    class Tied(nn.Linear):
        def project(self, x):
            return x @ self.weight

        def forward(self, x):
            return checkpoint(self.project, super().forward(x), use_reentrant=False)

    def trained(spread, compile):
        with torch.device("meta"):
            model = Tied(4, 4)
        model = spread(model).to_empty(device=device)
        nn.init.constant_(model.weight, 0.3), nn.init.zeros_(model.bias)
        model.bias.requires_grad_(False)
        optimizer = torch.optim.SGD([model.weight], 0.1)
        assert dist.get_rank() or "bias=True" in str(model)  # which must not communicate

        @compile
        def step(x):
            optimizer.zero_grad()
            model(x).square().sum().backward()
            optimizer.step()
            with torch.no_grad():
                model.weight.clamp_(-0.2, 0.2)

        for n in range(3):
            step(torch.arange(8.0, device=device).view(2, 4) / (5 + n))
        return whole([model.weight.detach(), model.weight.grad, model.bias])

    want = trained(lambda model: model, lambda fn: fn)
    for compile in (lambda fn: fn, irsched.compile_step):
        got = trained(lambda model: irsched.data_parallel(model, shard=True), compile)
        torch.testing.assert_close(got, want)


@on_every_rank
def a_mesh_that_is_in_use_is_refused(device):
    model = irsched.data_parallel(blocks(device))
    with pytest.raises(ValueError, match="is a DTensor already"):
        irsched.data_parallel(model)


def llama_losses(spread, compile, device):
    """Fifty steps, of which the second half is run by a new model from a checkpoint."""
    losses, saved = [], None
    chance = torch.Generator().manual_seed(dist.get_rank())
    for _ in range(2):
        model = spread(llama(device, tie_word_embeddings=True))
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        parts = model, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 50)
        for part, state in (
            zip(parts, torch.load(saved, weights_only=False), strict=True) if saved else ()
        ):
            part.load_state_dict(state)

        def step(tokens, model=model, optimizer=optimizer):
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            return loss

        run = compile(step)
        for _ in range(25):
            losses.append(run(torch.randint(10, (2, 8), generator=chance).to(device)).item())
            parts[2].step()
        torch.save([part.state_dict() for part in parts], saved := io.BytesIO())
        saved.seek(0)
    return losses


def a_step_follows(peer, shard, device):
    with compiled_programs() as programs:
        spread = lambda model: irsched.data_parallel(model, shard=shard)  # noqa: E731
        got = llama_losses(spread, irsched.compile_step, device)
    torch.testing.assert_close(got, llama_losses(peer, lambda fn: fn, device), atol=1e-3, rtol=0)
    assert got[-1] < got[0] - 1
    assert len(programs) <= 2 and programs[0].report.collectives


@on_every_rank
def a_replicated_step_follows_ddp(device):
    a_step_follows(DistributedDataParallel, False, device)


@on_every_rank
def a_sharded_step_follows_fsdp2(device):
    mesh = init_device_mesh(device, (2,))
    a_step_follows(lambda model: fully_shard(model, mesh=mesh), True, device)


@on_every_rank
def a_step_with_hidden_collectives_is_refused(device):
    mesh = init_device_mesh(device, (2,))
    for model in DistributedDataParallel(blocks(device)), fully_shard(blocks(device), mesh=mesh):
        step = irsched.compile_step(lambda x, model=model: model(x).sum().backward())
        with pytest.raises(ValueError, match="data_parallel"):
            step(torch.ones(8, device=device))


LONG = re.compile("follows|fsdp2_around|a_step_beside")


def run_check(name, device):
    CHECKS[name](device)


@pytest.mark.xdist_group("parallel_models")
@not_interpreted
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * bool(LONG.search(x))) for x in CHECKS]
)
def test_on_two_ranks(name, mode, request):
    assert_passes(request, run_check, 2, mode)


def run_on_a_square(name, device):
    follows_fsdp2_beside_tensor_parallel((2, 2), device, "step" in name, "sharded" in name)


@pytest.mark.slow
@pytest.mark.xdist_group("parallel_models")
@pytest.mark.parametrize("mode", ["aten"], indirect=True)
@pytest.mark.parametrize("name", ["sharded", "sharded_step", "replicated_step"])
def test_beside_tensor_parallel_on_four_ranks(name, mode, request):
    assert_passes(request, run_on_a_square, 4, mode)
