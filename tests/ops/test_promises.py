"""What every operator in the catalogue promises, beyond accuracy."""

import math

import pytest
import torch

from polykernel.ops.catalogue import Maker
from polykernel.runtime.backends import ON_TORCHS_KERNELS
from support import accuracy
from support.accuracy import is_variable, leaves, tensors_of, upstream_for
from support.calls import differentiable_entries, entries_that, every_entry, first_call, variables


def converted(args, *where):
    return [arg.to(*where) if is_variable(arg) else arg for arg in args]


@every_entry
def test_nothing_is_overwritten_and_backward_runs_twice(device, entry):
    function, _, args = first_call(entry, device, torch.bfloat16)
    args = leaves(args)
    before = [arg.detach().clone() for arg in args]
    outputs = tensors_of(function(*args))
    upstream = upstream_for(variables(outputs))
    before += [tensor.detach().clone() for tensor in outputs + upstream]
    if entry.differentiable:
        backward = variables(outputs), variables(args), upstream
        first = [gradient.clone() for gradient in torch.autograd.grad(*backward, retain_graph=True)]
        torch.testing.assert_close(list(torch.autograd.grad(*backward)), first, rtol=0, atol=0)
    torch.testing.assert_close(args + outputs + upstream, before, rtol=0, atol=0)


@every_entry
def test_the_same_input_gives_the_same_bits(native_device, entry):
    for sample in entry.samples(Maker(native_device, torch.bfloat16)):
        call = entry.function, sample.args, sample.kwargs, entry.variables(sample)
        torch.testing.assert_close(accuracy.run(*call)[0], accuracy.run(*call)[0], rtol=0, atol=0)


@pytest.mark.parametrize("layout", ["expanded", "transposed", "misaligned"])
@differentiable_entries
def test_upstream_gradients_of_any_layout(device, entry, layout):
    def rearrange(output):
        if layout == "expanded" or output.dim() == 0:
            return torch.full((), 2.0, device=device).expand(output.shape)
        if layout == "transposed":
            return torch.randn(output.shape[::-1], device=device).permute(*reversed(range(output.dim())))
        return Maker(device, torch.float32).padded(*output.shape, before=1, after=2)

    function, reference, args = first_call(entry, device)
    upstream = [rearrange(output) for output in tensors_of(reference(*args))]
    actual, expected = (accuracy.run(f, args, upstream=upstream)[0] for f in (function, reference))
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("special", [float("nan"), float("inf"), -float("inf"), 1e15, -1e15, 0.0], ids=str)
@entries_that(lambda entry: variables(first_call(entry, torch.device("cpu")).args))
def test_special_values_spread_as_in_pytorch(device, entry, special):
    if entry.name in ON_TORCHS_KERNELS and device.type != "cpu" and special == -math.inf:
        pytest.skip("for an infinite score, SDPA's own kernels differ in giving NaN or zeros")
    function, reference, args = first_call(entry, device)
    first = variables(args)[0]
    first[(0,) * first.dim()] = special
    # In fp32, PyTorch's CPU build hands gelu to oneDNN, where gelu(inf) is NaN.
    exact = tensors_of(reference(*converted(args, torch.float64)))
    for ours, eager, wide in zip(
        tensors_of(function(*args)), tensors_of(reference(*args)), exact, strict=True
    ):
        if entry.name == "ssd_scan":  # An infinity meets zeros within its chunk, and chunks differ in size.
            ours, wide = (x.where(x.isfinite(), math.nan) for x in (ours, wide))
        if is_variable(ours):
            torch.testing.assert_close(ours, wide, rtol=1e-5, atol=1e-5, equal_nan=True, check_dtype=False)
        else:
            accuracy.assert_accurate(ours, eager, wide)


