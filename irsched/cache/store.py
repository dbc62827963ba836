"""A folder of entries that many processes share, without locks.

An entry appears by a rename and carries a checksum, so a reader gets all of it or nothing. No
failure to read or to write is an error.
"""

from __future__ import annotations

import hashlib
import logging
import os
import re
import stat
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from irsched.cache import pickling

DEFAULT_MB = 1024
_OURS = re.compile(r"[0-9a-f]{64}\.irsched(\.\w+)?")  # an entry, or one that is being written
_log = logging.getLogger(__name__)


@contextmanager
def optional(what: str) -> Iterator[None]:
    """For work that a compile can do without."""
    try:
        yield
    except Exception as error:
        _log.info("cannot %s: %r", what, error)


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


@dataclass(frozen=True)
class Store:
    folder: Path
    max_bytes: int

    @staticmethod
    def configured() -> Store | None:
        """As the environment says, or None if the cache is off."""
        size = os.environ.get("IRSCHED_CACHE_MB") or str(DEFAULT_MB)
        if not size.isdecimal():
            raise ValueError(f"IRSCHED_CACHE_MB is a whole number of megabytes, not {size!r}")
        if int(size) and not torch.compiler.config.force_disable_caches:
            home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
            with optional("find the cache"):  # a user may have no home
                folder = Path(os.environ.get("IRSCHED_CACHE_DIR") or f"{home}/irsched")
                return Store(folder.expanduser().absolute(), int(size) * 10**6)
        return None

    def get(self, key: str) -> Any:
        with optional(f"read {key}"), open(self.folder / f"{key}.irsched", "rb") as file:
            status = os.fstat(file.fileno())
            # An entry is code that will run.
            if status.st_uid not in (0, os.geteuid()) or status.st_mode & stat.S_IWOTH:
                raise PermissionError("another user may have written it")
            checksum, payload = file.read(32), file.read()
            if checksum != _checksum(key, payload):
                raise ValueError("it is damaged")
            with suppress(OSError):
                os.utime(file.fileno())
            return pickling.loads(zlib.decompress(payload))
        return None

    def put(self, key: str, value: object) -> None:
        with optional(f"write {key}"):
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            handle, draft = tempfile.mkstemp(prefix=f"{key}.irsched.", dir=self.folder)
            try:
                with open(handle, "wb") as file:
                    payload = zlib.compress(pickling.dumps(value), 1)
                    file.write(_checksum(key, payload) + payload)
                os.replace(draft, self.folder / f"{key}.irsched")
            finally:
                Path(draft).unlink(missing_ok=True)
                self.trim()

    def trim(self) -> None:
        """Removes what was used longest ago, which in time includes what dead writers left."""
        files, room = [], self.max_bytes
        for file in os.scandir(self.folder):
            with suppress(OSError):  # another process may be trimming too
                if _OURS.fullmatch(file.name):
                    files.append((file.stat().st_mtime_ns, file.stat().st_size, file.path))
        for _, size, path in sorted(files, reverse=True):
            if (room := room - size) < 0:
                with suppress(OSError):
                    os.unlink(path)
