"""The package works when installed outside the checkout, from a wheel and from a git URL."""

import importlib.metadata
import os
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent

pytestmark = [
    pytest.mark.skipif(
        not ((ROOT / ".git").exists() and shutil.which("git")), reason="needs a git checkout"
    ),
    pytest.mark.xdist_group("install"),
]


def run(*command, cwd):
    # Either kind of variable could lead a command back to the checkout.
    env = {k: v for k, v in os.environ.items() if k != "PYTHONPATH" and not k.startswith("GIT_")}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def site_packages(prefix):
    return Path(sysconfig.get_path("purelib", "venv", {"base": prefix}))


def copy_tracked_files(target):
    for name in run("git", "ls-files", "-z", cwd=ROOT).split("\0")[:-1]:
        if os.path.lexists(ROOT / name):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, target / name, follow_symlinks=False)


def make_environment(prefix):
    """A virtual environment with links to every package of this one but irsched."""
    venv.create(prefix, symlinks=True)
    folders = dict.fromkeys(
        Path(package.locate_file("")).resolve()
        for package in importlib.metadata.distributions()
        if package.name != "irsched"
    )
    for entry in (entry for folder in folders for entry in folder.iterdir()):
        link = site_packages(prefix) / entry.name
        if "irsched" not in entry.name and not os.path.lexists(link):
            link.symlink_to(entry)


@pytest.fixture(scope="module", params=["wheel", pytest.param("git", marks=pytest.mark.slow)])
def prefix(request, tmp_path_factory):
    source, prefix = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("prefix")
    copy_tracked_files(source)
    make_environment(prefix)

    def pip(command, *args):
        offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
        run(prefix / "bin/python", "-m", "pip", command, *offline, *args, cwd=prefix)

    if request.param == "wheel":
        pip("wheel", source)
        pip("install", *prefix.glob("*.whl"))
    else:
        author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Import"]):
            run("git", *author, *command, cwd=source)
        pip("install", f"git+{source.as_uri()}")
    shutil.rmtree(source)
    return prefix


COMPILE_WITHOUT_IMPORT = """
import sys, torch

x = torch.arange(4.0)
print(torch.compile(lambda x: x.add_(1) * 2, backend="irsched", fullgraph=True)(x).tolist())
print(x.tolist())
print(sys.modules["irsched"].__file__)
"""


def test_backend_needs_no_import(prefix):
    printed = run(prefix / "bin/python", "-c", COMPILE_WITHOUT_IMPORT, cwd=prefix)
    result, mutated, location = printed.splitlines()
    assert (result, mutated) == ("[2.0, 4.0, 6.0, 8.0]", "[1.0, 2.0, 3.0, 4.0]")
    assert Path(location).resolve().is_relative_to(prefix)


def test_irsched_opt_lists_its_passes(prefix):
    assert "shuffle" in run(prefix / "bin/irsched-opt", "--list-passes", cwd=prefix)


def test_irsched_is_the_only_top_level_package(prefix):
    site = site_packages(prefix)
    added = [p for p in site.iterdir() if not p.is_symlink() and p.suffix != ".dist-info"]
    assert {p.name for p in added} - {"__pycache__"} == {"irsched"}
    for layer in ("dialects", "passes", "tools"):
        assert (site / "irsched" / layer / "__init__.py").is_file()
