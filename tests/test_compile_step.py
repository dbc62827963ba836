"""A whole training step as one graph, on one rank."""

import gc
import weakref
from collections import defaultdict, deque

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW, RMSprop, lr_scheduler
from torch.utils.checkpoint import checkpoint

import irsched
from programs import compiled_programs, not_interpreted


def train(compile, make_optimizer, device, body=None, steps=5):
    """Gives the losses and all the state, and then the number of graphs."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 3))
    model[0].bias.requires_grad = False
    optimizer = make_optimizer(model.to(device).parameters())

    def step(x):
        loss = model(x).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    run = compile(body(model, optimizer, step) if body else step)
    with compiled_programs() as programs:
        losses = [run(torch.randn(5, 4, device=device)) for _ in range(steps)]
    grads, saved = [x.grad for x in model.parameters()], optimizer.state_dict()
    return ((losses, grads, model.state_dict(), saved["state"]), saved["param_groups"]), programs


def follows_eager(*args, **kwargs):
    ((got, groups), programs), ((want, wanted_groups), _) = (
        train(compile, *args, **kwargs) for compile in (irsched.compile_step, lambda fn: fn)
    )
    torch.testing.assert_close(got, want, atol=2e-5, rtol=1e-4)
    assert groups == wanted_groups
    return programs


OPTIMIZERS = {
    "sgd": lambda x: SGD(x, 0.1),
    "nesterov": lambda x: SGD(x, 0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    "dampened": lambda x: SGD(x, 0.1, momentum=0.5, dampening=0.2, maximize=True),
    "amsgrad": lambda x: Adam(x, 0.01, weight_decay=0.1, amsgrad=True),
    "fused": lambda x: AdamW(x, 0.01, fused=True),
}


@not_interpreted
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_stock_optimizers_are_in_the_graph(name, mode):
    assert len(follows_eager(OPTIMIZERS[name], mode)) == 1


@not_interpreted
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_fused_update_rounds_once(dtype, mode):
    def trained(compile):
        weight = torch.full((64,), 0.02, dtype=dtype, device=mode, requires_grad=True)
        optimizer = AdamW([weight], 1e-3, amsgrad=True, fused=True)
        step = compile(lambda grad: finish((weight * grad).sum(), optimizer))
        for grad in grads:
            step(grad.clone())
        return weight, optimizer.state[weight]["exp_avg_sq"]

    torch.manual_seed(0)
    grads = (torch.randn(200, 64, device=mode) / 100).to(dtype)
    for got, want in zip(trained(irsched.compile_step), trained(lambda fn: fn), strict=True):
        assert (got - want).float().norm() < 2 * torch.finfo(dtype).eps * want.float().norm()


def test_a_metric_beside_a_graph_break_spoils_no_gradient():
    def body(model, optimizer, step):
        def logged(x):
            loss = model(x).square().mean() + 100
            perplexity, _ = loss.exp(), loss.item()
            return finish(loss, optimizer), perplexity

        return logged

    follows_eager(OPTIMIZERS["sgd"], "cpu", body, steps=3)


def test_a_schedule_needs_no_new_graph(mode):
    def body(model, optimizer, step):
        scheduler = lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=10)
        return lambda x: (step(x), scheduler.step())[0]

    (program,) = follows_eager(AdamW, mode, body)
    assert all("mm" in call for call in program.report.calls if mode != "cuda")


@pytest.mark.parametrize("make_optimizer", [OPTIMIZERS["sgd"], RMSprop])
def test_the_step_may_set_the_rate_itself(make_optimizer):
    def body(model, optimizer, step):
        def halved(x):
            optimizer.param_groups[0]["lr"] *= 0.5
            return step(x)

        return halved

    programs = follows_eager(make_optimizer, "cpu", body)
    assert len(programs) == 1 or make_optimizer is RMSprop


def test_a_rate_is_a_number_to_the_step():
    def body(model, optimizer, step):
        def halved_for_now(x):
            group = optimizer.param_groups[0]
            before = group["lr"]
            group["lr"] *= 0.5
            loss, group["lr"] = step(x), before
            return loss

        return halved_for_now

    assert len(follows_eager(OPTIMIZERS["sgd"], "cpu", body)) == 1


def test_a_rate_may_be_an_argument():
    def trained(compile):
        weight = nn.Parameter(torch.ones(2))
        optimizer = AdamW([weight])

        @compile
        def step(rate):
            optimizer.param_groups[0]["lr"] = rate
            finish(weight.square().sum(), optimizer)

        for n in range(1, 7):
            step(0.1 / n)
        return weight

    with compiled_programs() as programs:
        torch.testing.assert_close(trained(irsched.compile_step), trained(lambda fn: fn))
    assert len(programs) <= 2


def test_gradients_accumulate_between_calls():
    def body(model, optimizer, step):
        calls = []

        def every_other(x):
            model(x).abs().mean().backward()
            if calls:
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)
                calls.clear()
            else:
                calls.append(None)

        return every_other

    follows_eager(Adam, "cpu", body, steps=7)


@not_interpreted
def test_nesterov_leaves_the_gradients_as_eager_does(mode):
    def body(model, optimizer, step):
        return lambda x: (model(x).abs().mean().backward(), optimizer.step())

    for foreach in (None, True):
        options = {"momentum": 0.9, "nesterov": True, "foreach": foreach}
        follows_eager(lambda x, given=options: SGD(x, 0.01, **given), mode, body)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_may_be_listed_twice():
    follows_eager(lambda x: Adam(list(x) * 2, 0.1), "cpu")


def test_another_optimizer_runs_beside_the_graph():
    follows_eager(RMSprop, "cpu")


def test_a_hook_on_gradients_is_refused():
    model = nn.Linear(2, 2)
    model.weight.register_post_accumulate_grad_hook(lambda weight: None)
    with pytest.raises(ValueError, match="Linear handles gradients in hooks"):
        irsched.compile_step(lambda x: model(x).sum().backward())(torch.ones(2))
    assert model.weight.grad is None


HABITS = []


def habit(body):
    HABITS.append(body)
    return body


def finish(loss, optimizer):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


@habit
def a_check_of_the_loss(model, optimizer, step):
    def checked(x):
        loss = model(x).square().mean()
        return finish(loss, optimizer) if loss.isfinite() else loss

    return checked


@habit
def a_masked_gradient(model, optimizer, step):
    model[0].weight.register_hook(lambda grad: grad * (grad > 0))
    return step


@habit
def a_checkpoint_with_dropout(model, optimizer, step):
    layers = nn.Sequential(model[3], nn.Dropout(), nn.Tanh())
    return lambda x: finish(checkpoint(layers, model[0](x), use_reentrant=False).sum(), optimizer)


@habit
def a_wrapped_optimizer(model, optimizer, step):
    stock = optimizer.step
    optimizer.step = lambda: (model[3].weight.grad.zero_(), stock())
    return step


@habit
def two_scheduled_updates(model, optimizer, step):
    scheduler = lr_scheduler.ChainedScheduler([lr_scheduler.StepLR(optimizer, 1, 0.5)])
    return lambda x: [(step(x), scheduler.step(), step(-x), scheduler.step())[2]]


@habit
def a_rate_that_is_logged_and_bounded(model, optimizer, step):
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)

    def logged(x):
        step(x), scheduler.step()
        optimizer.param_groups[0]["lr"] = max(optimizer.param_groups[0]["lr"], 0.02)
        return scheduler.get_last_lr(), len(scheduler.state_dict())

    return logged


@habit
def two_backward_passes_and_a_log(model, optimizer, step):
    critic = SGD(model[3].parameters(), 0.1)

    def both(x):
        made = model[0](x)
        critic.zero_grad()
        logged = (judged := model[3](made.detach()).square().mean()).item()
        finish(judged, critic)
        return logged, finish(model[3](made).square().mean(), optimizer)

    return both


@habit
def a_hook_on_the_accumulator(model, optimizer, step):
    node = torch.autograd.graph.get_gradient_edge(weight := model[3].weight).node
    node.register_hook(lambda *_: (weight.grad.neg_(), None)[1])
    return lambda x: (step(x), node)[0]


@habit
def a_gradient_penalty(model, optimizer, step):
    def penalised(x):
        score = model(x.requires_grad_()).sin().sum()
        (slope,) = torch.autograd.grad(score, x, create_graph=True)
        return finish(score + slope.square().sum(), optimizer)

    return penalised


@habit
def a_running_total(model, optimizer, step):
    total = torch.zeros(())

    def summed(x):
        loss = step(x)
        total.add_(loss)
        return total.detach().clone()

    return summed


@habit
def a_second_pass_to_the_last_layer_alone(model, optimizer, step):
    def distilled(x):
        (hidden := model[0](x).sin()).square().sum().backward()
        model[3](hidden).square().mean().backward(inputs=list(model[3].parameters()))
        optimizer.step()
        optimizer.zero_grad()

    return distilled


@pytest.mark.parametrize("body", HABITS)
def test_habits_that_part_the_graph(body):
    follows_eager(OPTIMIZERS["sgd"], "cpu", body, steps=4)


ENDINGS = {
    "a number": lambda loss, log: loss.item(),
    "a scaled number": lambda loss, log: ((loss / 2).item(), loss.item(), (loss * 3).item()),
    "a write": lambda loss, log: (loss.item(), loss.div_(2)),
    "a list": lambda loss, log: (log.append(loss.detach()), log[-1])[1],
}
ENDINGS["a deque"] = ENDINGS["a list"]


@pytest.mark.parametrize("name", ENDINGS)
def test_logging_after_the_update_leaves_one_graph(name):
    def body(model, optimizer, step):
        log = deque(maxlen=9) if name == "a deque" else []

        def logged(x):
            loss = model(x).square().mean()
            finish(loss, optimizer)
            return ENDINGS[name](loss, log)

        return logged

    programs = follows_eager(OPTIMIZERS["fused"], "cpu", body, steps=12)
    assert "backward" not in [x.graph.sym_name.data for x in programs]
    assert sum("aten.mm" in x.ir for x in programs) == 1 + (name in ("a list", "a deque"))


@pytest.mark.parametrize("retained", [False, True])
def test_a_second_backward_pass_after_a_break_is_as_in_eager(retained):
    def outcome(compile):
        weight = nn.Parameter(torch.ones(2))

        @compile
        def step(again):
            (y := weight.sin()).sum().backward(retain_graph=retained)
            torch._dynamo.graph_break()
            if again:
                y.square().sum().backward()

        step(False), step(False)
        try:
            step(True)
        except RuntimeError as error:
            return "a second time" in str(error)
        return weight.grad.tolist()

    assert outcome(irsched.compile_step) == outcome(lambda fn: fn)


INSIDE = {
    "isinstance": lambda optimizer, *_: isinstance(optimizer, torch.optim.Optimizer),
    "a new group": lambda optimizer, _, extra: optimizer.add_param_group({"params": [extra]}),
    "state cleared": lambda optimizer, *_: optimizer.state.clear(),
    "state replaced": lambda optimizer, *_: setattr(optimizer, "state", defaultdict(dict)),
    "saved": lambda optimizer, *_: repr(optimizer.state_dict()["param_groups"]),
    "loaded": lambda x, *_: x.load_state_dict(x.state_dict() | {"state": {}}),
    "epoch": lambda _, scheduler, extra: (scheduler.step(), scheduler.last_epoch),
}


@pytest.mark.parametrize("name", INSIDE)
def test_the_step_may_handle_its_optimizer(name):
    def trained(compile):
        weight, extra = (nn.Parameter(torch.ones(2)) for _ in range(2))
        optimizer = SGD([weight], 0.1, momentum=0.9)
        scheduler = lr_scheduler.StepLR(optimizer, 100)

        @compile
        def step(now):
            seen = now and INSIDE[name](optimizer, scheduler, extra)
            finish((weight * extra).sum(), optimizer)
            return seen

        return [step(n == 2) for n in range(4)], weight.tolist() + extra.tolist()

    (got, weights), (want, wanted) = trained(irsched.compile_step), trained(lambda fn: fn)
    assert got == want and weights == pytest.approx(wanted)


def test_numbers_may_be_formatted(capsys):
    def printed(compile):
        weight = nn.Parameter(torch.ones(2))
        optimizer = SGD([weight], 0.25)

        @compile
        def step(n):
            loss = weight.square().sum()
            print(f"step {n:03d} ({n}): {loss.item():.3f}")
            finish(loss, optimizer)
            print(f"{n:{n + 1}d}")

        for n in range(5):
            step(n)
        return capsys.readouterr().out

    assert printed(irsched.compile_step) == printed(lambda fn: fn)


def test_a_step_that_is_dropped_frees_its_weights():
    def trained():
        model = nn.Linear(2, 2)
        optimizer = AdamW(model.parameters())
        step = irsched.compile_step(lambda x: finish(model(x).sum(), optimizer))
        for _ in range(3):
            step(torch.ones(2))
        return weakref.ref(model.weight)

    weight = trained()
    gc.collect(), gc.collect()
    assert weight() is None


@pytest.mark.parametrize("where", ["parameter", "optimizer", "mode"])
def test_a_change_after_compiling_takes_effect(where):
    def trained(compile):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
        optimizer, weight = SGD(model.parameters(), 0.1), model[0].weight
        step = compile(lambda x: finish(model(x).sin().sum(), optimizer))
        for n in range(4):
            if n == 2:
                {
                    "parameter": lambda: weight.register_hook(torch.neg),
                    "optimizer": lambda: optimizer.register_step_pre_hook(lambda *_: halve(weight)),
                    "mode": model.eval,
                }[where]()
            step(torch.randn(5, 3))
        return model.state_dict()

    def halve(weight):
        weight.grad /= 2

    torch.testing.assert_close(trained(irsched.compile_step), trained(lambda fn: fn))
