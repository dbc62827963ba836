"""Compares random programs with eager, and prints a short script for each one that fails."""

import argparse
import sys
import time
from pathlib import Path

# Import the tests' modules by the names that pytest gives them.
sys.path.insert(0, str(Path(__file__).parent.parent))

from fuzz.campaign import WATCHDOG, campaign, summarise
from fuzz.trial import PIPELINES, ROUTES, Options


def seeds(text: str) -> range:
    first, _, stop = text.partition(":")
    if not (chosen := range(int(first), int(stop or int(first) + 1))):
        raise ValueError(text)
    return chosen


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    add = parser.add_argument
    add("--seeds", type=seeds, default="0:100", help="A:B, without B, or one seed (0:100)")
    add("--via", choices=ROUTES, default="compile", help="how to compile (compile)")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--interpret", action="store_true", help="interpret the kernels, programs shuffled")
    add("--large", action="store_true", help="sizes with many blocks, for the GPU")
    add("--dynamic", action="store_true", help="dynamic=True, and two sizes where possible")
    add("--backward", action="store_true", help="compare gradients too")
    add("--ranks", type=int, choices=range(1, 5), default=1, help="above 1, adds collectives")
    add("--jobs", type=int, default=1, help="programs checked at once")
    add("--passes", help="one pipeline for every program; {seed=N} and {seed=M} are filled in")
    add(
        "--timeout",
        type=float,
        default=Options.timeout_s,
        help=f"seconds until a collective hangs; a program has {WATCHDOG} times as long (30)",
    )
    add("--reduce", type=float, default=Options.reduce_s, help="seconds to reduce a failure (60)")
    add("--show-torch", action="store_true", help="reduce and print torch's own faults too")
    args = parser.parse_args()
    if (args.dynamic or args.backward) and not ROUTES[args.via].dynamo:
        parser.error("--dynamic and --backward need --via compile or aot_eager")
    if args.jobs < 1:
        parser.error("--jobs must be at least 1")

    options = Options(
        route=ROUTES[args.via],
        device=args.device,
        interpret=args.interpret,
        large=args.large,
        dynamic=args.dynamic,
        backward=args.backward,
        ranks=args.ranks,
        pipelines=(args.passes,) if args.passes else PIPELINES,
        timeout_s=args.timeout,
        reduce_s=args.reduce,
        show_torch=args.show_torch,
    )
    start = time.monotonic()
    outcomes = campaign(args.seeds, options, args.jobs)
    print(f"{summarise(outcomes)}, in {time.monotonic() - start:.0f} s")
    return any(outcome.verdict == "failed" for outcome in outcomes)


if __name__ == "__main__":
    sys.exit(main())
