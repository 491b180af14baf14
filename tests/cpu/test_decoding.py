"""`matvec` and `decode_attention` on each instruction set."""

import pytest
import torch

from polykernel.ops.catalogue import Maker
from polykernel.ops.decode_attention import NO_ROTARY, decode_attention
from polykernel.ops.decode_attention.samples import ENTRIES as ATTENTION
from polykernel.ops.matvec import Arguments, matvec
from polykernel.ops.matvec.samples import ENTRIES as PRODUCTS
from support import accuracy

from .checks import DTYPES, random

pytestmark = pytest.mark.usefixtures("instruction_set")


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_samples(dtype):
    for entry in (*PRODUCTS, *ATTENTION):
        for sample in entry.samples(Maker(torch.device("cpu"), dtype)):
            accuracy.check_sample(entry, sample)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_rows_bits_depend_on_neither_other_rows_nor_threads(dtype):
    x, weight = random(7, 333, dtype=dtype), random(203, 333, dtype=dtype)
    calls = [Arguments(each, [weight], dtype, dtype) for each in (x, *x.split(1))]
    assert matvec.backend(*calls[0]) == "cpu"
    alone = torch.cat([matvec(*each)[0] for each in calls[1:]])
    torch.set_num_threads(3)
    assert matvec(*calls[0])[0].equal(alone)
    torch.testing.assert_close(alone, (x.double() @ weight.double().T).to(dtype), atol=1e-4, rtol=1e-2)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.int64])
def test_attention_over_many_blocks_whose_scores_rise(dtype, mask_dtype):
    q, length = random(2, 4, 40).abs(), 300
    keys, values = random(2, 2, length, 40) + torch.linspace(0, 1, length)[:, None], random(2, 2, length, 72)
    real = (256 * (torch.arange(length) >= torch.tensor([[0], [130]]))).to(mask_dtype)
    position = torch.tensor([length - 1])

    def arguments(wide):
        tensors = q, keys[:, :, -1], values[:, :, -1], keys, values
        copies = (each.to(dtype).to(wide, copy=True) for each in tensors)
        return *copies, position, real, None, 0, 0.3, wide, NO_ROTARY, False

    assert decode_attention.backend(*arguments(dtype)) == "cpu"
    eager, exact = (decode_attention.reference(*arguments(each)) for each in (dtype, torch.float64))
    accuracy.assert_accurate(decode_attention(*arguments(dtype)), eager, exact)
