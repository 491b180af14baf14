"""Attention by documents in place of transformers' dense masks."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from layers.batches import MASKS, assert_close, assert_same_step, counts, packed, padded, reasons, stepped
from layers.models import causal_lm, encoder, twins
from torch.nn import functional

import polykernel
from polykernel.layers.attention import calls
from polykernel.layers.attention.layout import Layout

transformers = pytest.importorskip("transformers")


@pytest.fixture(autouse=True)
def at_any_length(monkeypatch):
    """A GPU would leave such short rows to the dense mask."""
    monkeypatch.setattr(calls, "_LONG", 0)


@pytest.fixture
def no_dense_mask(monkeypatch, native_device):
    """After one pass, which has confirmed transformers' function by its dense masks."""

    def forbid():
        monkeypatch.setattr(Layout, "dense", property(lambda _: pytest.fail("a dense mask was built")))

    return forbid


def of_all_logits(output):
    return output.logits.sin().mean()


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("make", [lambda: causal_lm("llama"), encoder], ids=["causal", "bidirectional"])
def test_a_call_without_labels_is_right_at_every_position(native_device, make, mask):
    models, inputs = twins(make(), native_device), padded(mask, native_device, labels=None)
    assert_close(*(model(**inputs).logits for model in models))
    assert_same_step(models, inputs, loss_of=of_all_logits)
    if native_device.type == "cpu":
        assert counts(models[0], "attention") == ((0, 2) if mask == "holes" and make != encoder else (2, 0))


@pytest.mark.parametrize(
    "inputs",
    [lambda device: padded("right", device), lambda device: packed([(3, 1, 6), (5, 5)], device)],
    ids=["padded", "packed"],
)
def test_no_dense_mask_is_built(native_device, no_dense_mask, inputs):
    models = twins(causal_lm("llama"), native_device)
    stepped(models[0], inputs(native_device))
    no_dense_mask()
    assert_same_step(models, inputs(native_device))
    assert counts(models[0], "attention") == (2, 0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_nor_by_a_checkpoint_that_saves_it(native_device, no_dense_mask, reentrant):
    models = twins(causal_lm("gpt2", attn_pdrop=0.0).train(), native_device)
    for model in models:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    stepped(models[0], padded("right", native_device))
    no_dense_mask()
    assert_same_step(models, padded("right", native_device))


@pytest.mark.parametrize("options", [{}, {"use_cache": True}, {"attention_mask": True}], ids=str)
def test_documents_are_separated_only_where_transformers_does(native_device, options):
    models, inputs = twins(causal_lm("llama"), native_device), packed([(3, 4), (2, 5)], native_device)
    if options.get("attention_mask"):
        options = {"attention_mask": torch.ones_like(inputs["input_ids"])}
    assert_same_step(models, inputs | options)
    assert counts(models[0], "attention") == (0 if options else 1, 0)


@pytest.mark.parametrize("window", [1, 3, 7, 8, 9])
def test_a_sliding_window(native_device, window):
    models = twins(causal_lm("mistral", sliding_window=window), native_device)
    batches = [padded(mask, native_device, labels=labels) for mask in MASKS for labels in ("real", None)]
    for inputs in (*batches, packed([(6, 2)], native_device), packed([(8,)], native_device)):
        assert_same_step(models, inputs, **{} if "labels" in inputs else {"loss_of": of_all_logits})
    assert counts(models[0], "attention")[0] >= 6


def test_a_window_to_both_sides(native_device):
    tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 1)
    models = twins(encoder("modernbert", local_attention=4, **tokens), native_device)
    for mask in ("right", "holes", ("11111111",)):
        assert_same_step(models, padded(mask, native_device))
    sliding = [each for each in polykernel.report(models[0]).replaced if each.kind == "attention"][1]
    assert sliding.calls == 2


def test_random_batches(native_device):
    models = [twins(make, native_device) for make in (causal_lm("gemma3_text", sliding_window=3), encoder())]
    rows = st.lists(st.text("01", min_size=6, max_size=6), min_size=1, max_size=3)

    @settings(max_examples=25)
    @given(
        rows,
        st.sampled_from(models),
        st.lists(st.booleans(), min_size=6, max_size=6).filter(lambda x: any(x[1:])),
    )
    def check(mask, pair, has_label):
        inputs = padded(mask, native_device, labels="all")
        inputs["labels"][:, ~torch.tensor(has_label)] = -100
        assert_same_step(pair, inputs)
        assert_close(*(model(inputs["input_ids"], inputs["attention_mask"]).logits for model in pair))

    check()


