"""The microscaling reference, judged by the specification and by ml_dtypes."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch

from polykernel.ops.mx import reference
from polykernel.ops.mx.formats import FORMATS
from support.microscaling import ROUNDINGS, assert_same, every_code, hard_blocks

ELEMENTS = {
    "mxfp4": ml_dtypes.float4_e2m1fn,
    "mxfp8_e4m3": ml_dtypes.float8_e4m3fn,
    "mxfp8_e5m2": ml_dtypes.float8_e5m2,
}
every_format = pytest.mark.parametrize("format", FORMATS)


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
