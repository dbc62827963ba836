"""Spells sizes, literals and operators in Python. Users' text only ever appears quoted."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from irsched.dialects.arguments import Device, TorchName, Tree
from irsched.dialects.index import Atom, FloorDiv, Index, Max, Symbol
from irsched.dialects.layout import Layout


def integer(index: Index) -> str:
    def atom(x: Atom) -> str:
        if isinstance(x, Symbol):
            return x.name
        a, b = map(integer, x.operands)
        if isinstance(x, Max):
            return f"max({a}, {b})"
        divisor = b if x.operands[1].value else f"max({b}, 1)"
        dividend = a if a.isalnum() else f"({a})"
        return f"({dividend} {'//' if isinstance(x, FloorDiv) else '%'} {divisor})"

    return index.format(atom)


def tuple_of(items: Sequence[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def integers(indices: Sequence[Index]) -> str:
    return tuple_of(list(map(integer, indices)))


def geometry(layout: Layout) -> str:
    return f"{integers(layout.shape)}, {integers(layout.strides)}"


def device(name: str | None) -> str:
    return "device" if name is None else f"torch.device({name!r})"


def tree(value: Tree, other: Callable[[Any], str]) -> str:
    """`other` spells the operands."""
    match value:
        case tuple():
            return f"[{', '.join(tree(branch, other) for branch in value)}]"
        case Index():
            return integer(value)
        case Device():
            return device(value.name)
        case TorchName():
            return (
                f"runtime.named({value.name!r})"
                if not _PLAIN.fullmatch(value.name)
                else f"torch.{value.name}"
            )
        case complex():
            return f"complex({tree(value.real, other)}, {tree(value.imag, other)})"
        case float() if not math.isfinite(value):
            return f'float("{value}")'
        case None | int() | float() | str():
            return repr(value)
    return other(value)


# Any other name is looked up at run time, and must be a dtype, layout or memory format.
_PLAIN = re.compile(r"b?float(16|32|64)|u?int(8|16|32|64)|bool|strided|contiguous_format")
