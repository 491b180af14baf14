"""Packed batches in models that write their recurrences out, or that do not look at the positions."""

import copy
import pickle
import sys
import warnings
from dataclasses import replace

import pytest
import torch
from architectures.cases import CASES
from architectures.sweep import _perturbed
from layers.test_hybrids import (
    LENGTHS,
    assert_equals_its_documents,
    flattened,
    tokens,
    two_packed_rows,
)
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn import functional

import polykernel

transformers = pytest.importorskip("transformers")


def slow(*names):
    return [pytest.param(each, marks=pytest.mark.slow) for each in names]


WRITTEN_OUT = ["mamba", "minimax", "zaya", *slow("falcon_mamba", "recurrent_gemma", "rwkv", "xlstm")]
BLIND = ["mamba", "mamba2", *slow("qwen4_text", "rwkv")]  # Untouched, they see no documents in positions.


# Layers that the sweep's small models lack: attention, and embeddings of n-grams.
OPTIONS = {
    "recurrent_gemma": {"num_hidden_layers": 3},
    "qwen4_exp_text": {"ple_layer_ids": [1], "eos_token_id": 1},
}


def twins(name, device):
    if name not in CASES:
        pytest.skip("this release of transformers lacks it")
    eager = _perturbed(replace(CASES[name], options=OPTIONS.get(name, {}))).to(device)
    return polykernel.kernelize(copy.deepcopy(eager)), eager


def assert_as_untouched(models, **inputs):
    ours, theirs = (each.eval()(**inputs).logits for each in models)
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", WRITTEN_OUT)
def test_a_packed_batch_equals_its_documents(native_device, name):
    model, eager = (each.train() for each in twins(name, native_device))
    shared = {"position_ids": torch.arange(21, device=native_device)[None] % 8}
    for has_bounds in (True, False):
        assert_equals_its_documents(model, eager, flattened(native_device, has_bounds=has_bounds))
    assert_equals_its_documents(model, eager, rows := two_packed_rows(native_device))
    found = (
        model(
            rows["input_ids"], position_ids=shared["position_ids"].expand(count, -1), use_cache=False
        ).logits
        for count in (1, 2)
    )
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("name", [*WRITTEN_OUT, "mamba2", *slow("qwen4_exp_text", "qwen4_moe")])
def test_the_loss_under_checkpointing(native_device, name, reentrant):
    model, eager = (each.train() for each in twins(name, native_device))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    batch = flattened(native_device, has_bounds=False)
    labels = batch["input_ids"].masked_fill(batch["position_ids"] == 0, -100)
    loss = model(**batch, labels=labels, use_cache=False).loss
    documents = batch["input_ids"].split(LENGTHS, 1)
    logits = torch.cat([eager(input_ids=each, use_cache=False).logits[0] for each in documents])
    expected, found = functional.cross_entropy(logits[:-1], labels[0, 1:]), []
    for each, value in ((model, loss), (eager, expected)):
        value.backward()
        found.append((value, {name: x.grad for name, x in each.named_parameters() if x.grad is not None}))
    torch.testing.assert_close(*found, rtol=2e-3, atol=2e-4)


@pytest.mark.parametrize("name", BLIND)
def test_positions_that_do_not_mean_packing(native_device, name):
    models, ids = twins(name, native_device), tokens(native_device, 1)
    columns = torch.arange(21, device=native_device)[None]
    gap, padded = columns + 5 * (columns > 9), (columns - 3).clamp_min(0)
    for positions in (columns, columns + 7, gap, 2 * columns, 0 * columns, (columns % 8).expand(3, 1, 21)):
        assert_as_untouched(models, input_ids=ids, position_ids=positions, use_cache=False)
    assert_as_untouched(models, input_ids=ids, position_ids=columns % 8, use_cache=True)
    assert_as_untouched(models, input_ids=ids, position_ids=columns % 8)
    mask = (columns >= 3).long()
    assert_as_untouched(models, input_ids=ids, position_ids=padded, attention_mask=mask, use_cache=False)


@pytest.mark.parametrize("name", ["minimax", "zaya", *slow("recurrent_gemma")])
def test_recurrences_follow_attention(native_device, name):
    batch, models = two_packed_rows(native_device), twins(name, native_device)
    assert_as_untouched(models, **batch, use_cache=True)
    assert_as_untouched(models, **batch, use_cache=False, attention_mask=batch["input_ids"] > 0)
    assert_as_untouched(
        models, **flattened(native_device, has_bounds=True) | {"position_ids": None}, use_cache=False
    )


