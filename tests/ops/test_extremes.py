"""Offsets beyond 32 bits, and the narrowest and widest rows."""

import pytest
import torch

from polykernel import ops
from polykernel.ops.catalogue import CATALOGUE, Maker
from polykernel.runtime import backends
from support import accuracy
from support.calls import entries_that, every_entry, first_call

NORMS = {"rms_norm": (1, 1), "add_rms_norm": (2, 1), "layer_norm": (1, 2)}


def far_apart(tensor, axis):
    """A copy whose last slice along `axis` is 2^31 elements in. Untouched memory costs the host nothing."""
    strides = list(tensor.contiguous().stride())
    strides[axis] = -(-(2**27) // (tensor.shape[axis] - 1)) * 16
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def assert_as_if_alone(function, args, far):
    actual, upstream = accuracy.run(function, [far, *args[1:]], needs=[0])
    torch.testing.assert_close(actual, accuracy.run(function, args, needs=[0], upstream=upstream)[0])


@every_entry
def test_rows_far_apart(device, entry):
    function, _, args = first_call(entry, device, torch.float16)
    rows = args[0].flatten(0, -2)
    assert_as_if_alone(function, args, far_apart(rows, 0).view(args[0].shape))


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_rope_slices_far_apart(device, axis):
    make = Maker(device, torch.float16)
    args = [make(3, 3, 3, 16), make(3, 1, 3, 16), make(3, 3, 16), make(3, 3, 16)]
    assert_as_if_alone(ops.rope, args, far_apart(args[0], axis))


@pytest.mark.parametrize("name", ["gelu", "silu_and_mul", "rms_norm", "layer_norm", "rope", "cross_entropy"])
def test_more_than_two_to_the_31_elements(gpu, name):
    def function(x):
        if name == "cross_entropy":
            return ops.cross_entropy(x, x.new_ones(len(x), dtype=torch.int64), reduction="none")
        if name != "rope":
            return CATALOGUE[name].function(x)
        table = torch.linspace(-1, 1, 128, device=gpu, dtype=x.dtype).expand(1, 128)
        heads = x.unflatten(-1, (-1, 128))
        return ops.rope(heads, heads[:, :1].detach(), table, table.flip(-1))[0]

    def last_rows(x):
        x = x.detach().requires_grad_()
        result = function(x)
        (gradient,) = torch.autograd.grad(result, x, result.detach())
        return result[-2:].clone(), gradient[-2:].clone()

    x = torch.randn(2**19 + 2, 4096, device=gpu, dtype=torch.bfloat16)
    torch.testing.assert_close(last_rows(x), last_rows(x[-2:].clone()), rtol=0, atol=0)
    del x
    torch.get_device_module(gpu).empty_cache()


@pytest.mark.parametrize("width", [1, 2, 8192, 8193, 16385, 2**20])
@entries_that(lambda entry: entry.name in NORMS)
def test_norm_widths(device, entry, width):
    make, (inputs, parameters) = Maker(device, torch.float32), NORMS[entry.name]
    if width == 2**20 and backends.forced == "triton" and device.type == "cpu":
        width = 2**16  # The interpreter would take half a minute over the same loops.
    rows = 1 if width >= 2**16 else 7 if width <= 2 else 3
    args = [make(rows, width) for _ in range(inputs)] + [make(width) for _ in range(parameters)]
    # In so narrow a row the input's gradient is what is left when two terms near 1 / sqrt(eps + x^2) cancel.
    accuracy.check(
        entry.function, entry.reference, args, {"eps": 0.01}, magnitude=10.0 if width <= 2 else 0.0
    )
