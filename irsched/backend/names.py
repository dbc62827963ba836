"""Python identifiers made from the user's names. Whatever the name, the result is only a name."""

from __future__ import annotations

import builtins
import keyword
import re
from collections.abc import Iterable

_NUMBERED = re.compile(r"[a-z][0-9]+")  # values, loops and symbols


class Names:
    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self.taken = {*reserved, *keyword.kwlist, *dir(builtins)}
        self.counts: dict[str, int] = {}

    def fresh(self, hint: str, default: str = "t") -> str:
        stem = re.sub(r"[^A-Za-z0-9]+", "_", hint).strip("_")[:60] or default
        name = stem = f"{default}_{stem}" if stem[0].isdigit() else stem
        while name in self.taken or _NUMBERED.fullmatch(name):
            self.counts[stem] = self.counts.get(stem, 0) + 1
            name = f"{stem}_{self.counts[stem]}"
        self.taken.add(name)
        return name
