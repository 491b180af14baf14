from functools import partial

import pytest
import torch

from polykernel import ops

from .checks import (
    DTYPES,
    HALF_DTYPES,
    assert_accurate,
    assert_same,
    assert_same_non_finite,
    eager_results,
    every_value,
    random,
    results,
)

pytestmark = pytest.mark.usefixtures("instruction_set")

UNARY = (ops.silu, ops.gelu, ops.gelu_tanh, ops.gelu_new, ops.gelu_fast, ops.gelu_quick, ops.relu_squared)
PACKED = (ops.silu_and_mul, ops.mul_and_silu, ops.gelu_and_mul, ops.gelu_tanh_and_mul, ops.fatrelu_and_mul)
PACKED += (ops.mul_and_gelu,)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("function", UNARY)
def test_accurate_in_every_range(function, dtype):
    # Narrow ranges, so that the errors of large results cannot hide those of small ones.
    for edge in (1e-36, 1e-20, 1e-6, 1e-3, 0.1, 0.3, 0.6, 1, 2, 3, 4, 6, 9, 14, 40, 1e3, 3e4, 1e12, 1e30):
        for sign in (1, -1):
            # In the far negative tail, float64's own 1 + erf and 1 + tanh cancel.
            x = (sign * edge * (1 + torch.rand(1001))).to(dtype)
            assert_accurate(function, [x], float64_error=1e-14 if sign * edge < -1 else 0.0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("function", PACKED)
def test_gated_is_accurate(function, dtype):
    for rows, width in ((300, 1), (50, 7), (9, 48), (5, 171), (11, 3420)):
        assert_accurate(function, [random(rows, 2 * width, dtype=dtype, scale=2)])


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("function", [ops.silu, ops.gelu, ops.gelu_tanh, ops.gelu_quick])
def test_every_half_value_is_within_one_unit(function, dtype):
    x = every_value(dtype)
    x = x[(x > -5) & x.isfinite()]  # further out, float64's own 1 + erf and 1 + tanh cancel
    exact = eager_results(function, [x.double()])[0]
    limits = torch.finfo(dtype)
    torch.testing.assert_close(function(x).double(), exact, rtol=limits.eps, atol=limits.tiny * limits.eps)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_conversions_round_as_torch_does(dtype):
    # With no activation to speak of, this is a product: ties, subnormals, overflow and NaN must all agree.
    gate = every_value(dtype)
    for up in (gate[torch.randperm(len(gate))], torch.full_like(gate, 1.5), torch.full_like(gate, 0.5)):
        x = torch.stack([gate, up]).view(1, -1)
        assert_same([ops.fatrelu_and_mul(x, -torch.inf)], [gate.masked_fill(gate.isneginf(), 0)[None] * up])


@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_gated_rounds_where_eager_does(dtype):
    inputs = [random(4099, dtype=dtype, scale=2), random(4099, dtype=dtype)]
    assert_same(results(ops.swiglu, inputs), results(lambda gate, up: ops.silu(gate) * up, inputs))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("function", UNARY)
def test_nan_and_infinity(function, dtype):
    x = torch.tensor([torch.nan, torch.inf, -torch.inf, 0.0, 100.0, -100.0], dtype=dtype)
    # In float64, because oneDNN's float32 gelu turns +inf into NaN.
    expected = [tensor.to(dtype) for tensor in eager_results(function, [x.double()])]
    assert_same_non_finite(results(function, [x]), expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_fatrelu_at_its_threshold(dtype):
    gate = torch.tensor([0.25, 0.5, 0.75, torch.nan, torch.inf, -torch.inf], dtype=dtype)
    function, x = partial(ops.fatrelu_and_mul, threshold=0.5), torch.cat([gate, torch.full_like(gate, 3)])
    assert_same(results(function, [x]), eager_results(function, [x]))


@pytest.mark.parametrize("dtype", DTYPES)
def test_bits_do_not_depend_on_position(dtype):
    x = random(200, dtype=dtype, scale=3)
    whole = ops.gelu(x)
    for start in range(1, 70):
        assert_same([ops.gelu(x[start : 2 * start])], [whole[start : 2 * start]])


@pytest.mark.parametrize("dtype", DTYPES)
def test_writes_only_its_output(dtype):
    for width in range(1, 70):
        padded = random(3, width + 40, dtype=dtype)
        expected, x = padded.clone(), padded[:, 3 : 3 + width]
        expected[:, 3 : 3 + width] = ops.silu(x)
        ops.silu(x, out=x)
        assert_same([padded], [expected])


@pytest.mark.parametrize("frozen", [0, 1])
def test_one_gradient_alone(frozen):
    inputs = [random(3, 45), random(3, 45)]
    expected = results(ops.geglu, inputs, [torch.ones(3, 45)])[2 - frozen]
    wanted = inputs[1 - frozen].requires_grad_()
    assert_same(torch.autograd.grad(ops.geglu(*inputs).sum(), wanted), [expected])
