"""The microscaling conversions: the reference against three judges, and the kernels against the reference."""

import math
from itertools import product

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from polykernel import ops
from polykernel.ops.mx import reference
from polykernel.ops.mx.formats import FORMATS
from polykernel.runtime import KERNEL_DTYPES
from support.microscaling import (
    ROUNDINGS,
    assert_dequantizes,
    assert_quantizes,
    assert_same,
    every_code,
    hard_blocks,
)

ELEMENTS = {
    "mxfp4": ml_dtypes.float4_e2m1fn,
    "mxfp8_e4m3": ml_dtypes.float8_e4m3fn,
    "mxfp8_e5m2": ml_dtypes.float8_e5m2,
}
every_format = pytest.mark.parametrize("format", FORMATS)
every_dtype = pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)


def codes_of(values, format):
    codes = values.view(torch.uint8).numpy()
    return np.stack([codes & 15, codes >> 4], -1).reshape(len(codes), -1) if format == "mxfp4" else codes


def scale_exponent(largest, info, rounding):
    """Section 6.3 of the specification, and if asked the next power of two where that would clip."""
    exponent = max(math.frexp(largest)[1] - info.maxexp, -127) if largest else -127
    return exponent + (rounding == "up" and largest > math.ldexp(info.max, exponent))


@pytest.mark.parametrize(("scale_rounding", "ties"), ROUNDINGS)
@every_format
def test_the_reference_quantizes_as_the_specification_and_ml_dtypes_do(format, scale_rounding, ties):
    blocks, info = hard_blocks(format, torch.float32), ml_dtypes.finfo(ELEMENTS[format])
    blocks = blocks[blocks.isfinite().all(-1)]
    exponents = np.array([[scale_exponent(x, info, scale_rounding)] for x in blocks.abs().amax(-1).tolist()])
    scaled = np.ldexp(blocks.double().numpy(), -exponents).astype(np.float32)
    assert scale_rounding == "down" or np.abs(scaled).max() == info.max
    elements = scaled.clip(-float(info.max), float(info.max))
    nearest = elements.astype(ELEMENTS[format])
    if ties == "away":  # At a tie, the mirror image of the nearest is an element too.
        mirror = 2 * elements.astype(np.float64) - nearest.astype(np.float64)
        outer = (mirror.astype(ELEMENTS[format]).astype(np.float64) == mirror) & (abs(mirror) > abs(elements))
        nearest = np.where(outer, mirror.astype(ELEMENTS[format]), nearest)
    values, scales = reference.mx_quantize(blocks, format=format, scale_rounding=scale_rounding, ties=ties)
    np.testing.assert_array_equal(scales.numpy(), exponents + 127)
    np.testing.assert_array_equal(codes_of(values, format), nearest.view(np.uint8))


@every_format
def test_the_reference_dequantizes_as_ml_dtypes_does(format):
    values, scales = every_code(format)
    elements = codes_of(values, format).view(ELEMENTS[format]).astype(np.float64)
    factors = scales.numpy().view(ml_dtypes.float8_e8m0fnu).astype(np.float64).repeat(32, -1)
    actual = reference.mx_dequantize(values, scales, format=format, dtype=torch.float64)
    assert_same(actual, torch.from_numpy(elements * factors))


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
    rows = slice(None) if dtype == torch.float32 else [0, 1, 100, 110, 127, 140, 254, 255]
    values, scales = (tensor[rows].to(device) for tensor in every_code(format))
    assert_dequantizes(values, scales, format=format, dtype=dtype)
    assert_dequantizes(values[-40:].T, scales[-40:].T, format=format, dtype=dtype, axis=0)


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


def test_a_round_trip_compiles_once_for_all_lengths_and_maps(native_device):
    def round_trip(x):
        return ops.mx_dequantize(*ops.mx_quantize(x, format="mxfp8_e4m3"), format="mxfp8_e4m3", dtype=x.dtype)

    torch.compiler.reset()
    compiled = torch.compile(round_trip, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (40, 96, 131):
        x = torch.randn(3, length, device=native_device, requires_grad=True)
        with torch.compiler.set_stance("default" if length == 40 else "fail_on_recompile"):
            assert_same(compiled(x), round_trip(x))
    assert_same(torch.vmap(round_trip)(x), round_trip(x))
