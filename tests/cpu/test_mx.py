from itertools import product

import pytest
import torch

from polykernel.ops.mx.formats import FORMATS
from support.microscaling import ROUNDINGS, assert_dequantizes, assert_quantizes, every_code, hard_blocks

from .checks import DTYPES, random

pytestmark = [pytest.mark.usefixtures("instruction_set"), pytest.mark.parametrize("format", FORMATS)]


def test_hard_blocks_and_every_code(format):
    values, scales = every_code(format)
    for dtype in DTYPES:
        blocks = hard_blocks(format, dtype)
        for scale_rounding, ties in ROUNDINGS:
            assert_quantizes(blocks, format=format, scale_rounding=scale_rounding, ties=ties)
        assert_quantizes(blocks.T, format=format, axis=0)
        assert_dequantizes(values, scales, format=format, dtype=dtype)
        assert_dequantizes(values.T, scales.T, format=format, dtype=dtype, axis=0)


def test_partial_vectors_and_blocks_on_several_threads(format):
    torch.set_num_threads(3)
    shapes = [(1, 2, 5), (2, 11, 19), (1, 3, 61), (2, 33, 1071)]
    for shape, axis, dtype in product(shapes, (1, 2), DTYPES):
        values, scales = assert_quantizes(random(*shape, dtype=dtype), format=format, axis=axis)
        assert_dequantizes(values, scales, format=format, dtype=dtype, axis=axis)
