"""The CPU's GEMMs by oneDNN and by widened tiles, in the layouts of forward and backward."""

import pytest
import torch

import polykernel
from polykernel.ops import _gemm as gemm

pytestmark = pytest.mark.usefixtures("cpu_gemms")
DTYPES = torch.float32, torch.bfloat16, torch.float16
LAYOUTS = {
    "rows": lambda x: x,
    "columns": lambda x: x.T.contiguous().T,
    "gaps": lambda x: x.repeat(1, 2)[:, : x.shape[1]],
}


def operands(dtype):
    """Small integers, whose sums are exact in fp32 and not in half precision."""
    generator = torch.Generator().manual_seed(0)
    shapes = (70, 150), (150, 131), (131,), (70, 131)
    return [torch.randint(-20, 21, shape, generator=generator).to(dtype) for shape in shapes]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
@torch.no_grad()
def test_sums_are_rounded_once(cpu_gemms, dtype, layout):
    left, right, bias, total = operands(dtype)
    exact, laid_out = left.double() @ right.double(), LAYOUTS[layout]
    for call, expected in [
        (lambda: gemm.mm(laid_out(left), right), exact),
        (lambda: gemm.mm(left, laid_out(right)), exact),
        (lambda: gemm.linear(left.view(2, 35, -1), laid_out(right.T), bias).flatten(0, 1), exact + bias),
        (lambda: gemm.mm_into(laid_out(total * torch.nan), left, right, bias), exact + bias),
        (lambda: gemm.addmm_(laid_out(total.clone()), left, right), exact + total),
        (lambda: gemm.addmm_(total * torch.nan, laid_out(left), right, beta=0, alpha=3), 3 * exact),
    ]:
        cpu_gemms.clear()
        torch.testing.assert_close(call(), expected.to(dtype), rtol=0, atol=0)
        assert cpu_gemms


@torch.no_grad()
def test_no_more_than_a_tile_is_widened(cpu_gemms):
    gemm.mm(*operands(torch.bfloat16)[:2])
    assert max(size for shapes in cpu_gemms for shape in shapes for size in shape) == gemm.TILE


def test_what_torch_would_record_cast_or_refuse_is_left_to_it(cpu_gemms):
    left, right, bias, total = operands(torch.float32)
    assert gemm.mm(left.clone().requires_grad_(), right).requires_grad
    with torch.no_grad():
        with torch.autocast("cpu", torch.bfloat16):
            assert gemm.mm(left, right).dtype == torch.bfloat16
        with polykernel.use_backend("reference"):
            gemm.mm(left, right)
        for wrong in (
            lambda: gemm.mm(left.half(), right),
            lambda: gemm.mm(left[:, 1:], right),
            lambda: gemm.linear(left, right.T, bias[1:]),
            lambda: gemm.addmm_(total[1:], left, right),
        ):
            with pytest.raises(RuntimeError):
                wrong()
    assert not cpu_gemms


def test_half_precision_is_slow_without_onednn(monkeypatch):
    monkeypatch.setattr(gemm, "onednn_has_instructions", lambda _: True)
    assert not gemm.is_slow(torch.bfloat16)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert gemm.is_slow(torch.bfloat16) and not gemm.is_slow(torch.float32)
