"""The GEMMs on the core, on the chips that have a tile for it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import linear

import polykernel
from polykernel.hardware import target
from polykernel.measure.dry_run import planned_for
from polykernel.ops import gemm
from polykernel.ops.activation.gating import SPLIT

HALF, SILU = torch.bfloat16, SPLIT["silu"]


def normal(device, *shape):
    return torch.randn(shape).to(device, HALF)


def whole_numbers(device, *shape):
    """Their sums are exact in fp32, in any order."""
    return torch.randint(-3, 4, shape).to(device, HALF)


@pytest.mark.parametrize("name", SPLIT)
@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.parametrize("order", [1, -1])
def test_the_gate_agrees_with_separate_kernels(device, any_gemm, name, keeps, order):
    terms, height = 2 * any_gemm.depth - 8, any_gemm.cols + 8
    x = whole_numbers(device, 2, any_gemm.rows + 1, terms)
    gate, up = (whole_numbers(device, 3, height, terms) / 16)[::2].unbind()[::order]
    factors = [linear(x.float(), each.float()).to(HALF) for each in (gate, up)]
    product, *kept = gemm.gated(SPLIT[name], x, gate, up, keeps=keeps)
    assert len(kept) == 2 * keeps and all(map(torch.equal, kept, factors))
    torch.testing.assert_close(product, SPLIT[name](*factors), rtol=2**-6, atol=1e-5)


@pytest.mark.parametrize("name", SPLIT)
def test_nearly_every_gate_gives_eagers_bits(device, any_gemm, name):
    step = 1 if device.type != "cpu" else 127
    values = torch.arange(-(2**15), 2**15, step).short().view(HALF).to(device)
    x = torch.zeros(len(values), 8, dtype=HALF, device=device)
    x[:, 0], x[:, 1] = values.where(values.abs() < 1e30, 0), 1
    gate, up = torch.eye(8).to(x)[:2, None].repeat(1, 8, 1)
    ours, eagers = gemm.gated(SPLIT[name], x, gate, up, keeps=False)[0][:, 0], SPLIT[name](x[:, 0], x[:, 1])
    torch.testing.assert_close(ours, eagers, rtol=2**-7, atol=1e-6)
    assert ((ours != eagers) & (eagers.abs() > 1e-3)).sum() <= 1 + len(values) // 4096


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf, 3e38, -3e38, -200.0])
def test_extremes_stay_in_their_rows(device, any_gemm, bad):
    x, (gate, up) = whole_numbers(device, 5, 16), whole_numbers(device, 2, 8, 16)
    x[1], x[1, 3] = 0, bad
    expected = SILU(*((x[:, None].float() * each.float()).sum(-1).to(HALF) for each in (gate, up)))
    torch.testing.assert_close(gemm.gated(SILU, x, gate, up, keeps=False)[0], expected, equal_nan=True)


@settings(max_examples=8)
@given(st.integers(1, 9), st.integers(1, 20), st.lists(st.integers(1, 9), min_size=2, max_size=3))
def test_a_sum_of_products_is_rounded_once(device, any_gemm, rows, cols, depths):
    rows, cols = rows * any_gemm.rows * 2 - 3, cols * any_gemm.cols // 8
    lefts = [whole_numbers(device, rows, 8 * each) * 3 for each in depths]
    rights = [whole_numbers(device, 8 * each, cols) * 5 for each in depths]
    assert gemm.summed(lefts, rights).equal(
        (torch.cat(lefts, 1).double() @ torch.cat(rights).double()).to(HALF)
    )


def test_a_thread_that_has_not_touched_the_gpu(device, any_gemm):
    x = whole_numbers(device, 16, 16)
    gemm.summed([x, x], [x, x])  # Leaves a free block, so that the thread's allocation needs no driver call.
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(gemm.summed, [x, x], [x, x]).result().equal((x.float() @ x.float() * 2).to(HALF))


def test_ranks_leave_their_gemms_to_torch(device, any_gemm, monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    x, (gate, up) = normal(device, 8, 16), normal(device, 2, 16, 16)
    assert gemm.gated(SILU, x, gate, up, keeps=True) is gemm.summed([x, x], [gate, up]) is None


def test_what_tma_cannot_read_is_left_to_torch(device, any_gemm):
    x, (gate, up) = normal(device, 8, 16), normal(device, 2, 16, 16)
    shifted = normal(device, 257)[1:].view(16, 16)
    assert gemm.gated(SILU, x, gate, up, keeps=True) and gemm.summed([x, x], [gate, up]) is not None
    for unfit in (shifted, up.t(), up.float(), up.half(), up[:, :12].contiguous(), up._neg_view()):
        assert gemm.gated(SILU, x, gate, unfit, keeps=True) is gemm.summed([x, x], [gate, unfit]) is None
    for args in ((x, gate, gate), (x, gate[:12], up[:12]), (x[:, :8].clone(), gate, up), (x[:0], gate, up)):
        assert gemm.gated(SILU, *args, keeps=True) is None
    assert gemm.summed([x] * 4, [up] * 4) is gemm.summed([x], [up]) is None
    with polykernel.use_backend("reference"):
        assert gemm.gated(SILU, x, gate, up, keeps=True) is gemm.summed([x, x], [gate, up]) is None


@pytest.mark.parametrize(
    ("chip", "rows", "width", "is_served"),
    [
        ("sm_90", 8192, 2048, True),
        ("sm_90", 128, 2048, False),
        ("sm_90", 6400, 2048, False),  # Its last wave of tiles would leave most cores idle.
        ("sm_80", 8192, 2048, False),
        ("gfx942", 8192, 2048, False),
    ],
)
def test_only_large_calls_on_hopper_are_served(chip, rows, width, is_served):
    pytest.importorskip("triton")
    grad, weight = (torch.empty(x, dtype=HALF, device="meta") for x in ((rows, 8192), (8192, width)))
    with planned_for(target(chip), "meta"):
        assert (gemm.summed([grad, grad], [weight, weight]) is not None) == is_served
