"""Grows a program from a seed, one statement at a time, keeping what the referee accepts."""

import random
from collections.abc import Callable
from dataclasses import replace

import torch

from . import rules
from .blanks import Blanks, Setting
from .program import Call, Program, names_bound_by, names_in
from .referee import Refused, Rehearsal, accepts, require, storage

SMALL_SIZES = (1, 2, 3, 4, 4, 5, 6, 7, 8, 8, 9, 12)
LARGE_SHAPES = (
    (2_000_003,),
    (1024, 1024),
    (1201, 1201),
    (1500, 1031),
    (4099, 256),
    (131072, 8),
    (12, 100_000),
    (30_000, 7, 7),
    (8, 1024, 128),
    (128, 128, 128),
)
# Wherever this number appears in a small dynamic program, it stands for the size that varies.
VARYING_SIZE = 14
GROWTHS = (12, 4, 1, -2)
SECOND_SEED = 10  # clear of the ranks, which add their number to each seed
ATTEMPTS = 6  # per rule, so that rules which seldom fit are not crowded out


def waits(program: Program) -> tuple[str, ...]:
    """A wait for each future that has none."""
    bound = [name for line in program.statements for name in names_bound_by(line)]
    waited = names_in(*(line for line in program.statements if "wait_tensor" in line))
    pending = [name for name in bound if name.startswith("future") and name not in waited]
    return tuple(f"{name.replace('future', 'w')} = c10d.wait_tensor({name})" for name in pending)


def extended(program: Program, *statements: str) -> Program:
    return replace(program, statements=program.statements + statements)


class Generator:
    def __init__(self, rng: random.Random, setting: Setting, size: int | None) -> None:
        self.rng, self.setting = rng, setting
        self.program = Program(calls=(Call(0, size),))
        self.rehearse()

    def rehearse(self) -> None:
        self.rehearsal = Rehearsal(self.program, self.program.calls[0], self.setting.ranks)

    def blanks(self) -> Blanks:
        return Blanks(self.rng, self.setting, self.program, self.rehearsal.scope)

    def attempt(self, change: Callable[[Blanks], Program]) -> None:
        """Runs only the lines that `change` adds, unless a refused one has left its mark."""
        for _ in range(ATTEMPTS):
            blanks, effects = self.blanks(), self.rehearsal.referee.effects
            try:
                program = change(blanks)
                added = program.statements[len(self.program.statements) :]
                self.rehearsal.run(blanks.scope, *added, *program.outputs)
                self.program = program
                return
            except Refused:
                if self.rehearsal.referee.effects != effects:
                    self.rehearse()

    def add_argument(self, shape: tuple[int, ...]) -> None:
        def change(blanks: Blanks) -> Program:
            blanks.argument(shape, self.rng.choice(self.setting.dtypes))
            return blanks.program

        self.attempt(change)

    def add_aliasing_argument(self) -> None:
        def change(blanks: Blanks) -> Program:
            require("detach" not in blanks["view"], "AOTAutograd could not find the common base")
            blanks.parameter(blanks["view"])
            return blanks.program

        self.attempt(change)

    def add_statement(self, table: tuple[str, ...]) -> None:
        rule = self.rng.choice(table)

        def change(blanks: Blanks) -> Program:
            statement = blanks.generalised(blanks.format(rule))
            return extended(blanks.program, statement)

        self.attempt(change)

    def add_outputs(self) -> None:
        """Most values that would be dead, and a few others, which may be inputs or repeats."""

        def change(blanks: Blanks) -> Program:
            read = names_in(*(line.split(" = ")[-1] for line in self.program.statements))
            dead = [name for name in blanks.variables if name[-1].isdigit() and name not in read]
            outputs = [name for name in dead if self.rng.random() < 0.9]
            for _ in range(self.rng.choice([0, 0, 1, 2])):
                outputs.append(blanks.generalised(self.blanks()[self.rng.choice(["x", "view"])]))
            # AOTAutograd mostly fails to return views of arguments that overlap each other.
            if self.setting.dynamo and self.rng.random() < 0.9:
                inputs = [storage(blanks.scope[name]) for name in self.program.parameters]
                for i, output in enumerate(outputs):
                    if sum(s is storage(blanks.evaluate(output)) for s in inputs) > 1:
                        outputs[i] = f"{output}.clone()"
            return replace(self.program, outputs=tuple(outputs))

        self.attempt(change)


def first_shape(rng: random.Random, setting: Setting) -> tuple[int, ...]:
    if setting.large:
        return rng.choice(LARGE_SHAPES)
    shape = rng.choices(SMALL_SIZES, k=rng.choice([1, 2, 2, 2, 2, 3, 3]))
    if setting.dynamic:
        shape[rng.randrange(len(shape))] = VARYING_SIZE
    if len(shape) > 1 and rng.random() < 0.35:
        shape[-2:] = [max(shape[-2:])] * 2
    return tuple(shape)


def weights_for(setting: Setting) -> dict[tuple[str, ...], float]:
    if setting.ranks == 1:
        return rules.WEIGHTS | {rules.DTYPE_VIEWS: 0.7}
    in_place = rules.BLOCKING_COLLECTIVES if setting.dynamo else rules.IN_PLACE_COLLECTIVES
    return rules.WEIGHTS | {rules.COLLECTIVES: 7, in_place: 3}


def with_second_call(program: Program, ranks: int) -> Program:
    """Adds a call of another size, or failing that on other data, or else on the same data."""
    first = program.calls[0]
    sizes = [first.size + growth for growth in GROWTHS] if first.size else []
    candidates = (Call(SECOND_SEED, size) for size in (*sizes, first.size))
    second = next((c for c in candidates if accepts(replace(program, calls=(c,)), ranks)), first)
    return replace(program, calls=(first, second))


def generate(seed: int, setting: Setting) -> Program:
    rng = random.Random(seed)
    shape = first_shape(rng, setting)
    generator = Generator(rng, setting, max(shape) if setting.dynamic else None)
    for _ in range(rng.choice([1, 1, 2])):
        generator.add_argument(shape)
    for _ in range(rng.choice([0, 0, 0, 1, 1, 2])):
        generator.add_aliasing_argument()
    if setting.dynamic:
        generator.program = extended(
            generator.program, f"size = a.shape[{shape.index(max(shape))}]"
        )

    weights = weights_for(setting)
    length = rng.randint(3, 15)
    while len(generator.program.statements) < length:
        if (pending := waits(generator.program)) and rng.random() < 0.3:
            generator.add_statement(pending)
        else:
            generator.add_statement(*rng.choices(list(weights), list(weights.values())))
    if setting.ranks > 1 and not names_in(*generator.program.statements) & {"c10d", "dist"}:
        generator.add_statement(rules.COLLECTIVES)
    while pending := waits(generator.program):
        generator.add_statement(pending)
    generator.add_outputs()
    return with_second_call(generator.program.without_unused_setup(), setting.ranks)


def with_weights(program: Program, seed: int) -> Program:
    """Most float32 arguments are multiplied by ones that need a gradient. The rest are buffers."""
    values = Rehearsal(Program(program.setup), program.calls[0], 1).scope
    floats = [x for x in program.parameters if getattr(values[x], "dtype", None) is torch.float32]
    chosen = floats[:1] + [x for x in floats[1:] if random.Random(f"{seed}{x}").random() < 0.5]
    setup = (f"weight_{x} = torch.ones_like({x}).requires_grad_()" for x in chosen)
    products = (f"{x} = {x} * weight_{x}" for x in chosen)
    return replace(
        program, setup=(*program.setup, *setup), statements=(*products, *program.statements)
    )
