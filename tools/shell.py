"""What the commands share: their parser, their files, and how they fail."""

from __future__ import annotations

import argparse
import os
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
    with open(0 if path == "-" else path, encoding="utf-8-sig", closefd=path != "-") as file:
        try:
            text = file.read(MAX_INPUT_BYTES + 1)
        except UnicodeDecodeError:
            raise IRError("this is not UTF-8 text", shown(path)) from None
    if len(text) > MAX_INPUT_BYTES:
        raise IRError(f"this is longer than the limit of {MAX_INPUT_BYTES >> 20} MiB", shown(path))
    return text


def write_text(path: str, text: str) -> None:
    """A file is replaced whole or not at all."""
    target = Path(path).resolve()
    if path == "-" or (target.exists() and not target.is_file()):
        with open(1 if path == "-" else path, "w", encoding="utf-8", closefd=path != "-") as file:
            file.write(text)
        return
    if not target.parent.is_dir():
        raise IRError("its folder does not exist", path)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        (draft := Path(folder, target.name)).write_text(text, encoding="utf-8")
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)


def diagnostic(error: IRError) -> str:
    return f"{error.at}: error: {error.message}" if error.at else f"error: {error.message}"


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
