"""Models as people have them, built from configs with random weights."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

from against_eager import check, compiler
from programs import compiled_programs, not_interpreted, slow_when_interpreted

SMALL = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
LIBRARY = ("mm", "attention", "convolution", "python")
MASKS = ("cumsum", "index.Tensor")  # with which transformers finds packed sequences


class Loss(nn.Module):
    def __init__(self, model, autocast=False):
        super().__init__()
        self.model, self.autocast = model, autocast

    def forward(self, tokens):
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=self.autocast):
            return self.model(input_ids=tokens, labels=tokens, use_cache=False).loss


def llama(device, **config):
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL | config)).to(device)


def tokens(device, length=9):
    return torch.randint(50, (2, length), device=device)


def other_calls(programs, *allowed):
    calls = {call for program in programs for call in program.report.calls}
    return {call for call in calls if not any(word in call for word in LIBRARY + allowed)}


@pytest.mark.slow
@not_interpreted
def test_llama_trains_on_any_length(mode):
    with compiled_programs() as programs:
        later = [(tokens(mode, 14),), (tokens(mode, 5),)]
        dynamic = compiler(dynamic=None)
        check(Loss(llama(mode)), tokens(mode), then=later, backward=True, compile=dynamic)
    assert len(programs) == 4
    assert not other_calls(programs, *MASKS)


@slow_when_interpreted
def test_llama_generates_with_a_static_cache(mode):
    model, prompt = llama(mode, num_key_value_heads=4).eval(), tokens(mode, 5)
    settings = {"max_new_tokens": 4, "do_sample": False, "cache_implementation": "static"}
    settings |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    want = copy.deepcopy(model).generate(prompt, **settings)
    model.forward = torch.compile(model.forward, backend="irsched")
    with compiled_programs() as programs:
        got = model.generate(prompt, **settings)
    torch.testing.assert_close(got.logits, want.logits, atol=1e-4, rtol=1e-4)
    assert not other_calls(programs)
    assert programs[-1].report.copies == 0


@pytest.mark.slow
@not_interpreted
def test_gpt2_with_autocast_checkpointing_and_dropout(mode):
    config = transformers.GPT2Config(vocab_size=50, n_positions=16, n_embd=32, n_layer=1, n_head=4)
    model = transformers.GPT2LMHeadModel(config).to(mode)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    with compiled_programs() as programs:
        check(
            Loss(model, autocast=True),
            tokens(mode),
            backward=True,
            atol=2e-2,
            rtol=2e-2,
            compile=lambda fn: torch.compile(fn, backend="irsched"),
        )
    assert not other_calls(programs, "dropout", "bernoulli", "philox_state", *MASKS)


@pytest.mark.slow
@not_interpreted
def test_mixtral_trains(mode):
    config = transformers.MixtralConfig(**SMALL, num_local_experts=4, num_experts_per_tok=2)
    model = transformers.MixtralForCausalLM(config).to(mode, torch.bfloat16)
    with compiled_programs() as programs:
        check(
            Loss(model),
            tokens(mode),
            backward=True,
            atol=2e-2,
            rtol=2e-2,
            compile=lambda fn: torch.compile(fn, backend="irsched"),
        )
    # The 16-bit gradient of the routing weights is added up by the library, in 32 bits.
    assert not other_calls(programs, "topk", "sort", "histc", "index_put_", *MASKS)


@pytest.mark.parametrize("name", ["SGD", "AdamW", "RMSprop"])
@pytest.mark.parametrize("foreach", [False, True])
@not_interpreted
def test_a_compiled_optimizer(name, foreach, mode):
    def trained(compile):
        torch.manual_seed(0)
        weights = [torch.randn(n, 3, device=mode, requires_grad=True) for n in (2, 5)]
        extra = {"momentum": 0.9} if name == "SGD" else {}
        optimizer = getattr(torch.optim, name)(weights, lr=0.1, foreach=foreach, **extra)
        step = compile(optimizer.step)
        for _ in range(3):
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            step()
        return weights

    with compiled_programs() as programs:
        got = trained(lambda fn: torch.compile(fn, backend="irsched"))
    torch.testing.assert_close(got, trained(lambda fn: fn))
    assert programs and not other_calls(programs)


@not_interpreted
def test_cond_and_graph_breaks(mode):
    def fn(x, w):
        y = torch.cond(x.sum() > 0, lambda x: (x @ w).sin(), lambda x: x.cos() * w[0], (x,))
        torch._dynamo.graph_break()
        return F.gelu(y) * (2 if y.max() > 0.5 else 3)

    x, w = torch.rand(4, 4, device=mode), torch.randn(4, 4, device=mode, requires_grad=True)
    check(
        fn,
        x,
        w,
        then=[(-x, w)],
        backward=True,
        compile=lambda fn: torch.compile(fn, backend="irsched"),
    )


@not_interpreted
def test_flex_attention(mode):
    def fn(q, k, v):
        return flex_attention(q * 2, k, v, lambda s, b, h, i, j: s + (i - j) * 0.1).tanh()

    with compiled_programs() as programs:
        check(fn, *(torch.randn(1, 2, 16, 16, device=mode) for _ in range(3)), atol=1e-3)
    assert "flex_attention runs unfused" in programs[0].report.slow[0]


@torch.library.custom_op("serving::add_and_norm", mutates_args={"x", "residual"})
def add_and_norm(x: torch.Tensor, residual: torch.Tensor) -> None:
    x.copy_(F.rms_norm(residual.add_(x), x.shape[-1:]))


@torch.library.custom_op("serving::rotate", mutates_args={"q", "k"})
def rotate(positions: torch.Tensor, q: torch.Tensor, k: torch.Tensor) -> None:
    for x in (q, k):
        x.copy_(x.flip(-1) * positions.cos()[:, None])


@torch.library.custom_op("serving::attend", mutates_args={"cache", "out"})
def attend(
    q: torch.Tensor, k: torch.Tensor, slots: torch.Tensor, cache: torch.Tensor, out: torch.Tensor
) -> None:
    cache[slots] = k
    out.copy_((q @ cache.T).softmax(-1) @ cache)


def test_layers_of_mutating_custom_operators_copy_nothing(mode):
    """As vLLM writes them: on slices of one projection, on a paged cache, and into an `empty`."""

    def layers(x, residual, weights, caches, slots):
        for weight, cache in zip(weights, caches, strict=True):
            add_and_norm(x, residual)
            q, k = (x @ weight).split(8, -1)
            rotate(slots, q, k)
            attend(q, k, slots, cache, x := torch.empty_like(x))
        return F.silu(x) * residual

    shapes = (3, 8), (3, 8), (2, 8, 16), (2, 10, 8)
    args = *(torch.randn(x, device=mode) for x in shapes), torch.tensor([7, 0, 4], device=mode)
    with compiled_programs() as programs:
        check(layers, *args, twice=True)
    assert programs[0].report.copies == 0


@not_interpreted
@pytest.mark.parametrize("kind", [nn.BatchNorm2d, nn.InstanceNorm2d])
@pytest.mark.parametrize("training", [False, True])
def test_a_norm_with_running_statistics(kind, training, mode):
    model = nn.Sequential(nn.Conv2d(2, 3, 1), kind(3, track_running_stats=True), nn.ReLU())
    x = torch.randn(2, 2, 4, 4, device=mode)
    check(model.to(mode).train(training), x, backward=True, twice=True, atol=1e-3)
