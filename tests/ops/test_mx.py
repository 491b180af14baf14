"""The microscaling kernels against the reference, worked examples and transformers' decoder."""

import math
from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from polykernel import ops
from polykernel.ops.mx.formats import FORMATS
from polykernel.runtime import KERNEL_DTYPES, backends
from support.microscaling import (
    ROUNDINGS,
    assert_dequantizes,
    assert_quantizes,
    assert_same,
    every_code,
    hard_blocks,
)

every_format = pytest.mark.parametrize("format", FORMATS)
every_dtype = pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)


def test_transformers_decodes_the_same_checkpoint(device):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    weight = torch.randn(2, 5, 96, device=device) * torch.logspace(-9, 9, 5, device=device)[:, None]
    values, scales = ops.mx_quantize(weight, format="mxfp4")
    theirs = convert_moe_packed_tensors(values.unflatten(-1, (3, 16)), scales).mT
    assert_same(ops.mx_dequantize(values, scales, format="mxfp4", dtype=torch.bfloat16), theirs)
    assert ((theirs - weight).norm(dim=-1) < 0.2 * weight.norm(dim=-1)).all()


@pytest.mark.parametrize(
    ("numbers", "options", "scale", "expected"),
    [
        ([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, -5], {}, 127, [6, 0, 1, 1, 2, 2, 4, -4]),
        ([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, -5], {"ties": "away"}, 127, [6, 0.5, 1, 1.5, 2, 3, 4, -6]),
        ([7.5, -0.5], {}, 128, [8, -0.0]),
        ([7.5, -0.5], {"scale_rounding": "down"}, 127, [6, -0.5]),
        ([0, -0.0], {}, 0, [0, -0.0]),
        ([2.0**-128, 2.0**-149], {}, 0, [2.0**-128, 0]),
        ([1, math.nan], {}, 255, [math.nan] * 2),
        ([1, -math.inf], {}, 255, [math.nan] * 2),
    ],
)
def test_worked_examples(device, numbers, options, scale, expected):
    values, scales = ops.mx_quantize(torch.tensor(numbers, device=device), format="mxfp4", **options)
    assert scales.tolist() == [scale]
    actual = ops.mx_dequantize(values, scales, format="mxfp4", dtype=torch.float32)
    assert_same(actual.cpu(), torch.tensor(expected, dtype=torch.float32))


@every_dtype
@every_format
def test_hard_blocks_give_the_references_bytes(device, format, dtype):
    blocks = hard_blocks(format, dtype).to(device)
    for scale_rounding, ties in ROUNDINGS if dtype == torch.float32 else ROUNDINGS[:1]:
        assert_quantizes(blocks, format=format, scale_rounding=scale_rounding, ties=ties)
    assert_quantizes(blocks.T, format=format, axis=0)


@every_format
def test_every_half_precision_number(native_device, format):
    bits = torch.arange(-(2**15), 2**15, device=native_device).short()
    for dtype, ordered in product(KERNEL_DTYPES[1:], (bits, bits.view(-1, 64).T.flatten())):
        assert_quantizes(ordered.view(dtype), format=format)


@every_dtype
@every_format
def test_every_code_under_every_scale(device, format, dtype):
    interpreted = backends.forced == "triton" and device.type == "cpu"
    rows = [0, 1, 100, 110, 127, 140, 254, 255] if interpreted else slice(None)
    values, scales = (tensor[rows].to(device) for tensor in every_code(format))
    assert_dequantizes(values, scales, format=format, dtype=dtype)
    assert_dequantizes(values.T, scales.T, format=format, dtype=dtype, axis=0)


@settings(max_examples=30)
@given(st.lists(st.integers(0, 3), max_size=2), st.integers(0, 100), st.data())
def test_any_shape_and_axis(device, others, length, data):
    axis = data.draw(st.integers(0, len(others)))
    format, dtype = data.draw(st.sampled_from(list(FORMATS))), data.draw(st.sampled_from(KERNEL_DTYPES))
    shape = [*others[:axis], length, *others[axis:]]
    gaps = [data.draw(st.sampled_from([0, 0, 1, 8])) for _ in shape]
    whole = torch.full([size + gap for size, gap in zip(shape, gaps, strict=True)], math.nan, dtype=dtype)
    x = whole.to(device)[tuple(map(slice, shape))].copy_(torch.randn(shape))
    values, scales = assert_quantizes(x, format=format, axis=axis - data.draw(st.booleans()) * len(shape))
    assert_dequantizes(values, scales, format=format, dtype=dtype, axis=axis)


@pytest.mark.parametrize("axis", [0, 1])
def test_offsets_beyond_32_bits(device, axis):
    def far_apart(tensor):
        strides = (2**31 // (len(tensor) - 1) + 16, 1)
        return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=device).copy_(tensor)

    x = torch.randn(6, 64, device=device, dtype=torch.float16)
    values, scales = assert_quantizes(far_apart(x), format="mxfp4", axis=axis)
    assert_dequantizes(far_apart(values), scales, format="mxfp4", dtype=x.dtype, axis=axis)


@pytest.mark.parametrize(("format", "axis"), [("mxfp4", 1), ("mxfp8_e4m3", 1), ("mxfp8_e4m3", 0)])
def test_more_than_two_to_the_31_elements(gpu, format, axis):
    def last_rows(x):
        values, scales = ops.mx_quantize(x, format=format, axis=axis)
        return ops.mx_dequantize(values, scales, format=format, dtype=x.dtype, axis=axis)[-64:].clone()

    x = torch.randn(2**19 + 64, 4096, device=gpu, dtype=torch.bfloat16)
    assert_same(last_rows(x), last_rows(x[-64:].clone()))
    del x
    torch.get_device_module(gpu).empty_cache()


def test_float64_is_rounded_once_and_saturates():
    x = torch.tensor([[6, 2.5 + 1e-12], [1e300, -1e300]], dtype=torch.float64)
    values, scales = ops.mx_quantize(x, format="mxfp4")
    actual = ops.mx_dequantize(values, scales, format="mxfp4", dtype=torch.float64)
    assert actual.tolist() == [[6, 3], [6 * 2.0**127, -6 * 2.0**127]]


def test_cuda_graph_capture(gpu):
    if gpu.type != "cuda":
        pytest.skip("needs CUDA graphs")

    def convert(x):
        values, scales = ops.mx_quantize(ops.clamped_swiglu(x), format="mxfp4")
        return ops.mx_dequantize(values, scales, format="mxfp4", dtype=x.dtype)

    x, graph = torch.randn(4, 128, device=gpu), torch.cuda.CUDAGraph()
    convert(x)
    with torch.cuda.graph(graph):
        result = convert(x)
    x.normal_()
    graph.replay()
    assert_same(result, convert(x))


def test_a_round_trip_compiles_once_for_all_lengths_and_maps(native_device):
    def round_trip(x, format="mxfp8_e4m3"):
        return ops.mx_dequantize(*ops.mx_quantize(x, format=format), format=format, dtype=x.dtype)

    torch.compiler.reset()
    compiled = torch.compile(round_trip, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (40, 96, 131):
        x = torch.randn(3, length, device=native_device, requires_grad=True)
        with torch.compiler.set_stance("default" if length == 40 else "fail_on_recompile"):
            assert_same(compiled(x), round_trip(x))
    assert_same(torch.vmap(round_trip)(x, format="mxfp4"), round_trip(x, "mxfp4"))
