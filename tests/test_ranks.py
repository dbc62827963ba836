import multiprocessing
import os
import subprocess
import sys
import tempfile
import time

import pytest
import torch
import torch.distributed as dist

from irsched.runtime.ranks import RankError, run_on_local_ranks, torchrun_rank

pytestmark = pytest.mark.spawns
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def nothing_is_left(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(folder := tmp_path / "temp"))
    folder.mkdir()
    before = multiprocessing.active_children()
    yield
    assert set(multiprocessing.active_children()) <= set(before)
    assert not list(folder.iterdir())


def add_rank_and_sum(x, device):
    x += dist.get_rank()
    total = x.to(device, copy=True)
    dist.all_reduce(total)
    return x, total, dist.get_backend()


def rank_1_raises():
    if dist.get_rank() == 1:
        raise KeyError("no such shard")
    dist.barrier()


def rank_1_dies():
    if dist.get_rank() == 1:
        os._exit(7)
    dist.barrier()


@pytest.mark.parametrize("device", DEVICES)
def test_each_rank_has_its_own_arguments_and_result(device):
    x = torch.ones(1 << 16)  # more than a pipe holds
    results = run_on_local_ranks(add_rank_and_sum, 2, x, device, device=device)
    assert len(results) == 2
    for rank, (own, total, backend) in enumerate(results):
        assert torch.equal(own, x + rank)
        assert torch.equal(total, x * 3)
        assert backend == {"cpu": "gloo", "cuda": "nccl"}[device]


def test_a_failure_brings_its_traceback():
    with pytest.raises(RankError, match=r"(?s)rank 1 raised.*in rank_1_raises.*no such shard"):
        run_on_local_ranks(rank_1_raises, 2)


def test_a_death_is_not_blamed_on_the_peer():
    with pytest.raises(RankError, match="rank 1 died with exit code 7"):
        run_on_local_ranks(rank_1_dies, 2)


def test_timeout():
    with pytest.raises(TimeoutError, match=r"ranks \[0, 1\] did not finish in 1 s"):
        run_on_local_ranks(time.sleep, 2, 600, timeout_s=1)


@pytest.mark.parametrize(("ranks", "device"), [(0, "cpu"), (2, "tpu")])
def test_bad_arguments(ranks, device):
    with pytest.raises(ValueError, match="must be"):
        run_on_local_ranks(dist.get_rank, ranks, device=device)


UNDER_TORCHRUN = """
import pathlib, sys, torch, torch.distributed as dist
from irsched.runtime.ranks import torchrun_rank

with torchrun_rank(sys.argv[1]) as device:
    total = torch.tensor([dist.get_rank() + 1], device=device)
    dist.all_reduce(total)
    pathlib.Path(f"rank{dist.get_rank()}").write_text(f"{total.item()} {device.type}")
assert not dist.is_initialized()
"""


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.slow
def test_under_torchrun(device, tmp_path):
    (tmp_path / "script.py").write_text(UNDER_TORCHRUN)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run(
        [*torchrun, *loopback, "script.py", device], cwd=tmp_path, check=True, timeout=300
    )
    assert [path.read_text() for path in tmp_path.glob("rank*")] == [f"3 {device}"] * 2


def test_without_torchrun(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(RuntimeError, match="start this script with torchrun"), torchrun_rank():
        pass
