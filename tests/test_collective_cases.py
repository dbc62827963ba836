import pytest
import torch.distributed as dist

from cases.collective import CASES
from ranks import assert_passes

pytestmark = pytest.mark.xdist_group("collective_cases")


def check(name, device, backend):
    CASES[name].check(device, backend, dist.get_rank())


@pytest.mark.parametrize("name", CASES)
def test_matches_eager(name, mode, backend, request):
    assert_passes(request, check, 2, mode, backend)
