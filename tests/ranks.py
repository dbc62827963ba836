"""Runs many test functions in one job of ranks, since starting ranks is slow."""

import faulthandler

import pytest
import torch
import torch.distributed as dist

import quick  # noqa: F401
from gpu_compilation import compiling_too
from irsched.dialects.irs import graphs_in, parse
from irsched.passes.agreement import check_agreement
from irsched.runtime import interpreter
from irsched.runtime.ranks import RankError, run_on_local_ranks
from programs import compiled_programs

TIMEOUT_S = 180


def _check_on_this_rank(check, names, args, passed):
    # A rank inherits the mode's environment variables, but not its patch.
    interpreter.interpreted = compiling_too(interpreter.interpreted)
    for name in names:
        # A rank that hangs prints its stack and exits, which ends the job.
        faulthandler.dump_traceback_later(TIMEOUT_S, exit=True)
        torch._dynamo.reset()
        with compiled_programs() as compiled:
            checkable = check(name, *args) is not False
        texts = [program.ir for program in compiled]
        dist.all_gather_object(programs := [None] * dist.get_world_size(), texts)
        if checkable:
            check_agreement([graphs_in(parse("".join(x))) if x else [] for x in programs])
        (passed / f"{name}.{dist.get_rank()}").touch()
        dist.barrier()


def find_problems(check, names, ranks, device, args, passed):
    """Maps each name that fails to its error. A failure ends the job, and a new one takes over."""
    problems = {}
    while names:
        try:
            timeout_s = TIMEOUT_S * (len(names) + 1)
            job = (check, names, (device, *args), passed)
            run_on_local_ranks(_check_on_this_rank, ranks, *job, device=device, timeout_s=timeout_s)
            break
        except RankError as error:
            unfinished = [name for name in names if len(list(passed.glob(f"{name}.*"))) < ranks]
            culprit, *names = unfinished or names[-1:]
            problems[culprit] = str(error)
    return problems


_PROBLEMS = {}


def assert_passes(request, check, ranks, device, *args):
    """For a test with the parameters `name` and `mode`: calls `check(name, device, *args)` on every
    rank. All that irsched compiles meanwhile must pass irsched-check, unless `check` gives False.
    """
    params = request.node.callspec.params
    key = (request.node.originalname, request.path, params["mode"])
    if key not in _PROBLEMS:
        selected = [x for x in request.session.items if (x.originalname, x.path) == key[:2]]
        names = [x.callspec.params["name"] for x in selected if x.callspec.params["mode"] == key[2]]
        folder = request.getfixturevalue("tmp_path")
        _PROBLEMS[key] = find_problems(check, names, ranks, device, args, folder)
    if params["name"] in _PROBLEMS[key]:
        pytest.fail(_PROBLEMS[key][params["name"]], pytrace=False)
