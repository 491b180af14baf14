"""A call waits for the device at most once, and new lengths compile nothing."""

import warnings
from contextlib import contextmanager

import pytest
import torch
from layers.batches import assert_close, assert_same_step, packed, padded, stepped
from layers.models import causal_lm, encoder, twins

import polykernel
from polykernel.ops.loss.loop import ChunkLoop

WIDE = {"hidden_size": 128, "head_dim": 32, "vocab_size": 2048}


def rows(*lengths):
    return ["1" * length + "0" * (max(lengths) - length) for length in lengths]


@contextmanager
def counting_waits(monkeypatch):
    waits, synchronize = [], torch.cuda.Event.synchronize
    monkeypatch.setattr(
        torch.cuda.Event, "synchronize", lambda event: (waits.append(event), synchronize(event))
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits += [(each.filename, each.lineno) for each in caught if "synchronizing CUDA" in str(each.message)]


@pytest.mark.parametrize("unpad", [None, False])
@pytest.mark.parametrize("job", ["full", "padded", "packed"])
def test_a_step_waits_once(gpu, job, unpad, monkeypatch):
    model = polykernel.kernelize(causal_lm("llama", **WIDE).to(gpu, torch.bfloat16).train(), unpad=unpad)
    lengths = (700, 700) if job == "full" else (700, 300)
    inputs = packed([lengths], gpu) if job == "packed" else padded(rows(*lengths), gpu)
    stepped(model, inputs)
    with counting_waits(monkeypatch) as waits:
        stepped(model, inputs)
    assert len(waits) == 1, waits


def test_an_embedding_waits_once(gpu, monkeypatch):
    model = polykernel.kernelize(encoder().to(gpu, torch.bfloat16).eval(), unpad=True)
    with torch.inference_mode():
        model(**(inputs := padded("right", gpu, labels=None)))
        with counting_waits(monkeypatch) as waits:
            model(**inputs)
    assert len(waits) == 1, waits


def test_new_lengths_compile_nothing(gpu, monkeypatch):
    import triton

    model = polykernel.kernelize(causal_lm("llama", **WIDE).to(gpu, torch.bfloat16).train())
    for lengths in ((700, 300), (70, 30)):  # The loss has other kernels for few tokens.
        stepped(model, padded(rows(*lengths), gpu))
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    for lengths in ((1024, 16), (701, 333, 5), (17, 3), (512, 256, 256)):
        stepped(model, padded(rows(*lengths), gpu))
        stepped(model, packed([lengths], gpu))
    assert compiled == []


@pytest.fixture
def tokens_in_loss(monkeypatch):
    counts, start = [], ChunkLoop.start
    monkeypatch.setattr(ChunkLoop, "start", lambda loop: counts.append(loop.count) or start(loop))
    return counts


def test_the_loss_goes_by_the_early_count(native_device, tokens_in_loss):
    inputs = padded("right", native_device)
    assert_same_step(twins(causal_lm("llama"), native_device), inputs)
    assert tokens_in_loss == [15]  # With the three labels that the shift drops.


def test_labels_that_change_during_the_call_are_counted_again(native_device, tokens_in_loss):
    results = []
    for model in twins(causal_lm("llama"), native_device):
        inputs = padded("right", native_device)
        model.model.register_forward_hook(lambda *_, labels=inputs["labels"]: (labels.fill_(5), None)[1])
        results.append(stepped(model, inputs))
    assert_close(*results)
    assert tokens_in_loss == [21]


def test_a_loss_function_may_give_every_token_a_target(native_device):
    def ForCausalLMLoss(logits, labels, **_):
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten().clamp(min=0))

    models = twins(causal_lm("llama"), native_device)
    for model in models:
        model.loss_function = ForCausalLMLoss
    inputs = padded("right", native_device)
    assert_same_step(models, {"input_ids": inputs["input_ids"], "labels": inputs["labels"]})


def test_an_edit_of_an_inference_mask_is_followed(native_device):
    def edit(_, args, kwargs):
        kwargs["attention_mask"][0, 5:] = 0

    results = []
    for model in twins(causal_lm("llama").eval(), native_device):
        model.model.register_forward_pre_hook(edit, with_kwargs=True)
        with torch.inference_mode():
            inputs = padded("right", native_device)
            results.append((model(**inputs).loss, inputs["attention_mask"]))
    assert_close(*results)
    assert results[0][1].sum() == 12


def test_the_shifted_labels_of_one_row_reach_the_kernels_aligned(native_device, monkeypatch):
    addresses, start = [], ChunkLoop.start
    monkeypatch.setattr(
        ChunkLoop, "start", lambda loop: addresses.append(loop._tokens.target.data_ptr()) or start(loop)
    )
    assert_same_step(twins(causal_lm("llama", layers=1), native_device), packed([(5, 3)], native_device))
    assert [address % 16 for address in addresses] == [0]
