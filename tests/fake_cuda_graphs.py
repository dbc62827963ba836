"""CUDA graphs for CPU tensors: a replay computes at the addresses that were recorded."""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

from irsched.runtime import recording
from irsched.runtime.cuda_graphs import Replayer
from irsched.runtime.loader import load


def _bytes(x):
    return x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage())


def _at_its_address(x):
    """Gives a tensor that sees what lies there later, and keeps nothing alive."""
    span = x.untyped_storage().nbytes() - x.storage_offset() * x.itemsize
    storage = torch._C._construct_storage_from_data_pointer(x.data_ptr(), x.device, span)
    return x.new_empty(0).set_(storage, 0, x.shape, x.stride())


class Graph:
    recording = None

    def pool(self):
        return None

    def record(self, run, interface, args):
        """Like a real recording, it has no effect."""
        self.run, self.aliased = run, interface.aliased
        self.inputs = [_at_its_address(x) if torch.is_tensor(x) else x for x in args]
        before, state = {n: args[n].clone() for n in interface.written}, torch.get_rng_state()
        self.outputs = run(list(args))
        torch.set_rng_state(state)
        for n, value in before.items():
            args[n].copy_(value)
        self.pooled = args  # among which are the fixed places of inputs
        return self.outputs

    def replay(self):
        results = self.run(list(self.inputs))
        for output, result, lent in zip(self.outputs, results, self.aliased, strict=True):
            if torch.is_tensor(output) and lent is None:
                _bytes(output).copy_(_bytes(result))


@contextmanager
def _recording(graph, *args, **kwargs):
    with mock.patch.object(Graph, "recording", graph):
        yield


def _load(version, device, replay):
    run, interface = load(version, device), version.interface

    def recordable(args):
        return Graph.recording.record(run, interface, args) if Graph.recording else run(args)

    return Replayer(interface, recordable) if replay and interface.replayable else run


@contextmanager
def cuda_graphs_on_the_cpu():
    stream = SimpleNamespace(device=torch.device("cpu"), device_index=0, cuda_stream=0)
    fakes = {
        torch.cuda: {
            "CUDAGraph": Graph,
            "graph": _recording,
            "current_device": lambda: 0,
            "current_stream": lambda: stream,
            "is_current_stream_capturing": lambda: False,
            "get_sync_debug_mode": lambda: 0,
            "set_sync_debug_mode": lambda mode: None,
        },
        torch._C: {
            "_cuda_getCurrentRawStream": lambda device: 0,
            "_cuda_set_sync_debug_mode": lambda mode: None,
        },
        recording: {"_recording_stream": lambda device: stream},
    }
    with ExitStack() as stack:
        stack.enter_context(mock.patch("irsched.program.load", _load))
        for owner, attributes in fakes.items():
            stack.enter_context(mock.patch.multiple(owner, **attributes))
        yield
