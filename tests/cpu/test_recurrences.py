import pytest
import torch

from polykernel import ops

from .checks import DTYPES, assert_accurate, random

pytestmark = pytest.mark.usefixtures("instruction_set")
BOUNDS = torch.tensor([0, 33, 33, 34, 70], dtype=torch.int32)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_convolution_on_partial_vectors_and_several_bands(dtype):
    for width, taps, bounds in ((5, 8, BOUNDS), (531, 4, None), (32, 1, BOUNDS.long())):
        x, weight = random(1, 70, width + 3, dtype=dtype)[..., 3:], random(width, taps, dtype=dtype)
        assert_accurate(
            lambda *x, bounds=bounds: ops.causal_conv1d(*x, activation="silu", cu_seqlens=bounds),
            [x, weight, random(width)],
        )


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_scans_on_partial_vectors_and_chunks(dtype):
    def delta_rule(*x):
        return ops.gated_delta_rule(*x[:5], normalize_qk=True, initial_state=x[5], cu_seqlens=BOUNDS)

    for dim, value_dim in ((5, 37), (48, 32)):
        q, k = (random(1, 70, 2, dim, dtype=dtype) for _ in range(2))
        v, rates = random(1, 70, 4, value_dim, dtype=dtype), random(1, 70, 4).sigmoid()
        assert_accurate(delta_rule, [q, k, v, -random(1, 70, 4).exp(), rates, random(4, 4, dim, value_dim)])
        assert_accurate(
            lambda *x: ops.ssd_scan(*x[:5], D=x[5]), [v, rates, -random(4).exp(), k, q, random(4)]
        )
