"""Proves that the programs of all ranks match and cannot deadlock. Exits with 1 if they can.

Give one file for each rank, in order. Files named rank<N>.* are sorted by N instead, and those of
one rank count as running one after the other. A folder stands for its .mlir files.

examples:
  irsched-check rank0.mlir rank1.mlir
  IRSCHED_DUMP_DIR=dump torchrun --nproc-per-node 8 train.py && irsched-check dump
"""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from pathlib import Path

from irsched.dialects.errors import IRError
from irsched.dialects.graph import GraphOp
from irsched.dialects.irs import graphs_in, parse
from irsched.passes.agreement import check_agreement
from irsched.tools.shell import command_parser, read_text, run_command, shown


def read_graphs(path: str) -> list[GraphOp]:
    return graphs_in(parse(read_text(path), shown(path)))


def _files_by_rank(paths: Sequence[str]) -> list[list[str]]:
    files: list[str] = []
    for path in paths:
        found = sorted(map(str, Path(path).glob("*.mlir"))) if Path(path).is_dir() else [path]
        if not found:
            raise IRError("there is no .mlir file in this folder", path)
        files += found
    matches = [re.match(r"rank([0-9]{1,9})\.", Path(file).name) for file in files]
    ranks = [int(match[1]) for match in matches if match]
    if len(ranks) < len(files):
        return [[file] for file in files]
    by_rank: dict[int, list[str]] = {}
    for rank, file in zip(ranks, files, strict=True):
        by_rank.setdefault(rank, []).append(file)
    for rank in range(len(by_rank)):
        if rank not in by_rank:
            raise IRError(f"there is a file for rank {max(by_rank)}, but none for rank {rank}")
    return [by_rank[rank] for rank in range(len(by_rank))]


def _run(argv: Sequence[str] | None) -> int:
    parser = command_parser("irsched-check", __doc__)
    parser.add_argument("files", nargs="+", metavar="file")
    ranks = _files_by_rank(parser.parse_args(argv).files)
    found = check_agreement([[x for file in files for x in read_graphs(file)] for files in ranks])
    print(f"{len(ranks)} ranks agree on {found.transfers} transfers, and cannot deadlock.")
    if found.unknown_sizes:
        print(f"The sizes of {found.unknown_sizes} are known only at run time, and not compared.")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(lambda: _run(argv))


if __name__ == "__main__":
    sys.exit(main())
