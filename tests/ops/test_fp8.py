"""The casts to FP8 against their reference, bit for bit, and the GEMM of their results."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from polykernel.ops import fp8
from polykernel.ops.activation.gating import PACKED, SPLIT
from polykernel.ops.fp8 import reference
from polykernel.runtime import program


def matrix(device, rows, width, dtype=torch.bfloat16):
    """Its rows and columns differ much in size, and its rows have gaps."""
    sizes = torch.randn(rows, 1).mul(3).exp() * torch.randn(1, width + 16).exp()
    return (torch.randn(rows, width + 16) * sizes.clamp(max=1e3)).to(device, dtype)[:, :width]


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape and ours.float().cpu().equal(theirs.float())


def flat(operands):
    return [each for pair in operands for each in pair]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@settings(max_examples=3)
@given(rows=st.sampled_from([1, 37, 144]), widths=st.sampled_from([(16,), (272, 48)]))
def test_the_casts_are_the_references(device, dtype, rows, widths):
    matrices = [matrix(device, rows, width, dtype) for width in widths]
    matrices[0][0] = 0
    plain = [each.cpu() for each in matrices]
    assert_same(
        flat(fp8.for_forward(matrices[0], matrices[-1:])), reference.for_forward(plain[0], plain[-1:])
    )
    for with_transpose in (False, True):
        found = fp8.for_backward(matrices[-1:], matrices, with_transpose)
        assert_same(flat(found), reference.for_backward(plain[-1:], plain, with_transpose))


@pytest.mark.parametrize(
    ("gating", "width"),
    [
        *((each, 272) for each in SPLIT.values()),
        (PACKED["silu", True], 48),
        (PACKED["gelu", False], 48),
        (SPLIT["silu"], 14336),
        (PACKED["silu", True], 2**16 + 16),  # No program holds such a row.
    ],
    ids=lambda each: getattr(each, "operator", each),
)
def test_an_activation_is_cast_as_if_it_had_been_stored(device, gating, width):
    factors = (
        [matrix(device, 3, 2 * width)] if gating.formula.packed else [matrix(device, 3, width) for _ in "gu"]
    )
    factors[0][0], weight = 0, matrix(device, 1, width)
    found = fp8.for_gated(gating, factors, weight)
    assert_same(flat(found), reference.for_forward(gating(*factors).cpu(), [weight.cpu()]))
    factors[0][1, 5] = torch.nan
    assert fp8.for_gated(gating, factors, weight)[0][1].isfinite().tolist() == [[True], [False], [True]]


def test_no_scale_depends_on_what_its_memory_held(device, monkeypatch):
    def allocator(device, plain=program.allocator):
        return lambda *layout: plain(device)(*layout).fill_(448)

    monkeypatch.setattr(program, "allocator", allocator)
    right, left = matrix(device, 3, 528), [matrix(device, 3, width) for width in (1040, 16)]
    found = fp8.for_backward([right], left, True)
    assert_same(flat(found), reference.for_backward([right.cpu()], [x.cpu() for x in left], True))


def test_the_columns_of_matrices_one_above_the_other(device):
    matrices = matrix(device, 32, 144), matrix(device, 83, 144)
    expected = reference.for_backward([each.cpu() for each in matrices], (), False)
    assert_same(flat(fp8.for_backward(matrices, (), False)), expected)


def test_the_largest_number_of_a_row_is_not_clipped(device):
    x = torch.tensor([447.0, 448.0, 448.0001, 3e38, 1e-30], device=device)[:, None].repeat(1, 16)
    ((codes, scales),) = fp8.for_forward(x, ())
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
    found = fp8.product(*fp8.for_forward(x, [weight]), bias, is_fast=is_fast).float()
    exact = x.float() @ weight.float().T + bias
    assert 0.02 < (found - exact).norm() / exact.norm() < 0.05


@pytest.mark.parametrize("part", [slice(0, 32, 2), slice(1, 17)])
def test_a_bias_may_be_any_view(multiplies, part, monkeypatch):
    def product(left, right, bias, plain=reference.product):
        assert bias.is_contiguous() and bias.data_ptr() % 16 == 0
        return plain(left, right, bias)

    monkeypatch.setattr(reference, "product", product)
    x, bias = matrix(multiplies, 16, 16), matrix(multiplies, 1, 32)[0, part]
    assert fp8.product(*fp8.for_forward(x * 0, [x]), bias).equal(bias.expand(16, 16))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_what_is_not_finite_spoils_its_own_row(multiplies, value):
    x, weight = matrix(multiplies, 16, 32), matrix(multiplies, 16, 32)
    x[3, 5] = value
    for left in (
        fp8.for_forward(x, ())[0],
        fp8.for_backward([x], [x], True)[1],
        fp8.for_backward([x], [x.T], True)[2],
    ):
        is_finite = fp8.product(left, *fp8.for_backward([weight.T], (), False)).isfinite()
        assert not is_finite[3].any() and is_finite.sum() == 15 * 16
