"""Unpacking 4-bit weights, against bitsandbytes. The generic tests compare it with its reference."""

import pytest
import torch

from polykernel.ops.catalogue import CATALOGUE, Maker
from polykernel.ops.nf4 import nf4_dequantize, reference
from polykernel.runtime import KERNEL_DTYPES
from support.calls import first_sample

ENTRY = CATALOGUE["nf4_dequantize"]


@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
def test_the_references_bits(device, dtype):
    make = Maker(device, dtype)
    for sample in (*ENTRY.samples(make), ENTRY.many_tiles(make)):
        assert torch.equal(nf4_dequantize(*sample.args), reference.nf4_dequantize(*sample.args)), sample.label


@pytest.mark.parametrize("block", [2, 4, 16, 32, 256, 4096])
@pytest.mark.parametrize("count", [9001, 9002, 9004, 9008])
def test_any_block_length_and_alignment(device, block, count):
    make, blocks = Maker(device, torch.float32), -(-count // block)
    packed = make.integers(256, (count + 1) // 2 + 1, dtype=torch.uint8)
    scales = make.integers(256, blocks, dtype=torch.uint8), make(256), make(-(-blocks // 256)), make()
    for codes in (packed[1:], packed[:-1]):
        args = codes, make(16), *scales, 1, count, block, torch.bfloat16
        assert torch.equal(nf4_dequantize(*args), reference.nf4_dequantize(*args))


@pytest.mark.parametrize("nested", [False, True])
def test_the_bits_of_bitsandbytes(device, nested):
    functional = pytest.importorskip("bitsandbytes.functional")
    dense = torch.randn(130, 192, device=device)
    packed, state = functional.quantize_4bit(dense, quant_type="nf4", compress_statistics=nested)
    outer = (state.state2.code, state.state2.absmax, state.offset) if nested else (None, None, None)
    found = nf4_dequantize(packed, state.code, state.absmax, *outer, 130, 192, 64, torch.float32)
    assert torch.equal(found, functional.dequantize_4bit(packed, state))


def test_more_than_two_to_the_32_elements(gpu):
    make, rows = Maker(gpu, torch.float32), 2**18 + 2
    packed, table = make.integers(256, rows, 8192, dtype=torch.uint8), make(16)
    scales, scale_table = make.integers(256, rows, 256, dtype=torch.uint8), make(256)
    group_scales, offset = make(rows), make()

    def last(count):
        outer = scale_table, group_scales[-count:], offset
        return packed[-count:], table, scales[-count:].flatten(), *outer, count, 16384, 64, torch.bfloat16

    assert torch.equal(nf4_dequantize(*last(rows))[-3:], reference.nf4_dequantize(*last(3)))


@pytest.mark.parametrize(
    ("place", "change", "error", "message"),
    [
        (0, lambda packed: packed[1:], ValueError, "packed must have 96 bytes"),
        (0, torch.Tensor.float, TypeError, "packed must have dtype torch.uint8"),
        (1, lambda table: table[:8], ValueError, "table must have shape"),
        (1, lambda table: table.to("meta"), ValueError, "table is on meta"),
        (2, lambda scales: scales[1:], ValueError, "scales must have shape"),
        (2, torch.Tensor.float, TypeError, "scales must have dtype torch.uint8"),
        (3, lambda table: table[:16], ValueError, "scale_table must have shape"),
        (4, lambda scales: scales[:0], ValueError, "group_scales must have shape"),
        (5, lambda offset: None, TypeError, "offset must be a tensor"),
        (8, lambda block: 0, ValueError, "block must be"),
        (9, lambda dtype: torch.int8, TypeError, "dtype must be a floating"),
    ],
)
def test_bad_argument(native_device, place, change, error, message):
    args = [*first_sample(ENTRY, native_device).args]
    args[place] = change(args[place])
    with pytest.raises(error, match=message):
        nf4_dequantize(*args)
