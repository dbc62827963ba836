"""Starting ranks is slow, so the first test of each mode runs all selected cases in one job."""

import faulthandler

import pytest
import torch
import torch.distributed as dist

from cases.collective import CASES
from gpu_compilation import compiling_too
from irsched.runtime import interpreter
from irsched.runtime.ranks import RankError, run_on_local_ranks

pytestmark = pytest.mark.xdist_group("collective_cases")

CASE_TIMEOUT_S = 180


def check_on_this_rank(names, device, backend, passed):
    # A rank inherits the mode's environment variables, but not its patch.
    interpreter.interpreted = compiling_too(interpreter.interpreted)
    for name in names:
        # A rank that hangs prints its stack and exits, which ends the job.
        faulthandler.dump_traceback_later(CASE_TIMEOUT_S, exit=True)
        torch._dynamo.reset()
        CASES[name].check(device, backend, dist.get_rank())
        (passed / f"{name}.{dist.get_rank()}").touch()
        dist.barrier()


def find_problems(names, device, backend, passed):
    """Maps each case that fails to its error. A failure ends the job, and a new one takes over."""
    problems = {}
    while names:
        try:
            run_on_local_ranks(
                check_on_this_rank,
                2,
                *(names, device, backend, passed),
                device=device,
                timeout_s=CASE_TIMEOUT_S * (len(names) + 1),
            )
            break
        except RankError as error:
            unfinished = [name for name in names if len(list(passed.glob(f"{name}.*"))) < 2]
            culprit, *names = unfinished or names[-1:]
            problems[culprit] = str(error)
    return problems


@pytest.fixture(scope="module")
def problems_by_mode():
    return {}


@pytest.fixture
def problems(request, mode, backend, problems_by_mode, tmp_path):
    key = request.node.callspec.params["mode"]
    if key not in problems_by_mode:
        selected = [
            item.callspec.params for item in request.session.items if item.path == request.path
        ]
        names = [params["name"] for params in selected if params["mode"] == key]
        problems_by_mode[key] = find_problems(names, mode, backend, tmp_path)
    return problems_by_mode[key]


@pytest.mark.parametrize("name", CASES)
def test_matches_eager(name, problems):
    if name in problems:
        pytest.fail(problems[name], pytrace=False)
