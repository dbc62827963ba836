"""The examples check themselves. With a GPU they use it."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from irsched.tools import check, opt

EXAMPLES = Path(__file__).parent.parent / "examples"
TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]
SUCCESS = {
    "tensor_parallel": "Matches eager on 2",
    "tensor_parallel_decode": "their cache match eager",
    "expert_parallel": "gradients match eager",
    "sharded_training": "as with FSDP2",
    "stated_order": "The order is as stated",
}


@pytest.mark.parametrize(
    ("command", "names"),
    [
        pytest.param(
            [EXAMPLES / "tensor_parallel.py"],
            ["tensor_parallel"],
            id="local",
            marks=pytest.mark.slow,
        ),
        pytest.param([*TORCHRUN, __file__], SUCCESS, id="torchrun"),
    ],
)
def test_on_two_ranks(command, names, tmp_path, capfd):
    environment = os.environ | {"IRSCHED_DUMP_DIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, *command], env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    assert all(SUCCESS[name] in done.stdout for name in names)
    assert "irsched leaves a graph" not in done.stderr
    assert check.main([str(tmp_path)]) == 0
    assert "2 ranks agree" in capfd.readouterr().out


def test_none_is_left_out():
    assert {path.stem for path in EXAMPLES.glob("*.py")} == {*SUCCESS, "launch", "custom_pass"}


@pytest.mark.parametrize("most", [1, 2])
def test_the_custom_pass(most, capfd):
    files = [str(EXAMPLES / "gathers.mlir"), "--load", str(EXAMPLES / "custom_pass.py")]
    passes = f"limit-in-flight{{most={most}}},estimate-costs,schedule"
    assert opt.main([*files, "-p", passes, "--emit", "schedule"]) == 0
    in_flight = [0]
    for line in capfd.readouterr().out.splitlines():
        in_flight.append(in_flight[-1] + (" start " in line) - (" wait " in line))
    assert max(in_flight) == most


def run_all(device):
    for name in SUCCESS:
        importlib.import_module(name).main(device)


if __name__ == "__main__":  # one job runs them all, since starting ranks is slow
    sys.path.insert(0, str(EXAMPLES))
    importlib.import_module("launch").launch(run_all)
