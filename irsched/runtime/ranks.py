"""Sets up the default process group, for ranks spawned here or started by torchrun."""

import io
import multiprocessing
import os
import re
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore

_BACKENDS = {"cpu": "gloo", "cuda": "nccl"}
_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
_EXIT_GRACE_S = 10


class RankError(RuntimeError):
    """A rank raised or died. The message holds its traceback or its exit code."""

    def __init__(self, rank: int, problem: str) -> None:
        super().__init__(rank, problem)
        self.rank, self.problem = rank, problem

    def __str__(self) -> str:
        return f"rank {self.rank} {self.problem}"

    @property
    def summary(self) -> str:
        """The first line of the last exception's message, or else the whole problem."""
        found = re.findall(r"(?m)^[\w.]+: (.*)$", self.problem)
        return str(found[-1]) if found else self.problem


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def run_on_local_ranks[Result](
    fn: Callable[..., Result], ranks: int, *args: Any, device: str = "cpu", timeout_s: float = 600
) -> list[Result]:
    """Calls `fn(*args)` in `ranks` new processes that form the default process group.

    `fn` must be defined at the top level of a module. Each rank gets its own copy of `args`, and
    tensors in the results come back on the CPU. Raises `RankError` for the first rank that fails,
    or `TimeoutError`; either way, no rank outlives the call.
    """
    _check_device(device)
    if ranks < 1:
        raise ValueError(f"ranks must be at least 1, not {ranks}")
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory(prefix="irsched-ranks-") as name, ExitStack() as stack:
        folder = Path(name)
        # As process arguments, tensors would be shared between the ranks instead of copied.
        torch.save((fn, args), folder / "call")
        processes, pipes = [], []
        for rank in range(ranks):
            ours, theirs = spawn.Pipe()
            stack.enter_context(ours)
            with theirs:
                process = spawn.Process(target=_serve, args=(rank, ranks, device, folder, theirs))
                process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            processes.append(process)
            pipes.append(ours)
        results = _collect(processes, pipes, timeout_s)
        for pipe in pipes:
            pipe.close()
        for process in processes:
            process.join(_EXIT_GRACE_S)
        return results


@contextmanager
def torchrun_rank(device: str | None = None) -> Iterator[torch.device]:
    """Joins the default process group of a script under torchrun, and gives this rank's device."""
    device = device or default_device()
    _check_device(device)
    try:
        rank, ranks, local_rank, local_ranks = (
            int(os.environ[name])
            for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        )
    except KeyError as missing:
        raise RuntimeError(f"{missing} is not set: start this script with torchrun") from None
    if local_ranks == ranks:
        os.environ.update(_LOOPBACK | dict(os.environ))
    claimed = _claim_device(device, rank, local_rank, local_ranks)
    dist.init_process_group(_BACKENDS[device])
    yield claimed
    # Not after an exception: NCCL would wait for peers that are stuck in a collective.
    dist.destroy_process_group()


def _check_device(device: str) -> None:
    if device not in _BACKENDS:
        raise ValueError(f'device must be "cpu" or "cuda", not {device!r}')
    if device == "cuda" and not torch.cuda.is_available():
        raise RuntimeError('torch sees no GPU: pass device="cpu"')


def _claim_device(device: str, rank: int, local_rank: int, local_ranks: int) -> torch.device:
    if device == "cpu":
        return torch.device("cpu")
    gpus = torch.cuda.device_count()
    if local_ranks > gpus:
        # NCCL refuses two ranks on one GPU unless it takes them for different hosts.
        os.environ["NCCL_HOSTID"] = f"rank{rank}"
    torch.cuda.set_device(local_rank % gpus)
    return torch.device("cuda", local_rank % gpus)


def _serve(rank: int, ranks: int, device: str, folder: Path, pipe: Connection) -> None:
    """The life of one rank: it sends its saved result as bytes, or its traceback as text."""
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    reply: bytes | str
    try:
        os.environ.update(_LOOPBACK, LOCAL_RANK=str(rank))  # by which NCCL picks its GPU
        torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
        _claim_device(device, rank, rank, ranks)
        store = FileStore(str(folder / "store"), ranks)
        dist.init_process_group(_BACKENDS[device], store=store, rank=rank, world_size=ranks)
        fn, args = torch.load(folder / "call", weights_only=False)
        torch.save(fn(*args), saved := io.BytesIO())
        reply = saved.getvalue()
    except BaseException:
        reply = traceback.format_exc()
    sys.stdout.flush()
    pipe.send(reply)
    # Leaving before the parent hangs up would fail the peers and hide the first error.
    with suppress(EOFError):
        pipe.recv()
    dist.destroy_process_group()


def _exit_with_parent() -> None:
    """A parent that is killed cannot stop its ranks, so they watch it."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _collect(
    processes: Sequence[BaseProcess], pipes: Sequence[Connection], timeout_s: float
) -> list[Any]:
    deadline = time.monotonic() + timeout_s
    replies: dict[int, Any] = {}
    while pending := [rank for rank in range(len(pipes)) if rank not in replies]:
        ready = wait([pipes[rank] for rank in pending], deadline - time.monotonic())
        if not ready:
            raise TimeoutError(f"ranks {pending} did not finish in {timeout_s:g} s")
        # A death makes the peers raise, so look for deaths before tracebacks.
        for rank in pending:
            try:
                if pipes[rank] in ready:
                    replies[rank] = pipes[rank].recv()
            except (EOFError, OSError):
                processes[rank].join(_EXIT_GRACE_S)
                raise RankError(rank, f"died with exit code {processes[rank].exitcode}") from None
        for rank, reply in replies.items():
            if isinstance(reply, str):
                raise RankError(rank, f"raised:\n\n{reply}")
    return [
        torch.load(io.BytesIO(replies[rank]), map_location="cpu", weights_only=False)
        for rank in range(len(pipes))
    ]
