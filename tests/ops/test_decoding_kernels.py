"""`matvec` and `decode_attention` at real sizes, and overlapping. The catalogue's tests have the rest."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from polykernel.hardware import target
from polykernel.measure.dry_run import META, planned_for
from polykernel.ops.catalogue import Maker
from polykernel.ops.decode_attention import NO_ROTARY, decode_attention
from polykernel.ops.decode_attention import reference as attention
from polykernel.ops.matvec import NO_NORM, Arguments, matvec
from polykernel.ops.matvec import reference as products

EXACT = products.matvec, attention.decode_attention


def layers(make, rows, width, dim, capacity, has_adapters=False):
    """Gives three Llama layers as a function of the two operators, whether they overlap, and the dtype."""
    shapes = (
        (width, width),
        *[(width // 4, width)] * 2,
        (width, width),
        *[(3 * width, width)] * 2,
        (width, 3 * width),
    )
    weights = [make(*shape) / shape[1] ** 0.5 for shape in shapes]
    x, norm, angles = make(rows, width), 1 + make(width) / 4, make(rows, dim)
    caches = [make(rows, width // 4 // dim, capacity, dim) for _ in range(6)]
    position, real = torch.tensor([capacity - 3], device=make.device), make.integers(4, rows, capacity)

    def prepared(product, attend, overlaps, dtype):
        w, held = ([each.to(dtype, copy=True) for each in group] for group in (weights, caches))
        start, scale, cos, sin = (each.to(dtype) for each in (x, norm, angles.cos(), angles.sin()))
        rotary = NO_ROTARY._replace(cos=cos, sin=sin)

        def linear(x, weights, residual=None, norm=None, gate=""):
            call = Arguments(x, weights, dtype, dtype, residual=residual, gate=gate, overlaps=overlaps)
            if has_adapters:
                downs, ups = (
                    [each[:8] for each in weights],
                    [each.view(-1)[: 8 * len(each)].view(-1, 8) for each in weights],
                )
                call = call._replace(downs=downs, ups=ups, scalings=[2.0] * len(weights))
            return product(*call._replace(norm=NO_NORM._replace(weight=norm, eps=1e-6)))

        def run(x=start):
            for cache in zip(held[::2], held[1::2], strict=True):
                token = (each.view(rows, -1, dim) for each in linear(x, w[:3], norm=scale))
                mixed = attend(*token, *cache, position, real, None, 0, dim**-0.5, dtype, rotary, overlaps)
                (x,) = linear(mixed.reshape(rows, -1), w[3:4], x)
                (x,) = linear(*linear(x, w[4:6], norm=scale, gate="silu"), w[6:], x)
            return x

        return run

    return prepared


@pytest.mark.parametrize(("rows", "has_adapters"), [(1, False), (1, True), (2, True), (11, False)])
@pytest.mark.parametrize(
    ("dtype", "width", "dim", "capacity"), [(torch.float32, 32, 8, 32), (torch.bfloat16, 3072, 128, 1500)]
)
def test_overlapping_changes_no_bit(gpu, rows, has_adapters, dtype, width, dim, capacity):
    prepared = layers(Maker(gpu, dtype), rows, width, dim, capacity, has_adapters)
    exact, eager = (prepared(*EXACT, False, each)() for each in (torch.float64, dtype))
    alone, overlapping = (
        prepared(matvec, decode_attention, False, dtype)(),
        prepared(matvec, decode_attention, True, dtype),
    )
    assert (alone - exact).norm() <= 2 * (eager - exact).norm() + 1e-6 * exact.norm()
    overlapping()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # Only here do kernels follow closely enough.
        result = overlapping()
    for _ in range(20):
        graph.replay()
        assert result.equal(alone)


@pytest.mark.parametrize(("chip", "has_pdl"), [("sm_90", True), ("sm_80", False), ("gfx942", False)])
def test_every_launch_overlaps_where_the_chip_can(chip, has_pdl, monkeypatch):
    launching = pytest.importorskip("polykernel.runtime.triton_launch")
    monkeypatch.setattr(launching, "interpreting", lambda: False)
    make = Maker(torch.device("cpu"), torch.bfloat16)
    make.device = META
    launching.recorded_launches.clear()
    with planned_for(target(chip), "meta"):
        layers(make, 2, 512, 64, 256)(matvec, decode_attention, True, make.dtype)()
    found = {(each.constants["PDL"], "launch_pdl" in each.options) for each in launching.recorded_launches}
    assert found == {(has_pdl, has_pdl)}


@settings(max_examples=10)
@given(capacity=st.integers(1, 40), position=st.integers(0, 90), window=st.integers(0, 45))
def test_attention_sees_the_last_tokens_of_a_ring(device, capacity, position, window):
    make = Maker(device, torch.float32)
    q, keys, values = make(1, 2, 1, 8), make(1, 1, position + 1, 8), make(1, 1, position + 1, 8)
    rings = [torch.full((1, 1, capacity, 8), torch.nan, device=device) for _ in range(2)]
    for ring, whole in zip(rings, (keys, values), strict=True):
        for each in range(position):
            ring[:, :, each % capacity] = whole[:, :, each]
    token, now = (x[:, :, -1] for x in (q, keys, values)), torch.tensor([position], device=device)
    found = decode_attention(*token, *rings, now, None, None, window, 0.3, torch.float32, NO_ROTARY, False)
    seen = min(window or capacity, capacity)
    scores = (0.3 * q @ keys[:, :, -seen:].mT).softmax(-1)
    torch.testing.assert_close(found, (scores @ values[:, :, -seen:])[:, :, 0])
    assert rings[1][:, :, position % capacity].equal(values[:, :, -1])


def test_a_weight_of_another_width_raises(native_device):
    make = Maker(native_device, torch.float32)
    with pytest.raises(ValueError, match="weights must have shape"):
        matvec(*Arguments(make(1, 8), [make(4, 9)], make.dtype, make.dtype))
