"""Shows where a graph's time and memory go: which collective costs most, and why.

examples:
  irsched-explain graph.mlir                                a summary
  irsched-explain graph.mlir -p 'default{link=ib}' -o page.html
  irsched-explain dump/rank0.*.mlir -o page.html            all graphs of a step
  irsched-explain graph.mlir -o trace.json                  for Perfetto
  irsched-explain final.mlir --profile torch.json           predicted against measured

Without -p, a graph that has no costs yet goes through the default passes. One that has, such as
those in IRSCHED_DUMP_DIR, is shown as it stands.

The exit status is 0 on success, 1 if the input or the pipeline is refused, and 2 for a bad flag.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import PurePath

from irsched.dialects.graph import GraphOp
from irsched.dialects.irs import graphs_in, parse
from irsched.explain import Explanation, analyse, read_profile
from irsched.passes.editor import GraphPass
from irsched.passes.estimate_costs import cost_of
from irsched.passes.memory import CappedPass
from irsched.passes.pipeline import collector_paused, parse_passes
from irsched.tools.shell import command_parser, read_text, run_command, shown, write_text

_EMITTERS: dict[str, Callable[[Explanation], str]] = {
    "summary": lambda explanation: f"{explanation}\n",
    "html": lambda explanation: explanation.html,
    "trace": lambda explanation: explanation.trace,
}
_BY_SUFFIX = {".json": "trace", ".txt": "summary"}


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = command_parser("irsched-explain", __doc__)
    add = parser.add_argument
    add("files", nargs="*", default=["-"], metavar="file", help="default: standard input")
    add("-p", "--passes", help="as for irsched-opt; '' runs none")
    add("-o", "--output", default="-", help="default: standard output")
    add("--emit", choices=_EMITTERS, help="default: summary, or with -o html; trace for *.json")
    add("--profile", metavar="FILE", help="a Chrome trace from torch's profiler, to compare with")
    add("--extra-memory-bytes", type=int, metavar="N", help="the allowance it is compiled with")
    args = parser.parse_intermixed_args(argv)
    if [*args.files, args.profile].count("-") > 1:
        parser.error("standard input can be read only once")
    if (args.extra_memory_bytes or 0) < 0:
        parser.error("--extra-memory-bytes cannot be negative")
    by_name = _BY_SUFFIX.get(PurePath(args.output).suffix.lower(), "html")
    args.emit = args.emit or ("summary" if args.output == "-" else by_name)
    return args


@collector_paused()
def _run(args: argparse.Namespace) -> int:
    extra = args.extra_memory_bytes
    pipeline = "default" if args.passes is None else args.passes
    passes = parse_passes(pipeline, {"extra_memory_bytes": extra})
    graphs = [x for file in args.files for x in graphs_in(parse(read_text(file), shown(file)))]
    profile = read_profile(read_text(args.profile), shown(args.profile)) if args.profile else None

    def passes_for(graph: GraphOp) -> Sequence[GraphPass]:
        return [] if args.passes is None and any(map(cost_of, graph.steps)) else passes

    known = [] if extra is None else [CappedPass(extra)]
    explanation = Explanation([analyse(x, passes_for(x), known, profile) for x in graphs])
    write_text(args.output, _EMITTERS[args.emit](explanation))
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(lambda: _run(_arguments(argv)))


if __name__ == "__main__":
    sys.exit(main())
