"""The rules that turn operators into loop nests. Importing this fills `RULES`."""

from irsched.passes.lowering import movement, pointwise, reductions, scatter
from irsched.passes.lowering.rule import RULES

__all__ = ["RULES", "movement", "pointwise", "reductions", "scatter"]
