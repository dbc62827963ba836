from contextlib import contextmanager
from unittest import mock

from irsched.program import Program


@contextmanager
def compiled_programs():
    """Collects the programs that are compiled meanwhile, by whichever interface."""
    programs, create = [], Program.__init__

    def recorded(self, *args, **kwargs):
        create(self, *args, **kwargs)
        programs.append(self)

    with mock.patch.object(Program, "__init__", recorded):
        yield programs
