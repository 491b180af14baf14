"""The report's account of what has really run."""

import copy

import pytest
import torch
from layers.models import WIDTH, Block, batch, causal_lm
from setups.training import with_lora

import polykernel


def counts(model):
    report = polykernel.report(model)
    entries = (*report.replaced, *report.skipped)
    return {(e.path, e.kind): (e.calls, sum(e.fallbacks.values())) for e in entries if e.calls or e.fallbacks}


def rows(model):
    return [line.split() for line in str(polykernel.report(model)).splitlines()]


def loss_entry(model):
    report = polykernel.report(model)
    (entry,) = (entry for entry in (*report.replaced, *report.skipped) if entry.kind == "loss")
    return entry


def test_every_kernel_of_a_step_is_counted_and_equal_layers_share_a_row(native_device):
    model = polykernel.kernelize(causal_lm("llama", layers=12).to(native_device))
    assert counts(model) == {}
    for _ in range(2):
        model(**batch(native_device)).loss.backward()
    needed = [e for e in polykernel.report(model).replaced if e.kind not in ("attention", "padding")]
    assert counts(model) == {(e.path, e.kind): (2, 0) for e in needed}
    assert len(rows(model)) <= 12
    assert ["replaced", "model.layers.0-11.mlp", "(12)", "gated_mlp", "24"] in [
        row[:4] + row[5:6] for row in rows(model)
    ]
    assert counts(copy.deepcopy(model)) == counts(polykernel.kernelize(model)) == {}


def test_the_loss_counts_each_reason():
    model, inputs = polykernel.kernelize(causal_lm("llama", layers=1)), batch()
    model(inputs["input_ids"])
    with model.lm_head.register_forward_hook(lambda *_: None):
        model(**inputs), model(**inputs)
    assert loss_entry(model) in polykernel.report(model).skipped
    model(**inputs).logits.sum()
    assert (loss_entry(model).calls, loss_entry(model).fallbacks) == (
        1,
        {"the call had no labels": 1, "the head was not a plain linear layer without hooks": 2},
    )
    assert "2 fell back: the head was not" in str(polykernel.report(model))


def test_a_loss_that_is_bypassed_is_not_called_replaced():
    model = polykernel.kernelize(causal_lm("llama", layers=1))
    model(batch()["input_ids"])
    for _ in range(3):
        model.model(batch()["input_ids"])
    assert loss_entry(model) in polykernel.report(model).skipped
    model(**batch())
    assert loss_entry(model).calls == 1
    assert loss_entry(model).fallbacks["a trainer or other code called the decoder itself"] == 3


def test_berts_small_norms_are_shown_to_fall_back():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 2}
    model = polykernel.kernelize(transformers.BertModel(transformers.BertConfig(vocab_size=64, **sizes)))
    model(batch()["input_ids"])
    assert [count for (_, kind), count in counts(model).items() if kind == "layer_norm"] == [(0, 1)] * 5
    assert {tuple(row[:2]) for row in rows(model) if "layer_norm" in row} == {("fell", "back")}


def test_the_reference_is_a_fallback_and_an_unused_layer_is_shown():
    model = polykernel.kernelize(torch.nn.ModuleList([Block(), Block()]))
    with polykernel.use_backend("reference"):
        model[0](torch.randn(2, WIDTH))
    assert set(counts(model).values()) == {(0, 1)}
    assert [row[2] for row in rows(model) if row[:2] == ["not", "called"]] == ["1.norm", "1.mlp", "1.mlp.act"]


def test_compiled_calls_are_said_to_be_uncounted():
    torch.compiler.reset()
    model = polykernel.kernelize(causal_lm("llama", layers=1))
    model.model.compile(backend="eager", fullgraph=True)
    model(**batch(), use_cache=False)
    assert counts(model) == {("", "loss"): (1, 0)}
    assert {row[0] for row in rows(model) if "rms_norm" in row} == {"compiled"}


def test_a_wrapper_whose_inner_model_makes_the_loss_was_not_bypassed():
    model = polykernel.kernelize(with_lora(causal_lm("llama", layers=1)))
    model(**batch())
    assert [entry for entry in polykernel.report(model).skipped if entry.kind == "loss"] == []


def test_large_layers_without_a_kernel_are_named():
    def missing(name, **options):
        skipped = polykernel.report(polykernel.kernelize(causal_lm(name, **options))).skipped
        return {(each.kind, each.reason.split(",")[0]) for each in skipped if "no kernel" in each.reason}

    assert missing("llama") == missing("gpt2") == set()
    assert missing("bloom") == {("other", "there is no kernel for BloomAttention")}
    assert {kind for kind, _ in missing("mamba", state_size=4)} == {"linear_attention"}