@pytest.mark.slow
def test_several_rows_stay_where_attention_can_split_only_one(native_device):
    assert_as_untouched(twins("qwen4_text", native_device), **two_packed_rows(native_device), use_cache=False)


def test_a_pickle_and_a_checkpoint_round_a_layer(native_device):
    model, eager = (each.train() for each in twins("mamba", native_device))
    assert_equals_its_documents(pickle.loads(pickle.dumps(model)), eager, two_packed_rows(native_device))
    for each in (model, eager):
        each.backbone.layers[0] = checkpoint_wrapper(each.backbone.layers[0])
    assert_equals_its_documents(model, eager, two_packed_rows(native_device))


def test_a_final_state_is_that_of_each_rows_last_document(native_device):
    (model, eager), batch = twins("minimax", native_device), two_packed_rows(native_device)
    options, ids = {"use_cache": False, "output_attentions": True}, batch["input_ids"]
    finals = [eager(each, **options).attentions[-1] for each in (ids[:1, 13:], ids[1:, 20:])]
    found = model(**batch, **options).attentions[-1]
    torch.testing.assert_close(found, torch.cat(finals), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", slow("recurrent_gemma", "qwen4_text"))
def test_a_decoder_that_a_trainer_calls(native_device, monkeypatch, name):
    monkeypatch.setattr("polykernel.layers.padding.model.promised_for", lambda _: object())
    (model, eager), batch = twins(name, native_device), flattened(native_device, has_bounds=False)
    parts = [eager.model(each, use_cache=False)[0] for each in batch["input_ids"].split(LENGTHS, 1)]
    found = model.model(**batch, use_cache=False)[0]
    torch.testing.assert_close(found, torch.cat(parts, 1), rtol=1e-3, atol=1e-4)


def as_if_partitioned(model):
    for each in model.parameters():
        each.ds_id = 0


@pytest.mark.parametrize("name", ["mamba", "minimax", *slow("jamba", "qwen4_exp_text")])
def test_no_part_that_gathers_its_weights_runs_for_each_document(native_device, name):
    models, batch = twins(name, native_device), flattened(native_device, has_bounds=False)
    other = copy.deepcopy(models[0])
    as_if_partitioned(models[0])
    assert_as_untouched(models, **batch, use_cache=False)
    assert ["ZeRO-3" in str(polykernel.report(each)) for each in (models[0], other)] == [True, False]


def test_our_recurrences_need_no_second_call_or_raise(native_device, monkeypatch):
    (model, eager), batch = twins("mamba2", native_device), two_packed_rows(native_device)
    as_if_partitioned(model)
    assert_equals_its_documents(model, eager, batch)
    monkeypatch.setattr(sys.modules[type(eager).__module__], "causal_conv1d_fn", lambda x, *_, **__: x)
    with pytest.raises(RuntimeError, match="ranks would hang"):
        model(**batch, use_cache=False)


def test_a_model_that_a_hook_calls_has_its_own_documents(native_device):
    (model, _), others, ids = (
        twins("mamba", native_device),
        twins("mamba", native_device),
        tokens(native_device),
    )
    model.backbone.norm_f.register_forward_hook(
        lambda *_: assert_as_untouched(others, input_ids=ids, use_cache=False)
    )
    model(**two_packed_rows(native_device), use_cache=False)


def test_packages_for_packing_do_not_serve_a_recurrence_that_is_written_out(native_device, monkeypatch):
    model, eager = twins("minimax", native_device)
    monkeypatch.setitem(sys.modules, "fla", sys)
    assert_equals_its_documents(model, eager, flattened(native_device, has_bounds=True))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mamba", "minimax", "mamba2"])
def test_compiled_layers_keep_documents_apart(native_device, name):
    model, eager = (each.eval() for each in twins(name, native_device))
    for each in [model.base_model] if name == "mamba2" else model.base_model.layers:
        each.compile(backend="eager", fullgraph=name == "mamba2")
    with warnings.catch_warnings(action="ignore"):
        for batch in (two_packed_rows(native_device), flattened(native_device, has_bounds=False)):
            assert_equals_its_documents(model, eager, batch)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mamba", "zaya"])
def test_it_still_compiles_to_one_graph(native_device, name):
    (model, eager), ids = twins(name, native_device), tokens(native_device, length=5)
    model.eval().base_model.compile(backend="eager", fullgraph=True)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        assert_as_untouched((model, eager), input_ids=ids, use_cache=False)
