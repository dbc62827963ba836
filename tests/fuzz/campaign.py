"""Checks many seeds in worker processes, so that a crash or a hang costs only one program."""

import faulthandler
import gc
import json
import logging
import re
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass, replace
from pathlib import Path

import torch
import torch.distributed as dist

from irsched.runtime.ranks import RankError, run_on_local_ranks

from .generate import generate
from .program import Program
from .reduce import reduce
from .referee import accepts
from .trial import Failure, Options, Trial, from_all_ranks

# A program that takes this many times the timeout of a collective is taken to hang.
WATCHDOG = 4


@dataclass(frozen=True)
class Outcome:
    seed: int
    verdict: str  # "passed", "failed" or "torch"
    summary: str = ""
    report: str = ""


def reduced(trial: Trial, failure: Failure, ours: bool, tick) -> tuple[Trial, Failure]:
    deadline = time.monotonic() + trial.options.reduce_s

    def still_fails(program: Program) -> bool:
        nonlocal failure
        tick()
        if any(from_all_ranks(time.monotonic() > deadline)):
            return False
        candidate = replace(trial, program=program)
        found = accepts(program, trial.options.ranks) and candidate.run()
        if not found or not found.resembles(failure) or (ours and candidate.fault_of_torch(found)):
            return False
        failure = found
        return True

    return replace(trial, program=reduce(trial.program, still_fails)), failure


def check(seed: int, options: Options, tick=lambda: None) -> Outcome:
    """Generates, compares and if need be reduces one program, calling `tick` before each step."""
    tick()
    trial = Trial(seed, generate(seed, options.setting), options)
    if not (failure := trial.run()):
        return Outcome(seed, "passed")
    theirs = trial.fault_of_torch(failure)
    verdict, shown, report = "torch" if theirs else "failed", theirs, ""
    if options.show_torch or not theirs:
        trial, shown = reduced(trial, failure, not theirs, tick)
        report = f"{shown.details}\n\n{trial.script}"
    return Outcome(seed, verdict, f"{shown.kind}: {shown.summary}", report)


def show(outcome: Outcome) -> None:
    if outcome.report:
        whose = " (torch's fault)" if outcome.verdict == "torch" else ""
        print(f"#### seed {outcome.seed}{whose} {outcome.summary}\n{outcome.report}", flush=True)


def work(seeds: Sequence[int], options: Options, journal: Path) -> None:
    """The life of one rank of one job. Rank 0 records each outcome."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)  # torch logs the errors that it goes on to raise
    torch._dynamo.reset()
    gc.freeze()  # or each collection would walk all of torch

    def tick() -> None:
        faulthandler.dump_traceback_later(WATCHDOG * options.timeout_s, exit=True)

    faulthandler.enable()
    with journal.open("a", buffering=1) as file:
        for seed in seeds:
            outcome = check(seed, options, tick)
            if dist.get_rank() == 0:
                show(outcome)
                print(json.dumps(astuple(outcome)), file=file)
            if options.device == "cuda" and outcome.verdict != "passed":
                # A fault on the device is sticky, so leave the other seeds to a new process.
                try:
                    torch.cuda.synchronize()
                except RuntimeError:
                    break
    faulthandler.cancel_dump_traceback_later()
    gc.unfreeze()


def job(seeds: Sequence[int], options: Options) -> list[Outcome]:
    outcomes = []
    while rest := seeds[len(outcomes) :]:
        with tempfile.NamedTemporaryFile("r") as journal:
            crash, arguments = None, (rest, options, Path(journal.name))
            try:
                run_on_local_ranks(
                    work, options.ranks, *arguments, device=options.device, timeout_s=10**6
                )
            except RankError as error:
                if "KeyboardInterrupt" in (crash := str(error)):
                    raise
            outcomes += [Outcome(*json.loads(line)) for line in journal]
        if crash and len(outcomes) < len(seeds):
            seed = seeds[len(outcomes)]
            script = Trial(seed, generate(seed, options.setting), options).script
            summary = f"crashes or hangs: {crash.splitlines()[-1]}"
            outcomes.append(Outcome(seed, "failed", summary, f"{crash}\n\n{script}"))
            show(outcomes[-1])
    return outcomes


def campaign(seeds: Sequence[int], options: Options, jobs: int = 1) -> list[Outcome]:
    with ThreadPoolExecutor(jobs) as pool:
        shares = pool.map(lambda first: job(seeds[first::jobs], options), range(jobs))
        return sorted((o for share in shares for o in share), key=lambda outcome: outcome.seed)


def summarise(outcomes: Sequence[Outcome]) -> str:
    """Every seed that did not pass, grouped by whose fault it is and by what happened."""
    seeds = defaultdict(list)
    for outcome in outcomes:
        if outcome.verdict != "passed":
            gist = re.sub(r"\b\d+\b", "N", outcome.summary.split(": got ")[0])
            seeds[outcome.verdict, gist[:130]].append(outcome.seed)
    lines = [
        f"{verdict}: {gist}\n    seeds {' '.join(map(str, group))}"
        for (verdict, gist), group in sorted(seeds.items(), reverse=True)
    ]
    verdicts = [outcome.verdict for outcome in outcomes]
    total = (
        f"{len(verdicts)} programs: {verdicts.count('passed')} passed, "
        f"{verdicts.count('failed')} failed, {verdicts.count('torch')} hit faults of torch's own"
    )
    return "\n".join([*lines, total])
