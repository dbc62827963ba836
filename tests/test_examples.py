"""The examples check themselves against eager. With a GPU they use it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from irsched.tools import check

EXAMPLES = Path(__file__).parent.parent / "examples"
TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]


@pytest.mark.parametrize(
    ("name", "launcher", "success"),
    [
        ("tensor_parallel", [], "Matches eager on 2"),
        ("tensor_parallel", TORCHRUN, "Matches eager on 2"),
        ("expert_parallel", [], "step 7"),
    ],
)
def test_example(name, launcher, success, tmp_path, capfd):
    command = [sys.executable, *launcher, EXAMPLES / f"{name}.py"]
    environment = os.environ | {"IRSCHED_DUMP_DIR": str(tmp_path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and success in done.stdout, done.stderr
    assert "irsched leaves a graph" not in done.stderr
    assert check.main([str(tmp_path)]) == 0
    assert "2 ranks agree" in capfd.readouterr().out
