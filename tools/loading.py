"""Makes the passes in a user's Python files known by their names."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec
from types import ModuleType

from irsched.dialects.errors import IRError
from irsched.passes.editor import GraphPass
from irsched.passes.pipeline import PASSES
from irsched.tools.shell import read_text


def _execute(path: str, module: ModuleType) -> None:
    text = read_text(path)
    try:
        exec(compile(text, path, "exec", dont_inherit=True), vars(module))
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [x.lineno for x in frames if x.filename == path] or [getattr(error, "lineno", 1)]
        raise IRError(f"{type(error).__name__}: {error}", f"{path}:{lines[-1] or 1}") from None


def _passes_in(module: ModuleType) -> list[type[GraphPass]]:
    classes = dict.fromkeys(x for x in vars(module).values() if isinstance(x, type))
    own = (x for x in classes if x.__module__ == module.__name__ and "name" in vars(x))
    return [kind for kind in own if issubclass(kind, GraphPass)]


@contextmanager
def passes_loaded(paths: Sequence[str]) -> Iterator[None]:
    with ExitStack() as stack:
        for number, path in enumerate(paths):
            # The types of a pass's options are looked up through sys.modules.
            name = f"irsched_loaded_{number}"
            spec = ModuleSpec(name, SourceFileLoader(name, path), origin=path)
            module = sys.modules[name] = module_from_spec(spec)
            module.__file__ = path
            stack.callback(sys.modules.pop, name)
            _execute(path, module)
            if not (kinds := _passes_in(module)):
                raise IRError("this defines no subclass of GraphPass with a name", path)
            for kind in kinds:
                if kind.name in PASSES or kind.name == "default":
                    raise IRError(f'there is a pass "{kind.name}" already', path)
                PASSES[kind.name] = kind
                stack.callback(PASSES.pop, kind.name)
        yield
