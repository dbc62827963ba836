"""Measures collectives on the ranks of a job, and writes a profile for the option `link`.

It times the whole job, and groups of neighbours and of every nth rank as device meshes form them.

examples:
  torchrun --nproc-per-node 8 --no-python irsched-calibrate -o link.json
  torch.compile(model, backend="irsched", options={"link": "link.json"})
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from irsched.dialects.errors import IRError
from irsched.passes.links import profile_text
from irsched.tools.shell import command_parser, run_command, write_text


def _run(argv: Sequence[str] | None) -> int:
    parser = command_parser("irsched-calibrate", __doc__)
    add = parser.add_argument
    add("-o", "--output", default="-", help="where rank 0 writes (default: standard output)")
    add("--device", choices=["cpu", "cuda"], help="default: cuda, if there is one")
    add("--max-mib", type=int, default=256, help="the largest buffer (default: 256)")
    args = parser.parse_args(argv)
    if not 1 <= args.max_mib <= 4096:
        raise IRError(f"--max-mib must be from 1 to 4096, not {args.max_mib}")
    if os.environ.get("WORLD_SIZE", "1") == "1":
        raise IRError("this needs two or more ranks: start it with torchrun --no-python")

    from irsched.runtime.calibration import measure_groups  # imports torch, which is slow
    from irsched.runtime.ranks import torchrun_rank

    try:
        with torchrun_rank(args.device) as device:
            groups = measure_groups(device, args.max_mib << 20)
    except RuntimeError as error:
        raise IRError(str(error).strip().partition("\n")[0]) from None
    if os.environ["RANK"] == "0":
        write_text(args.output, profile_text(groups))
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(lambda: _run(argv))


if __name__ == "__main__":
    sys.exit(main())
