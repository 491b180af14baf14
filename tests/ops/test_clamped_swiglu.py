"""What is particular to the clamped SwiGLU: its source, its limits and its pairs."""

from types import SimpleNamespace

import pytest
import torch

from polykernel import ops
from polykernel.ops.catalogue import CATALOGUE, Maker
from polykernel.runtime import KERNEL_DTYPES
from support import accuracy

reference = CATALOGUE["clamped_swiglu"].reference
NAN, INF = float("nan"), float("inf")


@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
def test_the_reference_is_transformers_gate(dtype):
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

    def theirs(x):
        return GptOssExperts._apply_gate(SimpleNamespace(alpha=1.702, limit=7.0), x)

    x = 5 * Maker(torch.device("cpu"), dtype)(9, 256)
    torch.testing.assert_close(accuracy.run(reference, [x])[0], accuracy.run(theirs, [x])[0], rtol=0, atol=0)


@pytest.mark.parametrize("limit", [7.0, 2.995, 3.005, 0.0])  # bf16 has only 3 for the two in the middle.
@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
def test_values_at_and_around_the_limit(device, dtype, limit):
    edge = torch.tensor(limit, dtype=dtype)
    around = torch.stack([edge, *(edge.nextafter(edge + step) for step in (-1, 1))])
    numbers = torch.cat([around, -around, torch.tensor([0.5, NAN, INF, -INF], dtype=dtype)])
    x = torch.cartesian_prod(numbers, numbers).to(device)
    upstream = [torch.ones(len(x), 1)]
    actual, eager = (
        accuracy.run(f, [x], {"limit": limit}, upstream=upstream)[0] for f in (ops.clamped_swiglu, reference)
    )
    tolerance = 8 * torch.finfo(dtype).eps
    torch.testing.assert_close(actual, eager, rtol=tolerance, atol=tolerance, equal_nan=True)


def test_a_clamped_value_stops_an_infinite_gradient(device):
    x = torch.tensor([8.0, 8.0, 8.0, -8.0], device=device)
    (_, gradient), _ = accuracy.run(ops.clamped_swiglu, [x], upstream=[torch.tensor([INF, NAN])])
    assert gradient.tolist() == [0, 0, 0, 0]


@pytest.mark.parametrize("dtype", KERNEL_DTYPES[1:], ids=str)
def test_every_gate_is_within_its_two_roundings(native_device, dtype):
    gate = torch.arange(-(2**15), 2**15, device=native_device).short().view(dtype)
    x = torch.stack([gate, torch.full_like(gate, 0.3)], dim=-1).flatten()
    exact = accuracy.without_kernels(reference)(x.double())
    tolerances = {"rtol": 1.01 * torch.finfo(dtype).eps, "atol": 1e-7}
    torch.testing.assert_close(ops.clamped_swiglu(x).double(), exact, **tolerances, equal_nan=True)
