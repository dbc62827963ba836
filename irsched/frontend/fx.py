"""The importer, with all its handlers."""

from __future__ import annotations

from collections.abc import Collection

from torch import fx
from torch._subclasses.fake_tensor import unset_fake_temporarily

from irsched.frontend import communication, higher_order, mutation, numbers
from irsched.frontend.importer import Imported, Importer
from irsched.passes.editor import arrange

HANDLER_MODULES = (communication, higher_order, mutation, numbers)


def import_fx(
    module: fx.GraphModule, name: str, functional: bool, aliases: Collection[int] = ()
) -> Imported:
    """Needs a fake value on every node. Raises `Unsupported` for what the IR cannot describe."""
    with unset_fake_temporarily():
        imported = Importer(module, name, functional).run(aliases)
    arrange(imported.graph, imported.graph.steps)
    return imported
