"""What only the norms promise."""

import pytest
import torch

from polykernel import ops
from polykernel.ops.catalogue import Maker
from polykernel.ops.norm import reference
from support import accuracy


def test_a_shared_upstream_gradient_survives(device):
    x, r = (torch.randn(2, 8, device=device, requires_grad=True) for _ in range(2))
    (ops.rms_norm(x, torch.ones(8, device=device)) + r).backward(torch.ones(2, 8, device=device))
    assert torch.equal(r.grad, torch.ones_like(r))


@pytest.mark.parametrize(("casting", "other"), [("llama", "gemma"), ("gemma", "llama")])
def test_each_casting_rounds_where_it_says(device, casting, other):
    make = Maker(device, torch.bfloat16)
    x, weight = make(16, 256), make(256)
    actual = ops.rms_norm(x, weight, offset=1.0, casting=casting)

    def share_unlike(casting):
        return (actual != reference.rms_norm(x, weight, offset=1.0, casting=casting)).float().mean()

    assert share_unlike(casting) < 0.002 < 0.1 < share_unlike(other)


def test_the_sum_is_eagers_and_is_what_is_normalised(device):
    make = Maker(device, torch.bfloat16)
    x, residual, weight = make(5, 72), make(5, 72), make(72)
    normed, total = ops.add_rms_norm(x, residual, weight)
    assert torch.equal(total, x + residual)
    assert torch.equal(normed, ops.rms_norm(total, weight))


@pytest.mark.parametrize("used", [0, 1])
def test_either_result_of_add_rms_norm_may_go_unused(device, used):
    def only(function):
        return lambda *args: function(*args)[used]

    make = Maker(device, torch.float32)
    args = make(3, 24), make(3, 24), make(24)
    accuracy.check(only(ops.add_rms_norm), only(reference.add_rms_norm), args, needs=[0, 1])


def test_the_two_input_gradients_accumulate_apart(device):
    x, residual = (torch.randn(3, 24, device=device, requires_grad=True) for _ in range(2))
    sum(result.square().sum() for result in ops.add_rms_norm(x, residual)).backward()
    before = residual.grad.clone()
    x.sum().backward()
    assert torch.equal(residual.grad, before)


def test_half_precision_squares_do_not_overflow(device):
    x = torch.full((2, 64), 60000.0, device=device, dtype=torch.float16)
    assert torch.equal(ops.rms_norm(x), torch.ones_like(x))


def test_rows_of_zeros(device):
    x, weight = torch.zeros(3, 24, device=device), torch.randn(24, device=device)
    accuracy.check(ops.rms_norm, reference.rms_norm, [x, weight])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("width", [300, 3071, 12287, 70001])
def test_a_constant_row_centres_to_zero(device, width, dtype):
    x = torch.tensor([1000.0, 12345.678, -54321.123], device=device, dtype=dtype)[:, None].repeat(1, width)
    assert not ops.layer_norm(x).any()
    zeros = x.new_zeros(1, width)
    assert not ops.modulate(x[None], zeros, zeros, norm="layer").any()


def test_the_weight_gradient_of_many_rows(native_device):
    make = Maker(native_device, torch.bfloat16)
    accuracy.check(ops.rms_norm, reference.rms_norm, [make(40000, 128), make(128)])
    accuracy.check(ops.layer_norm, reference.layer_norm, [make(700, 17000), make(17000), make(17000)])
