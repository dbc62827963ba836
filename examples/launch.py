"""Starts an example's ranks: those of torchrun, or else two local ones."""

import sys
from collections.abc import Callable

import torch.distributed as dist

from irsched.runtime.ranks import default_device, run_on_local_ranks, torchrun_rank


def launch(main: Callable[[str], None]) -> None:
    """Calls `main("cuda")` or `main("cpu")` on each rank, with the process group set up."""
    if sys.argv[1:]:
        sys.exit(sys.modules["__main__"].__doc__)
    if dist.is_torchelastic_launched():
        with torchrun_rank() as device:
            main(device.type)
    else:
        run_on_local_ranks(main, 2, default_device(), device=default_device())
