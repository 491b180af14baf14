import ctypes
import mmap
import re
from functools import partial
from pathlib import Path

import pytest
import torch

from polykernel import ops
from polykernel.ops.decode_attention import NO_ROTARY, decode_attention
from polykernel.ops.matvec import Arguments, matvec
from polykernel.runtime import cpu

from .checks import DTYPES, assert_same, random, results


def before_a_guard_page(tensor):
    """A copy whose last byte is the last that can be read."""
    memory = mmap.mmap(-1, 2 * mmap.PAGESIZE)
    page = torch.frombuffer(memory, dtype=torch.uint8)[: mmap.PAGESIZE]
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(page.data_ptr() + mmap.PAGESIZE), mmap.PAGESIZE, 0) == 0
    return page[-tensor.nbytes :].view(tensor.dtype).view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize("instruction_set", cpu.instruction_sets(), indirect=True)
@pytest.mark.parametrize("dtype", DTYPES)
def test_reads_nothing_beyond_its_inputs(instruction_set, dtype):
    for width in (2, 6, 18, 34, 62):
        rows, row, heads, table = (2, width), (width,), (1, 2, 2, width), (1, 2, width)
        for function, shapes in [
            (ops.swiglu, [rows, rows]),
            (ops.silu_and_mul, [rows]),
            (ops.add_rms_norm, [rows, rows, row]),
            (ops.layer_norm, [rows, row, row]),
            (partial(ops.gated_add_modulate, norm="layer"), [rows, row, rows, row, row]),
            (lambda x, *rest: ops.group_norm(x, 1, *rest, activation="silu"), [(1, 2, width), (2,), (2,)]),
            (lambda x, *rest: ops.group_norm(x.movedim(-1, 1), 2, *rest), [heads, row, row]),
            (ops.rope, [heads, heads, table, table]),
        ]:
            inputs = [random(*shape, dtype=dtype) for shape in shapes]
            guarded = [before_a_guard_page(tensor) for tensor in inputs]
            assert_same(results(function, guarded), results(function, inputs))


@pytest.mark.parametrize("instruction_set", cpu.instruction_sets(), indirect=True)
@pytest.mark.parametrize("dtype", DTYPES)
def test_decoding_reads_nothing_beyond_its_inputs(instruction_set, dtype):
    def step(x, weight, bias, keys, values, table):
        (q,) = matvec(*Arguments(x, [weight], dtype, dtype, [bias]))
        rotary, position = NO_ROTARY._replace(cos=table, sin=table), torch.tensor([2])
        return decode_attention(
            *[q[None]] * 3, keys, values, position, None, None, 0, 0.1, dtype, rotary, False
        )

    for dim in (2, 18, 34):
        shapes = (1, 21), (dim, 21), (dim,), (1, 1, 3, dim), (1, 1, 3, dim), (1, dim)
        inputs = [random(*shape, dtype=dtype) for shape in shapes]
        assert step(*map(before_a_guard_page, inputs)).equal(step(*inputs))


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs Linux's huge pages"
)
def test_large_outputs_ask_for_huge_pages():
    out = ops.silu(torch.zeros(2**24))
    middle = out.data_ptr() + out.nbytes // 2
    mappings = re.findall(
        r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S
    )
    (flags,) = (flags for start, end, flags in mappings if int(start, 16) <= middle < int(end, 16))
    assert "hg" in flags.split()