@differentiable_entries
def test_second_derivatives_are_right(native_device, entry):
    def gradient_penalty(function):
        args = leaves(call.args)
        loss = sum((output**2).sum() for output in variables(function(*args)))
        gradients = torch.autograd.grad(loss, variables(args), create_graph=True)
        return torch.autograd.grad(sum(gradient.square().mean() for gradient in gradients), variables(args))

    call = first_call(entry, native_device)
    for actual, expected in zip(
        gradient_penalty(call.function), gradient_penalty(call.reference), strict=True
    ):
        assert (actual - expected).norm() <= 1e-4 * expected.norm()


@differentiable_entries
def test_a_changed_saved_tensor_is_an_error(native_device, entry):
    function, _, args = first_call(entry, native_device)
    args = leaves(args)
    outputs = variables(function(*args))
    with torch.no_grad():
        for tensor in (*args, *outputs):
            tensor.mul_(2 if is_variable(tensor) else 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        outputs[0].sum().backward()


# Like SDPA, attention saves its result.
@entries_that(lambda entry: entry.differentiable and entry.name != "varlen_attention")
def test_a_result_may_be_changed_in_place(native_device, entry):
    def doubled(function):
        return lambda *args: variables(function(*args))[0].mul_(2)

    function, reference, args = first_call(entry, native_device)
    accuracy.check(doubled(function), doubled(reference), args, needs=[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@every_entry
def test_autocast_gives_eagers_dtypes_and_values(native_device, entry, dtype):
    def under_autocast(function):
        def call(*args):
            with torch.autocast(native_device.type, torch.bfloat16):
                return function(*args)

        return call

    function, reference, args = first_call(entry, native_device, dtype)
    accuracy.check(under_autocast(function), under_autocast(reference), args)


@every_entry
def test_one_layout_serves_every_grad_mode(native_device, entry):
    def is_tracked(args):
        return any(output.requires_grad for output in tensors_of(function(*args)))

    function, _, args = first_call(entry, native_device)
    args = leaves(args)
    for mode in [torch.no_grad, torch.enable_grad, torch.inference_mode] * 2:
        with mode():
            assert is_tracked(args) == (entry.differentiable and mode is torch.enable_grad)
    assert not is_tracked(leaves(args, needs=[]))


@every_entry
def test_float64_and_meta_take_the_reference(entry):
    function, reference, args = first_call(entry, torch.device("cpu"), torch.float64)
    expected = tensors_of(reference(*args))
    torch.testing.assert_close(tensors_of(function(*args)), expected, rtol=0, atol=0)
    on_meta = tensors_of(function(*(arg.to("meta") for arg in converted(args, torch.float32))))
    assert [(t.shape, t.device.type) for t in on_meta] == [(t.shape, "meta") for t in expected]


@every_entry
def test_lazily_negated_inputs_and_lazy_zero_gradients(native_device, entry):
    function, _, args = first_call(entry, native_device)
    expected, upstream = accuracy.run(function, args)  # Their layouts now have cached plans.
    negated = [torch._neg_view(-arg) for arg in args]
    torch.testing.assert_close(accuracy.run(function, negated)[0], expected)
    # The gradient of torch.sgn is such a tensor. It has no memory at all.
    # A slice of one, as from the backward of `torch.cat`, still has an address.
    for offset in (0, 16):
        lazy = (torch._efficientzerotensor(offset + x.numel(), device=x.device) for x in upstream)
        zeros = [each[offset:].view(grad.shape) for each, grad in zip(lazy, upstream, strict=True)]
        gradients = accuracy.run(function, args, upstream=zeros)[0][len(upstream) :]
        assert all(gradient.count_nonzero() == 0 for gradient in gradients)


@differentiable_entries
def test_batched_gradients_after_a_plain_backward(native_device, entry):
    function, _, args = first_call(entry, native_device)
    args = leaves(args, needs=[0])
    output = variables(function(*args))[0]
    upstream = torch.randn(2, *output.shape, device=native_device)
    expected = [torch.autograd.grad(output, args[0], grad, retain_graph=True)[0] for grad in upstream]
    (actual,) = torch.autograd.grad(output, args[0], upstream, is_grads_batched=True)
    torch.testing.assert_close(actual, torch.stack(expected), rtol=1e-5, atol=2e-5)
