"""The explanation as one HTML file that needs nothing else.

What comes from the IR reaches the page only as JSON, and the scripts show it only as text.
"""

from __future__ import annotations

import html
import json
from base64 import b64encode
from collections.abc import Sequence
from hashlib import sha256
from importlib.resources import files
from string import Template

from irsched.explain.analysis import Analysis
from irsched.explain.summary import verdict


def _file(name: str) -> str:
    return files("irsched.explain").joinpath(name).read_text(encoding="utf-8")


def render(graphs: Sequence[Analysis]) -> str:
    data = {"verdict": verdict(graphs), "graphs": graphs}
    script = "\n".join(map(_file, ("text.js", "chart.js", "page.js")))
    return Template(_file("page.html")).substitute(
        style=_file("page.css"),
        script=script,
        digest=b64encode(sha256(script.encode()).digest()).decode(),
        data=json.dumps(data, default=vars, separators=(",", ":")).replace("<", "\\u003c"),
    )


def framed(page: str) -> str:
    """For a notebook, which the page then can neither restyle nor reach."""
    return (
        '<iframe title="irsched-explain" sandbox="allow-scripts" '
        f'style="width: 100%; height: 900px; border: 0" srcdoc="{html.escape(page)}"></iframe>'
    )
