"""The chunked recurrences against the plain one in float64, token by token, and their documents."""

from itertools import accumulate, pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from polykernel import ops
from polykernel.ops.catalogue import Maker
from polykernel.ops.scan import reference
from polykernel.ops.scan.operators import scan
from polykernel.ops.scan.reference import Inputs, Options
from support import accuracy

RULES = {"delta": Options(True, True, 0.3), "ssd": reference.SSD}
# The logarithms of gates near 1, near 0, and both in turn.
GATES = {"open": (-9, 1), "shut": (3, 1), "mixed": (-2, 4)}


def inputs(make, length, gates="mixed", heads=(1, 2), dims=(8, 6)):
    q, k = (make(1, length, heads[0], dims[0]) / 2 for _ in range(2))
    mean, spread = GATES[gates]
    g = -(mean + spread * make(1, length, heads[1], dtype=torch.float32)).exp()
    state = make(1, heads[1], *dims, dtype=torch.float32)
    return q, k, make(1, length, heads[1], dims[1]), g, make(1, length, heads[1]).sigmoid(), state


def by_token(options, q, k, v, g, beta, state):
    outputs = []
    for token in zip(*(each.unbind(1) for each in (q, k, v, g, beta)), strict=True):
        output, state = reference.advance(*token, None, state, options)
        outputs.append(output)
    return torch.stack(outputs, 1), state


def in_chunks(function, options):
    return lambda *tensors: function(Inputs(*tensors[:5], None, tensors[5], None), options)


@pytest.mark.parametrize("gates", GATES)
@pytest.mark.parametrize("rule", RULES)
def test_the_reference_is_the_recurrence(rule, gates):
    args, needs = inputs(Maker(torch.device("cpu"), torch.float64), 131, gates), range(6)
    exact, upstream = accuracy.run(lambda *x: by_token(RULES[rule], *x), args, {}, needs, torch.float64)
    found, _ = accuracy.run(in_chunks(reference.scan, RULES[rule]), args, {}, needs, torch.float64, upstream)
    torch.testing.assert_close(found, exact, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("gates", GATES)
@pytest.mark.parametrize("rule", RULES)
def test_gates_near_zero_and_one(device, rule, gates):
    args = inputs(Maker(device, torch.float32), 37, gates)
    exact, upstream = accuracy.run(lambda *x: by_token(RULES[rule], *x), args, {}, range(6), torch.float64)
    found, _ = accuracy.run(
        in_chunks(scan, RULES[rule]), args, {}, range(6), upstream=[x.float() for x in upstream]
    )
    for ours, theirs in zip(found, exact, strict=True):
        assert (ours - theirs).abs().max() <= 1e-5 * theirs.abs().max() + 1e-12


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("gates", GATES)
@pytest.mark.parametrize("rule", RULES)
def test_a_long_row(native_device, rule, gates, dtype):
    dims = (32, 16) if native_device.type == "cpu" else (128, 128)
    args = inputs(Maker(native_device, dtype), 32768 + 13, gates, (1, 2), dims)
    accuracy.check(in_chunks(scan, RULES[rule]), in_chunks(reference.scan, RULES[rule]), args)


def test_a_gate_of_zero_forgets_all(device):
    q, k, v, g, beta, state = inputs(Maker(device, torch.float32), 9)
    g[:, 4] = -torch.inf
    whole = ops.gated_delta_rule(q, k, v, g, beta, initial_state=state)[0]
    torch.testing.assert_close(whole[:, 4:], ops.gated_delta_rule(*(x[:, 4:] for x in (q, k, v, g, beta)))[0])


@settings(max_examples=5)
@given(lengths=st.lists(st.sampled_from([0, 1, 2, 16, 35, 64]), min_size=1, max_size=3))
def test_nothing_crosses_a_documents_border(device, lengths):
    """Not even NaN, which the first one is made of."""
    bounds, make = [0, *accumulate([3, *lengths])], Maker(device, torch.float32)
    *tensors, _ = inputs(make, bounds[-1], heads=(1, 1))
    tensors[2][:, :3], weight = torch.nan, make(6, 4)

    def run(q, k, v, g, beta, **options):
        convolved = ops.causal_conv1d(v.flatten(2), weight, activation="silu", **options)
        return *ops.gated_delta_rule(q, k, v, g, beta, **options), convolved

    output, states, convolved = run(*tensors, cu_seqlens=torch.tensor(bounds))
    for index, (begin, end) in [*enumerate(pairwise(bounds))][1:]:
        found = output[:, begin:end], states[index, None], convolved[:, begin:end]
        torch.testing.assert_close(found, run(*(x[:, begin:end] for x in tensors)))


def test_the_convolution_is_torchs_and_goes_on_by_steps(device):
    make = Maker(device, torch.float32)
    x, weight, bias = make(2, 9, 5), make(5, 4), make(5)
    expected = torch.conv1d(x.mT.double(), weight[:, None].double(), bias.double(), padding=3, groups=5).mT[
        :, :9
    ]
    first, state = ops.causal_conv1d(x[:, :2], weight, bias, return_final_state=True)
    second, state = ops.causal_conv1d(x[:, 2:7], weight, bias, initial_state=state, return_final_state=True)
    steps = [ops.causal_conv1d_step(token, state, weight, bias)[:, None] for token in x[:, 7:].unbind(1)]
    torch.testing.assert_close(torch.cat((first, second, *steps), 1), expected.float())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cu_seqlens": torch.tensor([0, 4])}, "cu_seqlens must"),
        ({"initial_state": torch.zeros(2, 2, 8, 6)}, "initial_state must have shape"),
        ({"g": torch.zeros(1, 5, 1)}, "g must have shape"),
    ],
)
def test_bad_arguments(change, message):
    given = dict(
        zip(
            ["q", "k", "v", "g", "beta", "initial_state"],
            inputs(Maker(torch.device("cpu"), torch.float32), 5),
            strict=True,
        )
    )
    with pytest.raises((ValueError, RuntimeError), match=message):
        ops.gated_delta_rule(**given | change)
