import pytest

from cases.local import CASES


@pytest.mark.parametrize("name", CASES)
def test_matches_eager(name, mode, backend):
    CASES[name].check(mode, backend)
