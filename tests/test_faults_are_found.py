"""With one safeguard of the compiler switched off, the random programs find a wrong result."""

import pytest

from fuzz.blanks import Setting
from fuzz.generate import generate
from fuzz.trial import ROUTES, Options, Trial
from irsched.dialects import races, verifier
from irsched.frontend.builder import Builder


def first_wrong_result(options):
    for seed in range(300):
        failure = Trial(seed, generate(seed, Setting()), options).run()
        if failure and failure.kind == "differs":
            return seed
    return None


@pytest.fixture
def fresh_plans():
    races.plan.cache_clear()
    yield
    races.plan.cache_clear()


def test_without_the_race_predicate(monkeypatch, fresh_plans):
    monkeypatch.setattr(races, "_hazards", lambda nest: iter(()))
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("IRSCHED_SHUFFLE_PROGRAMS", "1")
    assert first_wrong_result(Options(ROUTES["lower"], "cpu", True)) is not None


def test_without_write_after_read_edges(monkeypatch):
    def without_edges(self, *args, **kwargs):
        step = add_step(self, *args, **kwargs)
        step.set_after(token for token in step.after if set(step.chains) & set(token.owner.chains))
        return step

    add_step = Builder.step
    monkeypatch.setattr(Builder, "step", without_edges)
    monkeypatch.setattr(verifier, "_check_readers_come_first", lambda step, version: None)
    assert first_wrong_result(Options(ROUTES["lower"])) is not None
