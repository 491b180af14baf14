"""Modulation and group norm on random layouts, and what the catalogue's tests do not reach."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from polykernel import ops
from polykernel.ops import grouped_norm
from polykernel.ops.catalogue import CATALOGUE, Maker
from support import accuracy

HALVES = st.sampled_from([torch.bfloat16, torch.float16])
X, VECTOR = torch.ones(2, 3, 4), torch.ones(2, 1, 4)


def check(name, args, options, needs=None):
    accuracy.check(CATALOGUE[name].function, CATALOGUE[name].reference, args, options, needs, magnitude=4.0)


@pytest.mark.slow
@settings(max_examples=25)
@given(data=st.data(), dtype=HALVES, norm=st.sampled_from([None, "layer", "rms"]))
def test_modulation_of_random_layouts(device, data, dtype, norm):
    make, leading = Maker(device, dtype), data.draw(st.lists(st.integers(1, 4), max_size=3))
    axes, width = data.draw(st.integers(0, len(leading))), data.draw(st.integers(8, 70))
    cut = tuple(slice(data.draw(st.integers(0, 1)), None) for _ in leading)
    x = make(*(size + each.start for size, each in zip(leading, cut, strict=True)), width)[cut]
    gate, scale, shift = make(*leading[:axes], *[1] * (len(leading) - axes), 3 * width).chunk(3, -1)
    needs = data.draw(st.sets(st.integers(0, 4), min_size=1))
    check("gated_add_modulate", (x, gate, make(*x.shape), scale, shift), {"norm": norm}, needs)


@pytest.mark.slow
@settings(max_examples=25)
@given(data=st.data(), dtype=HALVES, is_last=st.booleans(), activation=st.sampled_from([None, "silu"]))
def test_group_norm_of_random_layouts(device, data, dtype, is_last, activation):
    make, (batch, groups) = Maker(device, dtype), data.draw(st.tuples(st.integers(1, 2), st.integers(1, 3)))
    channels = groups * data.draw(st.integers(2, 11))
    sides = data.draw(st.lists(st.integers(2, 7), min_size=2, max_size=3))
    x = make(batch, *sides, channels).movedim(-1, 1) if is_last else make(batch, channels, *sides)
    check("group_norm", (x, groups, make(channels), make(channels)), {"activation": activation})
    assert ops.group_norm(x, groups).stride() == x.stride()


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["layer", "rms"])
def test_several_rows_wider_than_a_tile(device, norm):
    make = Maker(device, torch.float32)
    x, (gate, scale, shift) = make(2, 4, 8200)[:, 1:] + 3, make(3, 2, 1, 8200)
    check("gated_add_modulate", (x, gate, make(*x.shape), scale, shift), {"norm": norm})
    check("modulate", (x, scale, shift), {"norm": norm})


@pytest.mark.parametrize("is_last", [False, True])
def test_a_large_group_far_from_zero_with_an_outlier_first(native_device, is_last):
    make = Maker(native_device, torch.float32)
    x = (make(1, 200, 201, 8).movedim(-1, 1) if is_last else make(1, 8, 200, 201)) + 30
    x[:, :, 0, 0] = 500
    check("group_norm", (x, 2, make(8), make(8)), {"activation": "silu"})


def test_a_gpus_autocast_widens_group_norm(device, monkeypatch):
    def widened(x, *args):
        return CATALOGUE["group_norm"].reference(x.to(torch.promote_types(x.dtype, torch.float32)), *args)

    monkeypatch.setattr(grouped_norm, "widens_under_autocast", lambda x: True)
    make = Maker(device, torch.float32)
    accuracy.check(ops.group_norm, widened, (make(2, 4, 24).bfloat16(), 2, make(4), make(4)))


@pytest.mark.parametrize("used", [0, 1])
def test_one_result_of_the_fused_form(device, used):
    def gradients(function):
        leaves = accuracy.leaves(args)
        function(*leaves, norm="layer")[used].sin().sum().backward()
        return [leaf.grad for leaf in leaves]

    make, entry = Maker(device, torch.float32), CATALOGUE["gated_add_modulate"]
    args = make(2, 3, 8), make(2, 1, 8), make(2, 3, 8), make(2, 1, 8), make(2, 1, 8)
    torch.testing.assert_close(gradients(entry.function), gradients(entry.reference), rtol=1e-4, atol=1e-5)


def test_a_frozen_gate_or_scale_saves_no_activation(native_device):
    saved, make = [], Maker(native_device, torch.float32)
    x, vector = make(2, 3, 8).requires_grad_(), make(2, 1, 8)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t):
        ops.modulate(ops.gated_add(x, vector, x), vector, vector)
    assert saved == [vector.shape] * 2


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("scale", lambda: ops.modulate(X, torch.ones(2, 4))),
        ("shift", lambda: ops.modulate(X, VECTOR, 1.0)),
        ("norm", lambda: ops.modulate(X, VECTOR, norm="batch")),
        ("eps", lambda: ops.gated_add_modulate(X, VECTOR, X, VECTOR, eps=-1.0)),
        ("dtype", lambda: ops.gated_add(X, VECTOR, X, dtype=torch.int32)),
        ("residual", lambda: ops.gated_add(VECTOR, VECTOR, X)),
        ("dtype", lambda: ops.modulate(X, X, dtype=torch.float8_e4m3fn)),
        ("num_groups", lambda: ops.group_norm(X, 2)),
        ("weight", lambda: ops.group_norm(X, 3, torch.ones(4))),
        ("activation", lambda: ops.group_norm(X, 3, activation="gelu")),
    ],
)
def test_errors_name_the_argument(name, call):
    with pytest.raises((ValueError, TypeError), match=f"^{name} "):
        call()
