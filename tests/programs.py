from contextlib import contextmanager
from unittest import mock

import pytest

from irsched.program import Program

# For long tests that add no new kind of kernel.
not_interpreted = pytest.mark.parametrize(
    "mode", ["aten", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)

# For long tests, whose kernels other tests cover one by one.
slow_when_interpreted = pytest.mark.parametrize(
    "mode",
    [
        "aten",
        pytest.param("triton", marks=pytest.mark.slow),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ],
    indirect=True,
)


@contextmanager
def compiled_programs():
    """Collects the programs that are compiled meanwhile, by whichever interface."""
    programs, create = [], Program.__init__

    def recorded(self, *args, **kwargs):
        create(self, *args, **kwargs)
        programs.append(self)

    with mock.patch.object(Program, "__init__", recorded):
        yield programs
