import os
import subprocess
import zlib
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import quick
from gpu_compilation import compiling_too
from irsched.runtime import ranks


def pytest_addoption(parser):
    parser.addoption("--backend", default="irsched", help="torch.compile backend for tests/cases")
    parser.addoption("--irsched-cache", help="a folder to cache in: run twice to test warm starts")


def pytest_configure(config):
    """Off by default, also in the processes that tests start: tests patch what no key covers."""
    folder = config.getoption("irsched_cache")
    os.environ["IRSCHED_CACHE_DIR"] = os.path.abspath(folder) if folder else os.devnull
    os.environ["IRSCHED_CACHE_MB"] = "" if folder else "0"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def backend(request):
    return request.config.getoption("backend")


@pytest.fixture(params=["aten", "triton", pytest.param("cuda", marks=pytest.mark.gpu)])
def mode(request, monkeypatch):
    """Runs a test once for each way that irsched executes a program, and gives the device."""
    if request.param == "triton":
        from irsched.runtime import interpreter

        monkeypatch.setenv("TRITON_INTERPRET", "1")
        # Programs that run in order hide races. Each test has its own order, the same every time.
        monkeypatch.setenv("IRSCHED_SHUFFLE_PROGRAMS", str(zlib.crc32(request.node.name.encode())))
        monkeypatch.setattr(interpreter, "interpreted", compiling_too(interpreter.interpreted))
    return "cuda" if request.param == "cuda" else "cpu"


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    """Runs a tool on in.mlir, in this process, so that a traceback fails the test."""
    monkeypatch.chdir(tmp_path)

    def run(tool, content, *args):
        if content is not None:
            Path("in.mlir").write_bytes(content.encode() if isinstance(content, str) else content)
        try:
            status = tool.main(["in.mlir", *args])
        except SystemExit as stop:
            status = stop.code
        return subprocess.CompletedProcess(args, status, *capfd.readouterr())

    return run


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


@pytest.fixture(autouse=True)
def forked_ranks(request, monkeypatch):
    """Forked ranks share one seed for hashes, which would hide ranks that disagree by it."""
    spawns = request.node.get_closest_marker("spawns") or torch.cuda.is_available()
    if not spawns:
        contexts = {"spawn": quick.FORKED}
        monkeypatch.setattr(ranks, "multiprocessing", SimpleNamespace(get_context=contexts.get))
