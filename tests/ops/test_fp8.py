"""The casts to FP8 against their reference, bit for bit, and the GEMM of their results."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from polykernel.ops import fp8
from polykernel.ops.fp8 import reference


def matrix(device, rows, width, dtype=torch.bfloat16):
    """Its rows and columns differ much in size, and its rows have gaps."""
    sizes = torch.randn(rows, 1).mul(3).exp() * torch.randn(1, width + 16).exp()
    return (torch.randn(rows, width + 16) * sizes.clamp(max=1e3)).to(device, dtype)[:, :width]


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape and ours.float().cpu().equal(theirs.float())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@settings(max_examples=3)
@given(rows=st.sampled_from([1, 37, 144]), widths=st.sampled_from([(16,), (272, 48)]))
def test_the_casts_are_the_references(device, dtype, rows, widths):
    matrices = [matrix(device, rows, width, dtype) for width in widths]
    matrices[0][0] = 0
    plain = [each.cpu() for each in matrices]
    assert_same(fp8.by_rows(matrices[0], transposed=True), reference.by_rows(plain[0], True))
    assert_same(fp8.by_rows(matrices[0]), reference.by_rows(plain[0]))
    by_rows, by_columns = fp8.side_by_side(matrices, with_transpose=True)
    assert_same((*by_rows, *by_columns), reference.side_by_side(plain, True))
    assert_same(fp8.side_by_side(matrices, with_transpose=False)[0], by_rows._make(x.cpu() for x in by_rows))


def test_the_columns_of_matrices_one_above_the_other(device):
    matrices = matrix(device, 32, 144), matrix(device, 83, 144)
    assert_same(fp8.by_columns(*matrices), reference.by_columns([each.cpu() for each in matrices]))


def test_the_largest_number_of_a_row_is_not_clipped(device):
    x = torch.tensor([447.0, 448.0, 448.0001, 3e38, 1e-30], device=device)[:, None].repeat(1, 16)
    codes, scales = fp8.by_rows(x)
    assert scales[:3, 0].tolist() == [1, 1, 2]
    torch.testing.assert_close(codes.cpu().float() * scales.cpu(), x.cpu(), rtol=2**-4, atol=0)


@pytest.fixture
def multiplies(device):
    if device.type != "cpu" and not fp8.has_fp8(device):
        pytest.skip("needs a GPU with FP8")
    return device


@pytest.mark.parametrize("is_fast", [False, True])
def test_the_product_errs_by_the_casts_alone(multiplies, is_fast):
    x, weight, bias = (
        torch.randn(shape).to(multiplies, torch.bfloat16) for shape in ((37, 64), (48, 64), 48)
    )
    found = fp8.product(fp8.by_rows(x), fp8.by_rows(weight, transposed=True), bias, is_fast=is_fast).float()
    exact = x.float() @ weight.float().T + bias
    assert 0.02 < (found - exact).norm() / exact.norm() < 0.05


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_what_is_not_finite_spoils_its_own_row(multiplies, value):
    x, weight = matrix(multiplies, 16, 32), matrix(multiplies, 16, 32)
    x[3, 5] = value
    for left in (
        fp8.by_rows(x),
        fp8.side_by_side([x], with_transpose=True)[0],
        fp8.side_by_side([x.T], with_transpose=True)[1],
    ):
        is_finite = fp8.product(left, fp8.by_columns(weight.T)).isfinite()
        assert not is_finite[3].any() and is_finite.sum() == 15 * 16
