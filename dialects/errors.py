"""Errors that name a place in the user's program."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches

from xdsl.dialects.builtin import FileLineColLoc
from xdsl.ir import Attribute
from xdsl.utils.exceptions import DiagnosticException


def place(location: Attribute) -> str:
    """`file:line:column`, without a column that is not known, or nothing."""
    if not isinstance(location, FileLineColLoc):
        return ""
    column = f":{location.column.data}" if location.column.data else ""
    return f"{location.filename.data}:{location.line.data}{column}"


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence to append that offers the nearest name, or nothing."""
    return "".join(f" Did you mean {x}?" for x in get_close_matches(name, list(known), 1))


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    choices = list(known)
    nearest = suggestion(name, choices)
    return f"unknown {kind} {name}.{nearest} The choices are: {', '.join(choices) or 'none'}"


class IRError(DiagnosticException):
    """A program that irsched refuses."""

    def __init__(self, message: str, at: str = "") -> None:
        super().__init__(message, at)
        self.message, self.at = message, at

    def __str__(self) -> str:
        return f"{self.at}: {self.message}" if self.at else self.message
