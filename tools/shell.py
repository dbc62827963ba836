"""What the commands share: their parser, their files, and how they fail."""

from __future__ import annotations

import argparse
import os
import re
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from irsched.dialects.errors import IRError

MAX_INPUT_BYTES = 256 << 20


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> None:
        from importlib.metadata import version  # slow to import

        print(parser.prog, version("irsched"))
        parser.exit()


def command_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        name, description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    return parser


def shown(path: str) -> str:
    return "<stdin>" if path == "-" else path


def read_text(path: str) -> str:
    """The text without a byte order mark, and with every line ending as `\\n`."""
    with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
        raw = file.read(MAX_INPUT_BYTES + 1)
    if len(raw) > MAX_INPUT_BYTES:
        raise IRError(f"this is longer than the limit of {MAX_INPUT_BYTES >> 20} MiB", shown(path))
    text = re.sub(r"\r\n?", "\n", raw.decode("utf-8-sig", errors="surrogateescape"))
    if binary := re.search("[\0\udc80-\udcff]", text):
        at = binary.start()
        line, column = text.count("\n", 0, at) + 1, at - text.rfind("\n", 0, at)
        raise IRError("this is not UTF-8 text", f"{shown(path)}:{line}:{column}")
    return text


def write_text(path: str, text: str) -> None:
    """A file is replaced whole or not at all."""
    raw = text.encode(errors="replace")  # the name of a file need not be UTF-8
    if path == "-" or (os.path.exists(path) and not os.path.isfile(path)):
        with open(1 if path == "-" else path, "wb", closefd=path != "-") as file:
            file.write(raw)
        return
    target = Path(os.path.realpath(path))
    try:
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            (draft := Path(folder, target.name)).write_bytes(raw)
            if target.exists():
                shutil.copymode(target, draft)
            os.replace(draft, target)
    except OSError as error:
        raise IRError(f"cannot write this: {error.strerror}", path) from None


def diagnostic(error: IRError) -> str:
    """It may quote the input, so characters that would steer a terminal are escaped."""
    text = f"{error.at}: error: {error.message}" if error.at else f"error: {error.message}"
    return "".join(x if x.isprintable() or x == "\n" else ascii(x)[1:-1] for x in text)


def run_command(body: Callable[[], int]) -> int:
    """Gives the exit status. What the user can put right is reported without a traceback."""
    try:
        return body()
    except IRError as error:
        print(diagnostic(error), file=sys.stderr)
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except OSError as error:
        print(
            diagnostic(IRError(error.strerror or str(error), error.filename or "")), file=sys.stderr
        )
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 1