def test_a_query_of_nan_is_not_hidden(native_device):
    models = twins(causal_lm("llama"), native_device)
    for model in models:
        model.model.layers[0].self_attn.q_proj.weight.data[0, 0] = torch.nan
        assert model(**packed([(3, 4)], native_device)).loss.isnan()
    assert counts(models[0], "attention") == (1, 0)


def test_a_users_own_mask_keeps_the_models_path(native_device):
    models, inputs = twins(causal_lm("llama"), native_device), padded("right", native_device)
    prefix = torch.ones(3, 1, 8, 8, dtype=torch.bool, device=native_device).tril()
    prefix[..., :3] = True
    assert_same_step(models, inputs | {"attention_mask": prefix})
    assert counts(models[0], "attention") == counts(models[0], "padding") == (0, 1)


def test_a_hook_may_read_and_change_the_mask(native_device):
    def hide_first_key(layer, args, kwargs):
        seen.append(kwargs["attention_mask"].tolist())
        kwargs["attention_mask"][:, :, 1:, 0] = False

    models, seen = twins(causal_lm("llama"), native_device), []
    for model in models:
        model.model.layers[1].register_forward_pre_hook(hide_first_key, with_kwargs=True)
    assert_close(*(model(**padded("right", native_device)).logits for model in models))
    assert seen[0] == seen[1]


def test_a_patch_of_sdpa_is_called(native_device, monkeypatch):
    models, sdpa = twins(causal_lm("llama"), native_device), functional.scaled_dot_product_attention
    monkeypatch.setattr(functional, "scaled_dot_product_attention", lambda *a, **k: 2 * sdpa(*a, **k))
    assert_same_step(models, padded("right", native_device))


def test_another_function_under_the_name_sdpa_is_called(native_device, monkeypatch):
    table, models = (
        transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS,
        twins(causal_lm("llama"), native_device),
    )
    sdpa = table["sdpa"]
    monkeypatch.setitem(
        table, "sdpa", lambda module, q, *args, **kwargs: sdpa(module, 2 * q, *args, **kwargs)
    )
    assert_same_step(models, padded("right", native_device))
    assert_same_step(models, packed([(3, 4)], native_device))
    assert "not transformers' SDPA" in reasons(models[0], "attention")


def test_attention_dropout_draws_the_same_numbers(native_device):
    models = twins(causal_lm("llama", attention_dropout=0.3).train(), native_device)
    assert_same_step(models, packed([(3, 4)], native_device))
    assert_same_step(models, padded("right", native_device))


def test_generate_from_prompts_padded_on_the_left(native_device):
    models, inputs = (
        twins(causal_lm("llama").eval(), native_device),
        padded("left", native_device, labels=None),
    )
    options = {
        "max_new_tokens": 4,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    assert_close(*(model.generate(**inputs, **options).logits for model in models))
    assert sum(counts(models[0], "attention")) == 4


@pytest.mark.parametrize("how", ["model", "layers", "forwards", "wrapped layers"])
@pytest.mark.slow
def test_compiled_models_and_layers(native_device, how):
    torch.compiler.reset()
    model, untouched = twins(causal_lm("llama"), native_device)
    for index, each in enumerate([model] if how == "model" else model.model.layers):
        if how == "wrapped layers":
            model.model.layers[index] = torch.compile(each, backend="eager", fullgraph=True)
        elif how == "forwards":
            each.forward = torch.compile(each.forward, backend="eager", fullgraph=True)
        else:
            each.compile(backend="eager", fullgraph=True)
    for inputs in (padded("right", native_device), packed([(3, 5)] * 3, native_device)):
        found = (stepped(each, inputs | {"use_cache": False}) for each in (model, untouched))
        assert_close(*([*each.values()] for each in found))


def test_the_reference_backend_leaves_the_masks_alone(native_device):
    model = polykernel.kernelize(copy.deepcopy(causal_lm("llama")).to(native_device))
    with polykernel.use_backend("reference"):
        stepped(model, padded("right", native_device))
    assert counts(model, "attention") == counts(model, "padding") == (0, 1)
