"""`generate` where `sample_tokens` chooses the tokens, which is whenever no score is asked for."""

import threading
import warnings

import pytest
import torch
from layers.batches import counts
from layers.generating import NEW, assert_agree, assert_same, generated, prompt, twins

from polykernel.layers.decode import sampler
from support.graphs import only_in_graphs

transformers = pytest.importorskip("transformers")
pytestmark = only_in_graphs
SAMPLING = {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.02, "repetition_penalty": 1.3}


@pytest.fixture
def launches(monkeypatch):
    found, launch = [], sampler.Sampler.launch
    monkeypatch.setattr(sampler.Sampler, "launch", lambda self: found.append(1) or launch(self))
    return found


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repetition_penalty": 1.5, "eos_token_id": [*range(20, 34)], "min_new_tokens": 9},
        {
            "do_sample": True,
            "top_k": 0,
            "eos_token_id": [*range(20, 30)],
            "min_length": 13,
            "pad_token_id": 7,
        },
        {"do_sample": True, "eos_token_id": [5, 9], "rows": 3, **SAMPLING},
    ],
)
@pytest.mark.parametrize(
    ("model_type", "settings"), [("mistral", {"sliding_window": 5}), ("gptj", {"rotary_dim": 4})]
)
def test_tokens_cache_and_random_state_are_the_untouched_models(
    place, launches, model_type, settings, options
):
    found = []
    for model in (models := twins(place, model_type, **settings)):
        generated(model, rows=options.get("rows", 2))
        found.append((generated(model, output_scores=False, **options), torch.rand(2, device=place)))
    assert_same(found[0][0], found[1][0])
    assert found[0][1].equal(found[1][1]) and counts(models[0], "decoding") == (2, 0)
    # But for the first two, and one where the cache grows.
    assert len(launches) >= max(found[0][0].sequences.shape[1] - 7 - 3, 1)


def test_samples_follow_their_distribution(place, launches):
    model, eager = twins(place)
    options = {"rows": 1, "num_return_sequences": 2000, "do_sample": True, "output_scores": False}
    generated(model, **options)
    launches.clear()
    tokens = generated(model, top_k=0, max_new_tokens=3, **options).sequences
    with torch.no_grad():
        expected = eager(tokens[:, :-1]).logits[:, -1].softmax(-1).sum(0)
    chi_squared = ((tokens[:, -1].bincount(minlength=64) - expected) ** 2 / expected).sum()
    assert launches and chi_squared < 110  # For 63 degrees of freedom, once in 4,000.


def test_a_streamer_gets_each_token_and_may_change_the_model(place, launches):
    def run(model):
        seen = []

        class Streamer:
            def put(self, tokens):
                seen.append(tokens)
                if len(seen) == 14:
                    model.model.norm.register_forward_hook(lambda _, __, output: -output)

            def end(self):
                seen.append(None)

        with torch.inference_mode():
            return generated(model, streamer=Streamer(), output_scores=False), seen

    (ours, saw), (theirs, expected) = map(run, twins(place))
    assert_same(ours, theirs)
    torch.testing.assert_close(saw, expected)
    assert len(saw) == NEW + 2 and len(launches) > 5


class Doubled(transformers.TemperatureLogitsWarper):
    def __call__(self, ids, scores):
        return 2 * scores


@pytest.mark.parametrize(
    "options",
    [
        {"no_repeat_ngram_size": 2},
        {"output_logits": True},
        {"max_time": 1e6},
        {"do_sample": True, "logits_processor": [Doubled(0.5)]},
        {
            "do_sample": True,
            "top_k": 0,
            "logits_processor": [transformers.TopKLogitsWarper(3, filter_value=0.0)],
        },
        {"do_sample": True, "top_k": 9, "logits_processor": [transformers.TopPLogitsWarper(0.5)]},
        {"logits_processor": [transformers.RepetitionPenaltyLogitsProcessor(2.0, prompt_ignore_length=12)]},
    ],
)
def test_any_other_processor_or_criterion_runs_itself(place, launches, options):
    assert_agree(twins(place), output_scores=False, **options)
    assert not launches


def test_another_thread_may_wait_for_the_device(gpu, place):
    (model, eager), errors, done = twins(place), [], threading.Event()

    def wait():
        while not done.is_set():
            try:
                torch.cuda.synchronize(), torch.accelerator.synchronize(), torch.cuda.empty_cache()
            except RuntimeError as error:
                errors.append(error)

    (thread := threading.Thread(target=wait)).start()
    try:
        for length in (5, 21, 40, 70):
            assert_agree((model, eager), length=length, output_scores=False)
    finally:
        done.set()
        thread.join()
    assert not errors and counts(model, "decoding") == (4, 0)


@pytest.mark.parametrize("change", ["temperature", "max_length", "eos_token_id"])
def test_a_streamer_may_change_a_processor_or_a_criterion(place, launches, change):
    def run(model):
        warper, length = transformers.TemperatureLogitsWarper(2.0), transformers.MaxLengthCriteria(7 + NEW)
        end, calls = transformers.EosTokenCriteria(torch.tensor([64], device=place)), []
        values = {"temperature": (warper, 0.01), "max_length": (length, 0)}
        owner, value = values.get(change, (end, torch.arange(64, device=place)))

        class Streamer:
            def put(self, _):
                calls.append(1)
                if len(calls) == 6:
                    setattr(owner, change, value)

            def end(self):
                pass

        given = {"logits_processor": [warper], "stopping_criteria": [length, end], "streamer": Streamer()}
        return generated(model, do_sample=True, top_k=0, output_scores=False, **given)

    assert_same(*map(run, twins(place)))
    assert launches


def test_inputs_may_be_on_the_cpu(gpu, place):
    options = {**prompt("cpu"), "output_scores": False, "do_sample": True, "eos_token_id": 5, **SAMPLING}
    with warnings.catch_warnings(action="ignore"):
        assert_agree(models := twins(place), **options)
    assert counts(models[0], "decoding") == (1, 0)
