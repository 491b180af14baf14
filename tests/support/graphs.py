"""CUDA graphs for the CPU, where a list of torch's operators stands in for one."""

import ctypes
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from polykernel.layers import buckets
from polykernel.layers.attention import calls
from polykernel.layers.decode import cache, decoder
from polykernel.layers.decode import cuda as decoding
from polykernel.layers.stack import capture, cuda


class Tape(TorchDispatchMode):
    """As a graph does, it repeats the operators on the same memory, and runs no Python of the model's."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not func.is_view and "empty" not in func.__name__:
            self.steps.append(
                (func, *_pytree.tree_map_only(torch.Tensor, alias, (args, kwargs or {}, result)))
            )
        return result

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for func, args, kwargs, result in self.steps:
                for old, new in zip(*map(_pytree.tree_leaves, (result, func(*args, **kwargs))), strict=True):
                    if isinstance(old, torch.Tensor):
                        old.copy_(new)


def alias(x):
    return torch.empty(0, dtype=x.dtype).set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())


@contextmanager
def taping(_, graphs):
    with Tape() as tape:
        yield
    graphs.append(tape)


def attend_on_device(q, k, v, cu_seqlens, sees, scale):
    """As the flash kernel, it reads the bounds when it runs."""
    places = torch.arange(len(q))
    documents, distances = torch.bucketize(places, cu_seqlens, right=True), places[:, None] - places
    mask = (documents[:, None] == documents) & (distances.abs() < (sees.window or len(q)))
    mask = mask & (distances >= 0) if sees.causal else mask
    heads = (x.transpose(0, 1)[None] for x in (q, k, v))
    output = torch.nn.functional.scaled_dot_product_attention(*heads, mask, scale=scale, enable_gqa=True)
    return output[0].transpose(0, 1)


@pytest.fixture
def graph_device(native_device, monkeypatch):
    """A device that always seems to wait for the host."""
    monkeypatch.setattr(cuda, "mark", lambda _: SimpleNamespace(query=lambda: True))
    monkeypatch.setattr(cuda, "has_room_to_grow", lambda *_: False)
    if native_device.type == "cpu":
        monkeypatch.setattr(cuda, "has_graphs", lambda _: True)
        monkeypatch.setattr(cuda, "_generator", lambda _: torch.default_generator)
        monkeypatch.setattr(capture, "Recorder", type("Recorder", (), {"recording": taping}))
        monkeypatch.setattr(capture, "side_stream", nullcontext)
        monkeypatch.setattr(capture, "borrowed", alias)
        monkeypatch.setattr(capture, "free_bytes", lambda _: 2**40)
        monkeypatch.setattr(capture, "used_bytes", lambda _: 0)
        monkeypatch.setattr(calls, "has_flash", lambda *_: True)
        monkeypatch.setattr(calls, "attend_on_device", attend_on_device)
    elif not cuda.has_graphs(native_device):
        pytest.skip("needs CUDA graphs")
    return native_device


def at_the_address_of(x):
    return torch.frombuffer((ctypes.c_char * x.nbytes).from_address(x.data_ptr()), dtype=x.dtype).view(
        x.shape
    )


class Rerun:
    """Like a graph, it knows only its inputs' addresses, and runs no Python of the model's."""

    def __init__(self, _):
        self.run = None

    def capture(self, program, inputs):
        outputs = [torch.empty(each.shape, dtype=each.dtype) for each in program.outputs]
        addresses = {name: at_the_address_of(x) for name, x in inputs.items()}
        self.run = lambda: torch._foreach_copy_(outputs, program.run(addresses))
        return outputs

    def replay(self):
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            self.run()


@contextmanager
def decoding_on(device):
    if device.type != "cpu":
        yield
        return
    with (
        mock.patch.object(decoding, "has_graphs", lambda _: True),
        mock.patch.object(decoding, "Graph", Rerun),
    ):
        yield


@pytest.fixture(params=["graph", pytest.param("host", marks=pytest.mark.slow)])
def place(request, native_device, monkeypatch):
    """A device that captures, or the CPU as users get it, with caches that grow in each call."""
    monkeypatch.setattr(buckets, "LEAST_STEP", 16)
    monkeypatch.setattr(cache, "LEAST_ROOM", 8)
    if request.param == "host":
        if native_device.type != "cpu":
            pytest.skip("only the CPU replays on the host")
        monkeypatch.setattr(decoder, "WORTH_A_TRACE_ON_HOST", decoder.WORTH_A_TRACE)
        yield native_device
        return
    with decoding_on(native_device):
        if not decoding.has_graphs(native_device):
            pytest.skip("needs CUDA graphs")
        yield native_device


only_in_graphs = pytest.mark.parametrize("place", ["graph"], indirect=True)
only_on_host = pytest.mark.parametrize("place", ["host"], indirect=True)
