"""Runs passes on irsched's IR.

examples:
  irsched-opt graph.mlir                            verify it and print it back
  irsched-opt graph.mlir -p default --emit python   compile it
  irsched-opt graph.mlir -p 'elide-copies,shuffle{seed=3}' -o graph.mlir
  irsched-opt graph.mlir -p default --emit report   why copies stay and fusions are refused
  irsched-opt graph.mlir --load mine.py -p my-pass  run a pass of your own

The exit status is 0 on success, 1 if the input or the pipeline is refused, and 2 for a bad flag.
"""

from __future__ import annotations

import argparse
import dataclasses
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from irsched.backend.emit import emit
from irsched.dialects.errors import IRError
from irsched.dialects.graph import GraphOp
from irsched.dialects.irs import graphs_in, parse, to_text
from irsched.dialects.verifier import verify
from irsched.passes.editor import GraphPass
from irsched.passes.pipeline import DEFAULT, PASSES, collector_paused, parse_passes
from irsched.passes.report import report_on, schedule_of
from irsched.tools.loading import passes_loaded
from irsched.tools.shell import (
    command_parser,
    diagnostic,
    read_text,
    run_command,
    shown,
    write_text,
)

SEPARATOR = "// -----"
_EMITTERS: dict[str, Callable[[GraphOp, str], str]] = {
    "ir": lambda graph, file: to_text(graph, own_file=file),
    "generic": lambda graph, file: to_text(graph, own_file=file, generic=True),
    "python": lambda graph, file: emit(graph).source,
    "schedule": lambda graph, file: f"{schedule_of(graph)}\n",
    "report": lambda graph, file: f"{report_on(graph)}\n",
}


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = command_parser("irsched-opt", __doc__)
    add = parser.add_argument
    add("file", nargs="?", default="-", help="default: standard input")
    add("-p", "--passes", default="", help="such as 'default' or 'fuse,shuffle{seed=1}'")
    add("--load", action="append", default=[], metavar="FILE", help="a Python file of more passes")
    add("-o", "--output", default="-", help="default: standard output")
    add("--emit", choices=_EMITTERS, default="ir", help="what to print (default: ir)")
    add("--split-input-file", action="store_true", help=f"treat parts between '{SEPARATOR}' apart")
    add("--verify-diagnostics", action="store_true", help="print errors as output, and go on")
    add("--print-between-passes", action="store_true", help="print the IR after each pass")
    add("--time-passes", action="store_true", help="print timings to standard error")
    add("--list-passes", action="store_true", help="list the passes and their options")
    return parser.parse_args(argv)


def _pass_list() -> str:
    lines = [f"{'default':20}{','.join(kind.name for kind in DEFAULT)}"]
    for name, kind in PASSES.items():
        lines.append(f"{name:20}{kind.__doc__}")
        lines += [f"{'':22}{x.name}={x.default}" for x in dataclasses.fields(kind)]
    return "\n".join(lines) + "\n"


def _parts(text: str, split: bool) -> Iterator[tuple[str, int]]:
    """Each part with the number of its first line."""
    line = 1
    for part in re.split(rf"(?m)^{SEPARATOR}[ \t]*$", text) if split else [text]:
        yield part, line
        line += part.count("\n")


def _process(
    args: argparse.Namespace, passes: Sequence[GraphPass], text: str, line: int, times: Counter[str]
) -> Iterator[str]:
    file, clock = shown(args.file), time.perf_counter_ns()

    def charge(name: str) -> None:
        nonlocal clock
        times[name] -= clock - (clock := time.perf_counter_ns())

    graphs = graphs_in(parse(text, file, line))
    charge("(parse)")
    for graph in graphs:
        for stage in passes:
            stage.run(graph)
            charge(stage.name)
            if args.print_between_passes:
                verify(graph)
                yield f"// IR after {stage.name}\n{to_text(graph, own_file=file)}"
                charge("(print)")
        if passes:
            verify(graph)
        charge("(verify)")
        if not (args.print_between_passes and passes and args.emit == "ir"):
            yield _EMITTERS[args.emit](graph, file)
        charge("(print)")


@collector_paused()
def _run(args: argparse.Namespace) -> int:
    if args.list_passes:
        write_text(args.output, _pass_list())
        return 0
    passes, times, outputs = parse_passes(args.passes), Counter[str](), list[str]()
    for number, (text, line) in enumerate(_parts(read_text(args.file), args.split_input_file)):
        outputs += [f"{SEPARATOR}\n"] * (number > 0)
        try:
            for output in _process(args, passes, text, line, times):
                outputs.append(output)
        except IRError as error:
            if not args.verify_diagnostics:
                if args.print_between_passes:  # how far it got is what the user came to see
                    sys.stderr.writelines(outputs)
                raise
            outputs.append(f"{diagnostic(error)}\n")
    write_text(args.output, "".join(outputs))
    for name, nanoseconds in times.items() if args.time_passes else ():
        print(f"{nanoseconds / 1e6:10.1f} ms  {name}", file=sys.stderr)
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    def body() -> int:
        with passes_loaded((args := _arguments(argv)).load):
            return _run(args)

    return run_command(body)


if __name__ == "__main__":
    sys.exit(main())
