"""Changes an object's attributes for the length of a call, in ways that Dynamo can trace."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

STANDS_FOR_NUMBER = "irsched_stands_for_number"  # an attribute of such a tensor


@contextmanager
def replaced(owner: object, **attributes: Any) -> Iterator[None]:
    before = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(owner)[name]
        vars(owner).update(before)


def _announced(name: str) -> property:
    notice, own = f"before_{name}", f"own_{name}"

    def read(owner: object) -> Any:
        getattr(owner, notice)()
        return getattr(owner, own)

    def write(owner: object, value: Any) -> None:
        getattr(owner, notice)()
        setattr(owner, own, value)

    return property(read, write)


@cache
def _announcing(kind: type, *names: str) -> type:
    return type(kind.__name__, (kind,), {name: _announced(name) for name in names})


def is_watched(owner: object, name: str) -> bool:
    return f"before_{name}" in vars(owner)


@contextmanager
def watched(owner: Any, **notices: Callable[[], None]) -> Iterator[None]:
    """Calls each function before the attribute of its name is read or written."""
    kind: type = type(owner)
    table = vars(owner)
    names = [name for name in notices if name in table]
    before = {f"before_{name}": notices[name] for name in names}
    with replaced(owner, **before, **{f"own_{name}": table[name] for name in names}):
        owner.__class__ = _announcing(kind, *names)
        try:
            yield
        finally:
            owner.__class__ = kind
            table.update({name: table[f"own_{name}"] for name in names})
