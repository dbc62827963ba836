"""Programs after public bug reports, each with a hazard that a compiler once got wrong.

A case takes a `Source` of tensors and returns a function, then the arguments of each call to it:

    @CASES.add(twice=True)
    def add_own_flip(g):
        '''The hazard, in one line, and the report that it comes from.'''
        return lambda x: x.add_(x.flip(0)), (g.randn(*BIG),)
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from against_eager import assert_same, compiler, observe

# A race between the programs of a kernel shows only when there are many of them.
BIG = (1024, 2048)


class Source:
    """Random tensors on the default device: equal in every build, different on every rank."""

    def __init__(self, device, rank):
        self.rank = rank
        self._rng = torch.Generator(device).manual_seed(20 + rank)

    def randn(self, *shape, grad=False):
        return torch.randn(shape, generator=self._rng, requires_grad=grad)

    def randint(self, high, *shape):
        return torch.randint(high, shape, generator=self._rng)

    def distinct(self, high, count):
        """`count` different indices below `high`."""
        return torch.randperm(high, generator=self._rng)[:count].clone()


@dataclass(frozen=True)
class Case:
    build: Callable
    dynamic: bool = False  # passed on to torch.compile
    twice: bool = False  # repeat the calls on the same, possibly mutated, arguments
    backward: bool = False  # run backward after each call and compare the inputs' gradients
    strides: bool = False  # compare the strides of the outputs too

    def check(self, device, backend="irsched", rank=0, **options):
        """Asserts that the backend, given these options, does what eager does."""
        want = self._observe(device, rank, None)
        with torch._dynamo.config.patch(
            capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True
        ):
            got = self._observe(device, rank, compiler(backend, dynamic=self.dynamic, **options))
        assert_same(got, want)

    def _observe(self, device, rank, compile):
        with torch.device(device):
            fn, *calls = self.build(Source(device, rank))
        return observe(fn, calls * (2 if self.twice else 1), compile, self.backward, self.strides)


class Cases(dict):
    """Cases by name."""

    def add(self, **fields):
        def register(build):
            self[build.__name__] = Case(build, **fields)
            return build

        return register
