"""Runs an IR file on local ranks, and prints its results and the inputs that it overwrote.

An input that is not given is random, and differs between ranks. With one file for each rank, each
runs its own. The file may call any operator that torch has registered.

examples:
  irsched-run graph.mlir --ranks 2
  irsched-run graph.mlir --ranks 2 --input 'x@0=[1, 2]' --input 'x@1=[3, 4]' --size s0=2
  irsched-run sender.mlir receiver.mlir -p 'default,shuffle{seed=1}' --input weights=w.pt
"""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Sequence

from irsched.dialects.errors import IRError, unknown
from irsched.dialects.irs import to_text
from irsched.passes.agreement import chains_of, check_agreement, group_members
from irsched.passes.pipeline import parse_passes
from irsched.tools.check import read_graphs
from irsched.tools.shell import command_parser, run_command, shown

MAX_RANKS, MAX_TIMEOUT_S = 64, 86400


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = command_parser("irsched-run", __doc__)
    add = parser.add_argument
    add("files", nargs="+", metavar="file")
    add("--ranks", type=int, help="default: the number of files")
    add("-p", "--passes", default="default", help="as for irsched-opt (default: default)")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--seed", type=int, default=0, help="of the random inputs")
    add("--input", action="append", default=[], metavar="NAME[@RANK]=JSON|FILE.pt")
    add("--size", action="append", default=[], metavar="SYMBOL=N", help="default: its hint")
    add("--timeout", type=float, default=300, metavar="SECONDS")
    return parser.parse_args(argv)


def _settings(given: Sequence[str], pattern: str, form: str) -> list[tuple[str, ...]]:
    matches = [re.fullmatch(pattern, text, re.DOTALL) for text in given]
    if None in matches:
        raise IRError(f"expected {form}, not {given[matches.index(None)]}")
    return [match.groups("") for match in matches if match]


def _run(args: argparse.Namespace) -> int:
    ranks = len(args.files) if args.ranks is None else args.ranks
    if not 1 <= ranks <= MAX_RANKS or len(args.files) not in (1, ranks):
        raise IRError(f"give 1 to {MAX_RANKS} ranks, and one file for all or one for each")
    if not 0 < args.timeout <= MAX_TIMEOUT_S:
        raise IRError(f"--timeout must be above 0 and at most {MAX_TIMEOUT_S} seconds")
    if not 0 <= args.seed < 2**32:
        raise IRError("--seed must be at least 0 and below 2^32")
    parse_passes(args.passes)
    programs = [read_graphs(file) for file in args.files]
    for file, graphs in zip(args.files, programs, strict=True):
        if len(graphs) > 1:
            raise IRError(f"expected one irs.graph, found {len(graphs)}", shown(file))
    programs *= ranks // len(programs)
    check_agreement(programs)
    inputs = _settings(
        args.input, r"%?([^=@]+)(?:@([0-9]{1,9}))?=(.+)", "--input NAME[@RANK]=VALUE"
    )
    sizes = _settings(args.size, r"(\w+)=(-?[0-9]{1,18})", "--size SYMBOL=N")
    names = {value.name_hint: None for (graph,) in programs for value in graph.inputs}
    symbols = {symbol.name: symbol for (graph,) in programs for symbol in graph.binders()}
    for kind, settings, known in (("input", inputs, names), ("symbol", sizes, symbols)):
        for name, *_ in settings:
            if name not in known:
                raise IRError(unknown(kind, name, known))
    for name, value in sizes:
        if int(value) < 0 and not symbols[name].signed:
            raise IRError(f"{name} is a size, so it cannot be {value}")
    if beyond := [rank for _, rank, _ in inputs if rank and int(rank) >= ranks]:
        raise IRError(f"there is no rank {beyond[0]}")

    from irsched.standalone import Job, run_job  # imports torch, which is slow

    job = Job(
        texts=[to_text(graph) for (graph,) in programs],
        groups=group_members(chains_of(programs)),
        inputs=[
            {name: value for name, at, value in inputs if not at or int(at) == rank}
            for rank in range(ranks)
        ],
        sizes={name: int(value) for name, value in sizes},
        passes=args.passes,
        device=args.device,
        seed=args.seed,
    )
    for rank, lines in enumerate(run_job(job, args.timeout)):
        for line in lines:
            print(f"rank {rank}: {line}")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(lambda: _run(_arguments(argv)))


if __name__ == "__main__":
    sys.exit(main())
