"""Operators under torch.compile, torch.export, torch.func and tensor subclasses."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import polykernel
from polykernel import ops
from polykernel.ops.catalogue import Maker
from support import accuracy
from support.calls import (
    differentiable_entries,
    entries_that,
    every_entry,
    first_call,
    first_sample,
    variables,
)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def registered_calls(entry, sample):
    """The torch operators that a public call becomes, each with its arguments."""
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "polykernel":
                calls.append((operator, args))
            return operator(*args, **(kwargs or {}))

    sample = sample.map(torch.Tensor.detach)
    for place in entry.variables(sample):
        sample.arguments[place].requires_grad_()
    with Recorder():
        entry.function(*sample.args, **sample.kwargs)
    assert calls
    return calls


def block(x, weight, cos, sin):
    normed, total = ops.add_rms_norm(x, x.sin(), weight)
    heads = ops.layer_norm(normed, weight, weight).unflatten(-1, (-1, 16)).transpose(1, 2)
    q, k = ops.rope(heads, heads[:, :2], cos, sin)
    mixed = (q + k.mean(1, keepdim=True)).transpose(1, 2).flatten(2)
    return ops.silu_and_mul(ops.swiglu(ops.gelu_new(mixed), ops.rms_norm(total, weight, offset=1.0)))


def block_args(device, length):
    make = Maker(device, torch.float32)
    return make(2, length, 64), make(64), make(1, length, 16), make(1, length, 16)


@every_entry
@pytest.mark.slow
def test_opcheck(native_device, entry):
    samples = {sample.label: sample for sample in entry.samples(Maker(native_device, torch.float32))}
    for sample in (next(iter(samples.values())), samples[entry.awkward]):
        for operator, args in registered_calls(entry, sample):
            needs = [place for place, arg in enumerate(args) if getattr(arg, "requires_grad", False)]
            results = torch.library.opcheck(operator, tuple(accuracy.leaves(args, needs)))
            assert set(results.values()) == {"SUCCESS"}


@every_entry
@pytest.mark.slow
def test_compiles_whole_with_the_same_bits(native_device, entry):
    compiled = torch.compile(entry.function, fullgraph=True, backend="aot_eager")
    # No ignored tokens: an eager call leaves them out, and so sums in another order.
    sample = first_sample(entry, native_device).map(lambda t: t if t.is_floating_point() else t.clamp(min=0))
    call = sample.args, sample.kwargs, entry.variables(sample, entry.workloads["token"][0].constants)
    actual, expected = (accuracy.run(function, *call)[0] for function in (compiled, entry.function))
    # On the CPU its backward is torch's own products, whose layouts the compiler chooses.
    tolerance = 1e-5 if entry.name == "ssd_scan" and native_device.type == "cpu" else 0
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.slow
def test_inductor_compiles_once_for_all_lengths(native_device):
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=counter)
    for length in (5, 7, 19):
        args = block_args(native_device, length)
        with torch.compiler.set_stance("default" if length == 5 else "fail_on_recompile"):
            actual, expected = (accuracy.run(f, args, needs=[0, 1])[0] for f in (compiled, block))
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
    assert "polykernel.add_rms_norm" in counter.graphs[-1].code


def test_a_compiled_function_follows_use_backend(native_device):
    counter = CompileCounterWithBackend("eager")
    compiled = torch.compile(ops.rms_norm, fullgraph=True, backend=counter)
    x = torch.randn(2, 8, device=native_device)
    compiled(x)
    with polykernel.use_backend("reference"):
        compiled(x)
    assert ["polykernel" in graph.code for graph in counter.graphs] == [True, False]


def test_out_compiles(native_device):
    x, out = torch.randn(3, 16, device=native_device), torch.empty(3, 8, device=native_device)
    torch.compile(ops.silu_and_mul, fullgraph=True, backend="aot_eager")(x, out=out)
    assert torch.equal(out, ops.silu_and_mul(x))


def test_export(native_device):
    class Block(torch.nn.Module):
        forward = staticmethod(block)

    args = block_args(native_device, 3)
    exported = torch.export.export(Block(), args)
    assert "polykernel.rope" in exported.graph_module.code
    assert torch.equal(exported.module()(*args), block(*args))


@entries_that(lambda entry: entry.differentiable and not entry.composite)
def test_a_registered_operator_differentiates_float64(entry):
    sample = first_sample(entry, torch.device("cpu"))
    ((operator, args),) = registered_calls(entry, sample)
    assert operator.name() == f"polykernel::{entry.name}"
    expected, _ = accuracy.run(
        entry.reference, sample.args, sample.kwargs, entry.variables(sample), torch.float64
    )
    torch.testing.assert_close(accuracy.run(operator, args, dtype=torch.float64)[0], expected)


@differentiable_entries
def test_function_transforms(native_device, entry):
    function, reference, (x, *rest) = first_call(entry, native_device)

    def transformed(function):
        def of_x(x):
            return variables(function(x, *rest))[0]

        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(of_x(forward_ad.make_dual(x, x.cos()))).tangent
        leaf = x.detach().requires_grad_()
        result = of_x(leaf)
        batched = torch.autograd.grad(result, leaf, torch.stack([result, -result]), is_grads_batched=True)
        return (
            tangent,
            batched,
            torch.vmap(of_x)(torch.stack([x, -x])),
            torch.func.grad(lambda x: of_x(x).sum())(x),
        )

    torch.testing.assert_close(transformed(function), transformed(reference), rtol=1e-4, atol=1e-4)


def test_a_tensor_subclass_keeps_its_behaviour(native_device):
    class Tagged(torch.Tensor):
        pass

    x = torch.randn(2, 8, device=native_device)
    result = ops.rms_norm(x.as_subclass(Tagged))
    assert type(result) is Tagged
    torch.testing.assert_close(result.as_subclass(torch.Tensor), ops.rms_norm(x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(native_device, reentrant):
    def gradients(function):
        args = accuracy.leaves(block_args(native_device, 3), needs=[0, 1])
        function(*args).sum().backward()
        return args[0].grad, args[1].grad

    def checkpointed(*args):
        return torch.utils.checkpoint.checkpoint(block, *args, use_reentrant=reentrant)

    torch.testing.assert_close(gradients(checkpointed), gradients(block), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:Dynamo")
@pytest.mark.slow
def test_compiled_autograd_of_eager_calls(native_device):
    def gradients(context):
        leaves = accuracy.leaves(args, needs=[0, 1])
        loss = block(*leaves).sum()
        with context:
            loss.backward()
        return leaves[0].grad, leaves[1].grad

    args = block_args(native_device, 3)
    compiled = torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager"))
    torch.testing.assert_close(gradients(compiled), gradients(torch.enable_grad()), rtol=1e-4, atol=1e-4)
