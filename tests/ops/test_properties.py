"""Random shapes and strides: a view gives what its contiguous copy gives, and what the reference gives."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from polykernel.ops.catalogue import CATALOGUE
from support import accuracy
from support.calls import every_entry, first_call

quick = settings(max_examples=25)
leading = st.lists(st.integers(1, 4), max_size=3)


def strided(data, shape, device):
    return scattered(data, torch.randn(shape).to(device))


def scattered(data, tensor):
    """A copy with random axis order, steps and offset, and poison in its gaps."""
    shape, poison = tensor.shape, float("nan") if tensor.is_floating_point() else 127
    order = data.draw(st.permutations(range(len(shape))))
    steps = [data.draw(st.sampled_from([1, 1, 1, 2])) for _ in shape]
    starts = [data.draw(st.sampled_from([0, 0, 1, 4])) for _ in shape]
    sizes = [start + size * step for start, size, step in zip(starts, shape, steps, strict=True)]
    whole = torch.empty_permuted(sizes, order, dtype=tensor.dtype, device=tensor.device).fill_(poison)
    view = whole[tuple(slice(start, None, step) for start, step in zip(starts, steps, strict=True))]
    return view.copy_(tensor)


def assert_like_the_reference(name, args, **options):
    entry = CATALOGUE[name]
    actual, upstream = accuracy.run(entry.function, args, options)
    exact, _ = accuracy.run(entry.reference, args, options, dtype=torch.float64, upstream=upstream)
    torch.testing.assert_close(actual, exact, rtol=2e-5, atol=2e-5, check_dtype=False)


@every_entry
@settings(max_examples=4)
@given(st.data())
def test_every_tensor_may_be_a_view(native_device, entry, data):
    function, _, args = first_call(entry, native_device)
    expected, upstream = accuracy.run(function, args)
    actual, _ = accuracy.run(function, [scattered(data, arg) for arg in args], upstream=upstream)
    torch.testing.assert_close(actual, expected, rtol=2e-5, atol=2e-5)


@quick
@given(st.sampled_from(["gelu", "mul_and_silu", "swiglu"]), leading, st.integers(1, 40), st.data())
def test_activations(device, name, batch, width, data):
    shape = [*batch, 2 * width if "mul" in name else width]
    assert_like_the_reference(name, [strided(data, shape, device) for _ in range(1 + (name == "swiglu"))])


@quick
@given(st.sampled_from(["rms_norm", "add_rms_norm", "layer_norm"]), leading, st.integers(1, 70), st.data())
def test_norms(device, name, batch, width, data):
    second = {"rms_norm": [], "add_rms_norm": [[*batch, width]], "layer_norm": [[width]]}[name]
    shapes = [[*batch, width], *second, [width]]
    assert_like_the_reference(name, [strided(data, shape, device) for shape in shapes], eps=0.1)


@quick
@given(
    st.tuples(*[st.integers(1, 2)] * 2, *[st.integers(1, 3)] * 2),
    st.integers(1, 9),
    st.integers(0, 5),
    st.booleans(),
    st.data(),
)
def test_rope(device, sizes, pairs, unrotated, interleaved, data):
    *tokens, q_heads, k_heads = sizes
    axis = data.draw(st.integers(0, 2))
    table = [data.draw(st.sampled_from([size, 1])) for size in tokens] + [2 * pairs]
    heads = [[*tokens[:axis], count, *tokens[axis:], 2 * pairs + unrotated] for count in (q_heads, k_heads)]
    args = [strided(data, shape, device) for shape in (*heads, table, table)]
    assert_like_the_reference("rope", args, unsqueeze_dim=axis, interleaved=interleaved)
