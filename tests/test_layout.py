"""Imports point one way: tools, irsched, passes, dialects. The last two never import torch."""

import ast
import os
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FORBIDDEN = {
    "tools": set(),
    "irsched": {"tools"},
    "passes": {"tools", "irsched", "torch", "triton"},
    "dialects": {"tools", "irsched", "passes", "torch", "triton"},
}


def imported_names(source, package):
    """The absolute names that `source` imports anywhere, inside functions too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def layer_of(name):
    first, second, *_ = f"{name}.".split(".")
    return second if first == "irsched" and second in FORBIDDEN else first


@pytest.mark.parametrize("layer", [layer for layer in FORBIDDEN if FORBIDDEN[layer]])
def test_imports_point_one_way(layer):
    # os.walk does not follow the links from irsched/ to the other layers.
    folders = [Path(folder) for folder, _, _ in os.walk(ROOT / layer)]
    files = [file.relative_to(ROOT) for folder in folders for file in folder.glob("*.py")]
    assert files
    wrong = []
    for file in files:
        package = ".".join(file.parent.parts)
        package = package if layer == "irsched" else f"irsched.{package}"
        names = imported_names((ROOT / file).read_text(), package)
        wrong += [f"{file} imports {name}" for name in names if layer_of(name) in FORBIDDEN[layer]]
    assert not wrong


@pytest.mark.parametrize(
    ("source", "layer"),
    [
        ("import irsched", "irsched"),
        ("from irsched import tools", "tools"),
        ("from . import fuse", "passes"),
        ("from ..runtime import ranks", "irsched"),
        ("def f():\n    import torch.fx", "torch"),
    ],
)
def test_every_spelling_of_an_import_is_seen(source, layer):
    assert [layer_of(name) for name in imported_names(source, "irsched.passes")] == [layer]
