"""Shortens a failing program for as long as it stays well defined and fails in the same way."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from .program import Program, names_bound_by, names_in


def shorter(program: Program) -> Iterator[Program]:
    """Programs that lack one thing, those that are likely to lose the most first."""
    if len(program.calls) > 1:
        yield replace(program, calls=program.calls[:1])
    for position, line in reversed(list(enumerate(program.statements))):
        candidate = program.without_statement(position)
        yield candidate
        # A wrong value may have been visible only through the statement that is gone.
        bound = {name for kept in candidate.statements for name in names_bound_by(kept)}
        if unseen := sorted((bound & names_in(line)) - {"size", *candidate.outputs}):
            yield replace(candidate, outputs=(*candidate.outputs, *unseen))
    for position in range(len(program.outputs)):
        yield program.without_output(position)


def reduce(program: Program, still_fails: Callable[[Program], bool]) -> Program:
    while found := next(filter(still_fails, shorter(program)), None):
        program = found
    return program.without_unused_setup()
