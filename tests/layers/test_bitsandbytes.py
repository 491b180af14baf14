"""What `layers/linear/bitsandbytes.py` makes of the real library's layers."""

import functools
import gc
import weakref

import pytest
import torch
from torch.nn.functional import linear

from polykernel.layers.linear import bitsandbytes as ours
from polykernel.layers.linear.bitsandbytes import is_4bit, quantized_weight
from polykernel.runtime import KERNEL_DTYPES, backends

bnb = pytest.importorskip("bitsandbytes")


@pytest.fixture(autouse=True)
def unconfirmed(monkeypatch):
    monkeypatch.setattr(ours, "_tables", {})
    with torch.compiler.set_stance("force_eager"):  # On the CPU, bitsandbytes compiles for odd shapes.
        yield


def layer_and_input(device, shape=(48, 128), dtype=torch.float32, block=64, **options):
    options = {"compute_dtype": dtype, "quant_type": "nf4", "bias": False} | options
    layer = bnb.nn.Linear4bit(*shape[::-1], **options)
    layer.weight.blocksize = block
    return layer.to(device), torch.randn(5, shape[1], device=device)


def dequantized(layer, dtype):
    layer.weight.quant_state.dtype = dtype
    return bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)


def assert_unpacks(layer, x, dtype):
    weight = quantized_weight(layer, x)
    assert (weight.shape, weight.dtype) == ((layer.out_features, layer.in_features), dtype)
    assert torch.equal(weight.to(dtype), dequantized(layer, dtype))
    assert [table is not None for table in ours._tables.values()] == [backends.forced == "triton"]


@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_each_format_gives_the_librarys_bits(device, kind, nested, dtype):
    assert_unpacks(*layer_and_input(device, dtype=dtype, quant_type=kind, compress_statistics=nested), dtype)


@pytest.mark.parametrize(
    "options",
    [
        {"shape": (7, 37)},
        {"shape": (130, 200), "block": 32},
        {"block": 256},
        {"quant_storage": torch.bfloat16},
        {"quant_storage": torch.float32},
    ],
    ids=str,
)
def test_sizes_and_storage(device, options):
    assert_unpacks(*layer_and_input(device, **options), torch.float32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_it_is_the_layers_own_product(device, dtype):
    layer, x = layer_and_input(device, dtype=dtype, bias=True)
    expected, weight = layer(x), quantized_weight(layer, x)
    found = linear(x.to(weight.dtype), weight.to(weight.dtype), layer.bias).to(x.dtype)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5 if dtype == torch.float32 else 3e-2)
    for other in (*KERNEL_DTYPES, torch.float64):
        assert torch.equal(weight.to(other), weight.to(dtype).to(other))


def test_it_draws_nothing_and_holds_no_module(device):
    layer, x = layer_and_input(device)
    alive, weight = weakref.ref(layer), quantized_weight(layer, x.requires_grad_())
    del layer
    gc.collect()
    torch.manual_seed(1)
    with torch.inference_mode(), torch.autocast(device.type, torch.bfloat16):
        first = weight.to(torch.float32)
    drawn = torch.rand(2), torch.rand(2, device=device)
    torch.manual_seed(1)
    torch.testing.assert_close(drawn, (torch.rand(2), torch.rand(2, device=device)), rtol=0, atol=0)
    second = weight.to(torch.float32)
    assert alive() is None
    assert torch.equal(first, second) and first.data_ptr() != second.data_ptr() and not second.requires_grad


def test_a_library_that_unpacks_otherwise_does_the_work(device, monkeypatch):
    layer, x = layer_and_input(device)
    original = bnb.functional.dequantize_4bit
    monkeypatch.setattr(bnb.functional, "dequantize_4bit", lambda *args: original(*args).flip(0))
    assert torch.equal(quantized_weight(layer, x).to(torch.float32), dequantized(layer, torch.float32))


def set_data(layer, change):
    layer.weight.data = change(layer.weight.data)


CHANGES = {
    "no state": lambda layer: setattr(layer.weight, "quant_state", None),
    "a plain parameter": lambda layer: setattr(layer, "weight", torch.nn.Parameter(layer.weight.data, False)),
    "a shard": lambda layer: set_data(layer, lambda data: data[:100]),
    "transposed storage": lambda layer: set_data(layer, torch.t),
    "a transposed matrix": lambda layer: setattr(layer.weight.quant_state, "shape", torch.Size((128, 48))),
    "repacked": lambda layer: setattr(layer.weight.quant_state, "packing_format_for_cpu", True),
    "scales elsewhere": lambda layer: layer.weight.quant_state.to("meta"),
    "other groups": lambda layer: setattr(layer.weight.quant_state.state2, "blocksize", 128),
    "float64": lambda layer: setattr(layer, "compute_dtype", torch.float64),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_anything_unusual_is_left_to_the_layer(native_device, change):
    layer, x = layer_and_input(native_device)
    assert quantized_weight(layer, x) is not None
    change(layer)
    assert quantized_weight(layer, x) is None


def test_unusual_inputs_are_left_to_the_layer(native_device):
    layer, x = layer_and_input(native_device)
    assert [quantized_weight(layer, each) for each in (x[:0], x[:, 1:], x[0, 0], x.to("meta"))] == [None] * 4
    assert quantized_weight(bnb.nn.Linear4bit(128, 48, compute_dtype=torch.float32), x) is None


@pytest.mark.parametrize(
    "options", [{"compute_dtype": None}, {"dtype": torch.bfloat16, "bias": True}], ids=str
)
def test_a_call_that_changes_the_layer_is_left_to_it(native_device, options):
    layer, x = layer_and_input(native_device, **options)
    assert quantized_weight(layer, x) is None
    layer(x)
    assert quantized_weight(layer, x).dtype == layer.compute_dtype


def test_a_call_that_would_repack_is_left_to_the_layer(native_device):
    layer, x = layer_and_input(native_device)
    layer.eval().support_avx512bf16_for_cpu = True
    assert (quantized_weight(layer, x) is None) == x.is_cpu
    assert quantized_weight(layer, x.requires_grad_()) is not None


def test_only_the_librarys_own_forward_counts(monkeypatch):
    class Doubled(bnb.nn.Linear4bit):
        def forward(self, x):
            return 2 * super().forward(x)

    layer = bnb.nn.LinearNF4(64, 64)
    assert is_4bit(layer)
    assert not any(map(is_4bit, (Doubled(64, 64), torch.nn.Linear(2, 2), bnb.nn.Linear8bitLt(64, 64), None)))
    for owner, name in ((bnb.nn.Linear4bit, "forward"), (bnb, "matmul_4bit")):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, functools.wraps(getattr(owner, name))(lambda *args, **kwargs: None))
            assert not is_4bit(layer)


def test_it_does_not_import_the_library(run_python):
    code = "from polykernel.layers.linear.bitsandbytes import *; assert not is_4bit(torch.nn.Linear(1, 1))"
    done = run_python(f"import sys, torch; {code}; assert 'bitsandbytes' not in sys.modules")
    assert done.returncode == 0, done.stderr
