"""Saves the tests work of torch's that none of them looks at."""

import atexit
import gc
import multiprocessing
import os
from multiprocessing.context import ForkServerProcess
from types import SimpleNamespace

# Triton decides on import whether its own library (tl.sum, ...) is interpreted, and could then
# compile nothing. Import it before any test sets the variable.
os.environ.pop("TRITON_INTERPRET", None)

import torch._dynamo.guards
import triton  # noqa: F401

import irsched.frontend.dynamo  # noqa: F401

torch._dynamo.guards.profile_guard_manager = lambda *_: 0.0  # flushes the CPU's caches, for a log
torch._dynamo.config.run_gc_after_compile = False
gc.freeze()
atexit.register(gc.unfreeze)  # or Triton reports its types as leaked
gc.set_threshold(50_000)
multiprocessing.set_forkserver_preload([__name__])


class _Rank(ForkServerProcess):
    def start(self):
        self.environment = dict(os.environ)
        super().start()

    def run(self):
        os.environ.clear()
        os.environ.update(self.environment)
        super().run()


# A rank from here has torch imported already, which takes longer than most jobs.
FORKED = SimpleNamespace(Pipe=multiprocessing.Pipe, Process=_Rank)
