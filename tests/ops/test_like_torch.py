"""Operators take what torch's own take, mean the same by it, and ignore the process's defaults."""

import inspect
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch.nn import functional

import polykernel
from polykernel import ops
from polykernel.ops.activation.gating import SPLIT
from polykernel.ops.catalogue import Maker
from polykernel.ops.norm.residual import rms_norm_and_input
from polykernel.ops.projection import project_gated, project_shared
from support import accuracy
from support.calls import entries_that, every_entry, first_call, variables


@contextmanager
def defaults(dtype, device):
    torch.set_default_dtype(dtype)
    try:
        with torch.device(device):
            yield
    finally:
        torch.set_default_dtype(torch.float32)


def results_of(entry, sample, upstream):
    sample = sample.map(torch.Tensor.detach)
    inputs = [sample.arguments[place].requires_grad_() for place in entry.variables(sample)]
    outputs = accuracy.tensors_of(entry.function(*sample.args, **sample.kwargs))
    tracked = [output for output in outputs if output.requires_grad]
    upstream[:] = upstream or accuracy.upstream_for(tracked)
    return [*outputs, *(torch.autograd.grad(tracked, inputs, upstream) if tracked else ())]


@pytest.mark.parametrize("kernels", [True, False])
@every_entry
def test_the_default_dtype_and_device_change_nothing(native_device, entry, kernels):
    with polykernel.use_backend(polykernel.runtime.backends.forced if kernels else "reference"):
        for sample in entry.samples(Maker(native_device, torch.float32)):
            if sample.args[0].numel() > 5000:
                continue
            expected = results_of(entry, sample, upstream := [])
            for dtype, device in [(torch.float16, "cpu"), (torch.bfloat16, "meta"), (torch.float64, "cpu")]:
                polykernel.ops._plans.forget_plans()
                with defaults(dtype, device):
                    actual = results_of(entry, sample, upstream)
                # On a GPU the reference has atomic sums.
                exact = {"rtol": 0, "atol": 0} if kernels or native_device.type == "cpu" else {}
                torch.testing.assert_close(actual, expected, equal_nan=True, **exact)


@pytest.mark.parametrize(("dtype", "tokens"), [(torch.float16, 70_000), (torch.bfloat16, 255)], ids=str)
def test_a_mean_over_more_tokens_than_the_default_dtype_counts(native_device, dtype, tokens):
    make = Maker(native_device, torch.float32)
    x, weight, target = accuracy.leaves([make(tokens, 4), make(5, 4), make.integers(5, tokens)])
    with defaults(dtype, "cpu"):
        losses = ops.linear_cross_entropy(x, weight, target), functional.cross_entropy(x @ weight.T, target)
        torch.testing.assert_close(*((loss, *torch.autograd.grad(loss, weight)) for loss in losses))


@pytest.mark.parametrize("shape", [(2, 6, 5), (2, 6, 6, 3), (2, 1, 1)], ids=str)
def test_classes_second_as_in_pytorch(native_device, shape):
    make = Maker(native_device, torch.float32)
    args = make(*shape), make.integers(shape[1], shape[0], *shape[2:])
    for reduction in ("mean", "none"):
        losses = (module.CrossEntropyLoss(reduction=reduction) for module in (polykernel.nn, torch.nn))
        torch.testing.assert_close(*(accuracy.run(loss, args)[0] for loss in losses))


def test_dim_settles_shapes_that_allow_both_readings(native_device):
    make = Maker(native_device, torch.float32)
    logits, target = make(2, 6, 6), make.integers(6, 2, 6)
    for loss in (polykernel.nn.CrossEntropyLoss(), ops.cross_entropy):
        with pytest.raises(ValueError, match=r"Pass dim=-1 .* or dim=1"):
            loss(logits, target)
    for dim, moved in [(1, logits), (-1, logits.mT)]:
        actual = polykernel.nn.CrossEntropyLoss(dim=dim)(logits, target)
        torch.testing.assert_close(actual, functional.cross_entropy(moved, target))


@pytest.mark.parametrize(
    "wrap", [lambda v: np.array(v)[()], lambda v: torch.from_numpy(np.array(v))], ids=["numpy", "0-dim"]
)
@every_entry
def test_numpy_scalars_and_tensors_as_options(native_device, entry, wrap):
    for sample in entry.samples(Maker(native_device, torch.float32)):
        call = inspect.signature(entry.function).bind(*sample.args, **sample.kwargs)
        call.apply_defaults()
        expected = entry.function(*call.args, **call.kwargs)
        call.arguments.update(
            {name: wrap(v) for name, v in call.arguments.items() if isinstance(v, int | float)}
        )
        torch.testing.assert_close(
            entry.function(*call.args, **call.kwargs), expected, rtol=0, atol=0, equal_nan=True
        )


def test_an_option_in_a_tensor_is_read_on_each_call(native_device):
    x, eps = torch.randn(2, 8, device=native_device), torch.tensor(0.5)
    for value in (0.5, 2.0):
        for option in (eps.fill_(value), np.float32(value)):
            assert torch.equal(ops.rms_norm(x, None, option), ops.rms_norm(x, None, value))
            assert torch.equal(
                ops.fatrelu_and_mul(x, option, out=x.new_empty(2, 4)), ops.fatrelu_and_mul(x, value)
            )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_no_eps_is_pytorchs(native_device, dtype):
    x = torch.randn(2, 8, device=native_device, dtype=dtype) * 3e-4
    torch.testing.assert_close(ops.rms_norm(x, eps=None), functional.rms_norm(x, (8,)))


def assert_takes_sparse_gradients(outputs, inputs):
    upstream = [torch.randn_like(output).relu() for output in outputs]
    expected = torch.autograd.grad(outputs, inputs, upstream, retain_graph=True)
    sparse = [grad.to_sparse() for grad in upstream]
    torch.testing.assert_close(torch.autograd.grad(outputs, inputs, sparse), expected)


# The other two end in operators of torch's that take none, as its own loss takes none.
@entries_that(lambda entry: entry.differentiable and entry.name not in ("cross_entropy", "linear_log_probs"))
def test_a_sparse_incoming_gradient(native_device, entry):
    function, _, args = first_call(entry, native_device)
    args = accuracy.leaves(args)
    assert_takes_sparse_gradients(variables(function(*args)), variables(args))


def test_a_sparse_incoming_gradient_of_a_fusion(native_device):
    make = Maker(native_device, torch.float32)
    inputs = x, weight, scale = accuracy.leaves([make(3, 8), make(8, 8), make(8)])
    outputs = [
        *rms_norm_and_input(x * 2, scale, (1e-6, 0.0, "llama")),
        *project_shared(x * 2, [weight, None, weight, scale]),
        project_gated(SPLIT["silu"], (x * 2, x * 3), weight, scale),
    ]
    assert_takes_sparse_gradients(outputs, inputs)
