"""What every key covers, and the key of a graph that is about to go through the passes."""

from __future__ import annotations

import hashlib
import os
import re
import sys
import time
from collections.abc import Sequence
from functools import cache
from importlib.metadata import version
from pathlib import Path

import torch
import triton

import irsched
from irsched.passes.editor import GraphPass
from irsched.passes.estimate_costs import CostedPass

_VARIABLES = re.compile(r"IRSCHED_(?!CACHE_|DUMP_)|TRITON_INTERPRET")


class Uncacheable(Exception):
    """A result depends on something that a key cannot describe."""


def source_digest(root: Path, imported_at: float) -> str:
    found = hashlib.sha256()
    folders = os.walk(root, followlinks=True)
    for file in sorted(Path(at, x) for at, _, names in folders for x in names if x.endswith(".py")):
        found.update(f"{file.relative_to(root)} ".encode())
        found.update(hashlib.sha256(file.read_bytes()).digest())
        if imported_at < file.stat().st_mtime <= time.time():
            raise Uncacheable(f"{file} may not be what this process runs")
    return found.hexdigest()


@cache
def _software() -> tuple[object, ...]:
    own = source_digest(Path(irsched.__file__).parent, irsched._IMPORTED_AT)
    versions = torch.__version__, torch.version.git_version, triton.__version__, version("xdsl")
    return own, sys.version, *versions


def hardware(device: torch.device) -> object:
    """Without the device's number, so that ranks share entries."""
    if device.type != "cuda":
        return device.type
    gpu = torch.cuda.get_device_properties(device)
    return gpu.name, gpu.major, gpu.minor, gpu.multi_processor_count


def key_of(*parts: object) -> str:
    """The `repr` of each part must say all about it."""
    variables = sorted((name, os.environ[name]) for name in filter(_VARIABLES.match, os.environ))
    return hashlib.sha256(ascii((_software(), variables, parts)).encode()).hexdigest()


def program_key(text: str, stages: Sequence[GraphPass], device: torch.device) -> str:
    """Passes see only the IR and their own options, so these decide the result."""
    if not all(type(stage).__module__.startswith("irsched.") for stage in stages):
        raise Uncacheable("a pass is not irsched's own")
    # An option may only name the file that holds a link's profile.
    models = [stage.model() for stage in stages if isinstance(stage, CostedPass)]
    return key_of("program", text, stages, models, hardware(device))
