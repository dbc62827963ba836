"""The examples in the docs run, and their links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

from irsched.dialects.irs import parse
from irsched.passes.links import link_named
from irsched.passes.pipeline import PASSES
from irsched.runtime.ranks import run_on_local_ranks

ROOT = Path(__file__).parent.parent
PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(language):
    found = re.findall(rf"(?ms)^```{language}\n(.*?)^```", "".join(PAGES.values()))
    assert found
    return found


def run_each(paths):
    for path in paths:
        runpy.run_path(path, run_name="__main__")


def test_python_runs(tmp_path):
    for n, script in enumerate(blocks("python")):
        (tmp_path / f"example{n}.py").write_text(script)
    run_on_local_ranks(run_each, 2, sorted(map(str, tmp_path.iterdir())))


def test_ir_verifies():
    for text in blocks("mlir"):
        parse(text)


def test_the_profile_loads(tmp_path):
    (path := tmp_path / "link.json").write_text(blocks("json")[0])
    assert link_named(str(path)).groups[0].ranks == 8


def test_every_pass_is_listed():
    assert set(re.findall(r"(?m)^\| `([a-z-]+)`", PAGES[ROOT / "docs/passes.md"])) == set(PASSES)


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./]+)(?:#([\w-]+))?\)", PAGES[page]):
        headings = re.findall(r"(?m)^#+ (.*)", (page.parent / file).read_text())
        assert not anchor or anchor in [x.lower().replace(" ", "-") for x in headings]
