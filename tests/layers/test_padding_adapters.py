"""Dropping the pads of models with LoRA adapters and quantised weights."""

import copy

import pytest
import torch
from layers.batches import assert_close, assert_same_step, counts, padded, reasons, stepped
from layers.models import causal_lm, twins
from setups.training import with_lora
from torch.nn import functional

import polykernel
from polykernel.layers.padding import layer

transformers = pytest.importorskip("transformers")


@pytest.fixture
def load(native_device, tmp_path):
    """Gives a new model each time, with the same quantised weights."""
    pytest.importorskip("bitsandbytes")
    base = causal_lm("qwen2", hidden_size=64, intermediate_size=128, head_dim=16)
    twins(base)[1].save_pretrained(tmp_path)

    def quantized(dtype=torch.float32, **options):
        four_bits = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "load_in_4bit": True}
        config = transformers.BitsAndBytesConfig(bnb_4bit_compute_dtype=dtype, **four_bits | options)
        return transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path, quantization_config=config, dtype=dtype, device_map={"": native_device}
        ).train()

    return quantized


def assert_near(actual, expected):
    """In bf16, at every position."""
    errors = (actual.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)
    assert errors.max() < 0.2


@pytest.mark.parametrize("mask", ["right", "left"])
@pytest.mark.parametrize("options", [{}, {"use_dora": True}], ids=["lora", "dora"])
def test_qlora_drops_its_pads(load, native_device, mask, options):
    models = polykernel.kernelize(with_lora(load(), **options)), with_lora(load(), **options)
    for each in models:
        each.gradient_checkpointing_enable()
    assert_same_step(models, padded(mask, native_device))
    assert counts(models[0], "padding") == (1, 0)


@pytest.mark.parametrize("storage", ["uint8", "float32"])
def test_qloras_logits_are_eagers(load, native_device, storage):
    model, untouched = (with_lora(load(bnb_4bit_quant_storage=storage)) for _ in range(2))
    models, inputs = (polykernel.kernelize(model), untouched), padded("left", native_device)
    assert_same_step(models, inputs, loss_of=lambda output: output.loss + output.logits.square().mean())
    assert counts(model, "padding") == (1, 0)


@pytest.mark.parametrize("is_training", [False, True])
def test_the_logits_of_a_quantised_model_without_adapters(load, native_device, is_training):
    model, untouched = (load(torch.bfloat16, bnb_4bit_quant_storage="bfloat16") for _ in range(2))
    models, inputs = (polykernel.kernelize(model), untouched), padded("right", native_device)
    with torch.no_grad():
        assert_near(*(each.train(is_training)(**inputs).logits for each in models))
    assert counts(model, "padding") == (1, 0)


def test_a_read_leaves_the_quantised_weights_alone(load, native_device):
    model = polykernel.kernelize(with_lora(load())).eval()
    model.enable_input_require_grads()
    weight = model.get_decoder().layers[0].mlp.up_proj.base_layer.weight
    before = weight.data.clone()
    assert model(**padded("right", native_device)).logits.any(-1).all()
    assert torch.equal(weight.data, before) and counts(model, "padding") == (1, 0)


def test_llm_int8_keeps_its_pads(load, native_device):
    model = polykernel.kernelize(with_lora(load(load_in_4bit=False, load_in_8bit=True)))
    model(**padded("right", native_device))
    assert "is quantized" in reasons(model, "padding")


def test_fp32_adapters_on_a_bf16_model_give_logits_at_the_pads(native_device):
    untouched = with_lora(twins(causal_lm("llama"), native_device)[1].bfloat16())
    model, inputs = polykernel.kernelize(copy.deepcopy(untouched)), padded("right", native_device)
    assert_near(model(**inputs).logits, untouched(**inputs).logits)
    assert counts(model, "padding") == (1, 0)


@pytest.fixture
def dropping(native_device):
    base = twins(causal_lm("llama"), native_device)[1]
    return polykernel.kernelize(with_lora(base, lora_dropout=0.5, lora_alpha=32).train())


def test_adapters_dropout_needs_no_mode(dropping, native_device, monkeypatch):
    first = stepped(dropping, inputs := padded("right", native_device))
    monkeypatch.setattr(layer, "_PaddedDropout", None)  # Only the proof, which is over, needs it.
    assert_close(stepped(dropping, inputs), first)
    assert dropping(**inputs).loss != first["loss"] and counts(dropping, "padding") == (3, 0)


def test_the_logits_after_adapters_dropout_made_the_loss(dropping, native_device):
    inputs = padded("right", native_device)
    output = dropping(**inputs)
    logits, labels = output.logits[:, :-1].flatten(0, 1), inputs["labels"][:, 1:].flatten()
    assert_close(functional.cross_entropy(logits, labels), output.loss)
    assert output.logits.any(-1).all() and counts(dropping, "padding") == (1, 0)
    output.logits[inputs["attention_mask"] == 0].sum().backward()
    assert all(each.grad.any() for each in dropping.parameters() if each.requires_grad)


def test_a_changed_weight_is_noticed_despite_the_dropout(dropping, native_device):
    inputs = padded("right", native_device)
    with torch.no_grad():
        output = dropping(**inputs)
        dropping.get_decoder().layers[1].mlp.up_proj.base_layer.weight.neg_()
    assert torch.equal(output.logits.any(-1), inputs["attention_mask"] == 1)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_the_models_own_dropout_still_draws_eagers_numbers(native_device):
    untouched = with_lora(twins(causal_lm("gpt2"), native_device)[1]).train()
    model = polykernel.kernelize(copy.deepcopy(untouched))
    assert_same_step((model, untouched), padded("right", native_device))
    assert counts(model, "padding") == (1, 0)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_both_kinds_of_dropout_are_recomputed_alike(native_device):
    base = with_lora(twins(causal_lm("gpt2"), native_device)[1], lora_dropout=0.2).train()
    models, inputs = (
        [polykernel.kernelize(copy.deepcopy(base)) for _ in range(2)],
        padded("right", native_device),
    )
    models[0].gradient_checkpointing_enable()
    assert_same_step(models, inputs)
    assert models[0](**inputs).logits.any(-1).all() and counts(models[0], "padding") == (2, 0)
