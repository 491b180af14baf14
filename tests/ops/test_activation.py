"""What only the activations promise: `out=`, eager's rounding, and no memory beyond the output."""

import pytest
import torch

from polykernel import ops
from polykernel.ops.activation import reference
from polykernel.ops.catalogue import CATALOGUE, Maker
from polykernel.runtime import KERNEL_DTYPES
from support import accuracy

PACKED = [name for name in CATALOGUE if name.startswith("mul_") or name.endswith("_mul")]
UNARY = ["silu", "gelu", "gelu_tanh", "gelu_new", "gelu_fast", "gelu_quick"]
GATED = [(name, {}) for name in [*PACKED, "swiglu", "geglu"]]
GATED += [("geglu", {"approximate": "none"}), ("fatrelu_and_mul", {"threshold": 0.1})]


def every_gate(device, dtype):
    """Every half-precision value; in fp32, random bit patterns and normal values of several sizes."""
    if dtype != torch.float32:
        return torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(dtype).view(256, 256)
    bits = torch.randint(-(2**31), 2**31, (1024, 1024), device=device).to(torch.int32).view(dtype)
    return torch.cat([bits, *(scale * torch.randn(1024, 1024, device=device) for scale in (0.1, 1, 4, 30))])


def gated_args(name, gate, up):
    if name not in PACKED:
        return gate, up
    return (torch.cat([up, gate] if name == "mul_and_silu" else [gate, up], dim=-1),)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
@pytest.mark.parametrize(("name", "options"), GATED, ids=str)
def test_gated_activations_have_eagers_bits(gpu, name, options, dtype):
    if torch.version.cuda is None:
        pytest.skip("the kernels repeat the arithmetic of PyTorch's CUDA kernels")
    entry, gate = CATALOGUE[name], every_gate(gpu, dtype)
    for up in (torch.ones_like(gate), torch.randn_like(gate)):
        args = gated_args(name, gate, up)
        actual, expected = entry.function(*args, **options), entry.reference(*args, **options)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(actual.signbit() | actual.isnan(), expected.signbit() | expected.isnan())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", UNARY)
def test_every_half_precision_value_is_within_one_place(device, name, dtype):
    x = every_gate(device, dtype)
    x = x[x.abs() < 1e12]  # Beyond this, x^3 overflows in eager's gradient too.
    entry, ones = CATALOGUE[name], [torch.ones_like(x)]
    actual, _ = accuracy.run(entry.function, [x], upstream=ones)
    exact, _ = accuracy.run(entry.reference, [x], dtype=torch.float64, upstream=ones)
    # The absolute term is fp32's error in 1 + erf(x), which eager has too.
    torch.testing.assert_close(actual, exact, rtol=torch.finfo(dtype).eps, atol=1e-6, check_dtype=False)


@pytest.mark.parametrize("function", [ops.swiglu, ops.geglu])
def test_backward_uses_the_rounded_activation(device, function):
    make = Maker(device, torch.bfloat16)
    gate, up, upstream = 2 * make(8, 64), make(8, 64).requires_grad_(), make(8, 64)
    (d_up,) = torch.autograd.grad(function(gate, up), up, upstream)
    assert torch.equal(d_up, upstream * function(gate, torch.ones_like(gate)))


def test_mixed_dtypes_promote(device):
    gate, up = torch.randn(2, 8, device=device).bfloat16(), torch.randn(2, 8, device=device)
    accuracy.check(ops.swiglu, reference.swiglu, [gate, up])


def test_one_tensor_as_gate_and_up(device):
    x = torch.randn(2, 8, device=device, requires_grad=True)
    for create_graph in (False, True):
        actual, expected = (
            torch.autograd.grad(swiglu(x, x).sum(), x, create_graph=create_graph)
            for swiglu in (ops.swiglu, reference.swiglu)
        )
        torch.testing.assert_close(actual, expected)


def test_fatrelu_stops_an_infinite_gradient_below_its_threshold(device):
    x = torch.tensor([-1.0, 2.0], device=device, requires_grad=True)
    ops.fatrelu_and_mul(x).backward(torch.tensor([float("inf")], device=device))
    assert x.grad[0] == 0


@pytest.mark.parametrize("name", PACKED + UNARY)
def test_out_is_filled_and_its_neighbours_are_not(device, name):
    function, x = CATALOGUE[name].function, torch.randn(3, 20, device=device)
    expected = function(x)
    whole = torch.full((expected.numel() + 2,), 7.0, device=device)
    strided = torch.empty(expected.shape[::-1], device=device).T
    for out in (whole[1:-1].view_as(expected), strided):
        assert function(x, out=out) is out
        assert torch.equal(out, expected)
    assert whole[[0, -1]].tolist() == [7, 7]


def test_out_may_overlap_the_input(device):
    x = torch.randn(4, 6000, device=device)
    for function, source, target in [
        (ops.silu, lambda t: t, lambda t: t),
        (ops.silu, lambda t: t[:-1], lambda t: t[1:]),
        (ops.silu_and_mul, lambda t: t, lambda t: t[:, 3000:]),
        (ops.silu_and_mul, lambda t: t, lambda t: t[2:].view(4, 3000)),
    ]:
        memory = x.clone()
        assert torch.equal(function(source(memory), out=target(memory)), function(source(x)))


def test_out_invalidates_what_autograd_saved_of_it(device):
    weight, out = torch.ones(4, device=device, requires_grad=True), torch.ones(4, device=device)
    product = weight * out
    ops.silu(torch.ones(4, device=device), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


@pytest.mark.parametrize("name", PACKED + UNARY)
def test_nothing_is_allocated_beyond_the_output(gpu, name):
    memory = torch.get_device_module(gpu)
    for x in (torch.randn(64, 1024, device=gpu), torch.randn(64, 2048, device=gpu)[:, 1:1025]):
        memory.reset_peak_memory_stats()
        before = memory.memory_allocated()
        out = CATALOGUE[name].function(x)
        CATALOGUE[name].function(x, out=out)
        assert memory.max_memory_allocated() - before == out.nbytes
        del out


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_squared_relu_has_eagers_bits_for_every_half_precision_value(device, dtype):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(dtype).requires_grad_()
    outputs = ops.relu_squared(x), x.relu().square()
    gradients = [torch.autograd.grad(output, x, torch.ones_like(x))[0] for output in outputs]
    for ours, theirs in (outputs, gradients):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
