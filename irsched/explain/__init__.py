"""Shows where a graph's time and memory go, and why. Nothing here imports torch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from irsched.explain import page, perfetto, summary
from irsched.explain.analysis import Analysis, analyse
from irsched.explain.profile import read_profile

__all__ = ["Explanation", "analyse", "read_profile"]


@dataclass(frozen=True, repr=False)
class Explanation:
    """Of graphs that each run once in a step. It prints as the summary."""

    graphs: Sequence[Analysis]

    def __repr__(self) -> str:
        return summary.render(self.graphs)

    @property
    def html(self) -> str:
        return page.render(self.graphs)

    @property
    def trace(self) -> str:
        return perfetto.render(self.graphs)

    def _repr_html_(self) -> str:
        return page.framed(self.html)
