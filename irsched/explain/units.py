"""Times, sizes and places as a person reads them."""

from __future__ import annotations

from pathlib import PurePath


def duration(ns: float) -> str:
    return f"{ns / 1e6:,.2f} ms" if abs(ns) >= 1e6 else f"{ns / 1e3:.1f} us"


def size(count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(count) >= scale:
            return f"{count / scale:,.2f} {unit}"
    return f"{count:.0f} B"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def located(name: str, source: str) -> str:
    """Without the folders, for use within a sentence."""
    return f"{name} at {PurePath(source).name}" if source else name
