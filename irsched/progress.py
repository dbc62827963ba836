"""One line on the terminal that says what a long compile is doing."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

import torch.distributed as dist

DELAY_S, INTERVAL_S = 2.0, 0.25
_ERASE = "\r\x1b[K"
_doing: ContextVar[list[str] | None] = ContextVar("doing", default=None)  # the outermost first


def _is_watched() -> bool:
    rank = str(dist.get_rank()) if dist.is_initialized() else os.environ.get("RANK", "0")
    with suppress(AttributeError, ValueError):  # stderr may be missing or closed
        return rank == "0" and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    return False


def _show(doing: list[str], done: threading.Event) -> None:
    began, stream = time.monotonic(), sys.stderr
    if done.wait(DELAY_S):
        return
    with suppress(OSError, ValueError):
        while not done.is_set():
            line = f"irsched, {time.monotonic() - began:.0f} s: {', '.join(doing)}"
            # A line that wraps could not be erased.
            width = (os.get_terminal_size(stream.fileno()).columns or 80) - 1
            print(_ERASE + line[:width], end="", file=stream, flush=True)
            done.wait(INTERVAL_S)
        print(_ERASE, end="", file=stream, flush=True)


@contextmanager
def _shown(doing: list[str]) -> Iterator[None]:
    done, token = threading.Event(), _doing.set(doing)
    (thread := threading.Thread(target=_show, args=(doing, done), daemon=True)).start()
    try:
        yield
    finally:
        _doing.reset(token)
        done.set()
        thread.join()


@contextmanager
def progress(what: str) -> Iterator[None]:
    """Names a part of the work. The outermost part starts the clock."""
    if (doing := _doing.get()) is not None:
        doing.append(what)
        try:
            yield
        finally:
            doing.pop()
    elif _is_watched():
        with _shown([what]):
            yield
    else:
        yield
