"""`sample_tokens` against transformers' processors and `torch.multinomial`."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from polykernel.ops.catalogue import Maker
from polykernel.ops.sampling import State, sample_tokens

transformers = pytest.importorskip("transformers")


def ours(logits, noise, seen=None, top_k=0, top_p=1.0, min_p=0.0, temperature=1.0):
    tokens = torch.zeros(len(logits), dtype=torch.int64, device=logits.device)
    state = State(tokens, tokens + 1, tokens.repeat(1, 2, 1), seen, None, None)
    filters = (top_k, top_p, min_p) != (0, 1, 0)
    sample_tokens(logits, noise, state, None, None, filters, 0, 0, top_k, 1.5, temperature, top_p, min_p)
    return tokens


def assert_draws_alike(logits, top_k, top_p, min_p, temperature):
    earlier = Maker(logits.device, torch.float32).integers(logits.shape[1], len(logits), 9)
    processors = [
        transformers.RepetitionPenaltyLogitsProcessor(1.5),
        transformers.TemperatureLogitsWarper(temperature),
        top_k and transformers.TopKLogitsWarper(top_k),
        top_p < 1 and transformers.TopPLogitsWarper(top_p),
        min_p and transformers.MinPLogitsWarper(min_p),
    ]
    scores = transformers.LogitsProcessorList(filter(None, processors))(earlier, logits.float())
    torch.manual_seed(top_k)
    theirs = scores.softmax(1).multinomial(1)[:, 0]
    torch.manual_seed(top_k)
    noise = torch.empty_like(logits, dtype=torch.float32).exponential_()
    seen = torch.zeros_like(logits, dtype=torch.uint8).scatter_(1, earlier, 1)
    assert ours(logits, noise, seen, top_k, top_p, min_p, temperature).equal(theirs)


@settings(max_examples=12)
@given(
    size=st.sampled_from([3, 700]),
    top_k=st.sampled_from([0, 1, 2, 5, 40]),
    top_p=st.sampled_from([1.0, 0.91, 0.37, 0.0]),
    min_p=st.sampled_from([0.0, 0.3]),
    temperature=st.sampled_from([1.0, 0.25, 2.0**-20]),
)
def test_it_draws_what_transformers_would(device, size, top_k, top_p, min_p, temperature):
    logits = Maker(device, torch.float32, top_k)(3, size)
    logits[1], logits[2, 1::2] = logits[1].round(), -torch.inf  # Ties, and banned tokens.
    # Which of some ties top-p keeps is up to torch's sort, which is stable only on long rows.
    assert_draws_alike(logits if top_p == 1 else logits[::2], top_k, top_p, min_p, temperature)


@pytest.mark.parametrize("spread", [0.0, 1.0, 4.0])
@pytest.mark.parametrize(
    "filters",
    [(0, 1.0, 0.0), (50, 1.0, 0.0), (20, 0.93, 0.0), (0, 0.9, 0.0), (5000, 0.8, 0.0), (0, 1.0, 0.1)],
)
def test_a_real_vocabulary(gpu, spread, filters):
    assert_draws_alike(spread * Maker(gpu, torch.bfloat16)(16, 151936), *filters, 0.5)


def test_greedy_is_argmax(device):
    logits = Maker(device, torch.float32)(5, 150).round()
    logits[1, [70, 140]], logits[2], logits[3], logits[4, 149] = torch.nan, -torch.inf, -0.0, torch.inf
    logits[3, 9] = 0.0
    assert ours(logits, None).tolist() == [logits[0].argmax().item(), 70, 0, 0, 149]


def test_logits_that_are_no_distribution_raise_on_the_cpu():
    with pytest.raises(RuntimeError):
        ours(torch.full((1, 4), torch.nan), torch.ones(1, 4))
