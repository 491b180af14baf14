"""Real architectures, in the set-ups that they are used in."""

import copy
import inspect
import io

import pytest
import torch
from layers.models import assert_agree, causal_lm, step, twins

import polykernel
from polykernel.layers import built_in

LOSS = {"linear_cross_entropy": 1}
LLAMA = {"rms_norm": 3, "add_rms_norm": 2, "rope": 2, "swiglu": 2, **LOSS}
# The operator calls of one forward pass through two layers.
MODELS = {
    "llama": ({}, LLAMA),
    "mistral": ({}, LLAMA),
    "qwen2": ({}, LLAMA),
    "qwen3": ({}, {"rms_norm": 3, "add_rms_norm": 2, "rms_norm_rope": 2, "swiglu": 2, **LOSS}),
    "gemma2": ({}, {"rms_norm": 7, "add_rms_norm": 2, "rope": 2, "geglu": 2, **LOSS}),
    "phi3": (
        {"partial_rotary_factor": 0.5, "resid_pdrop": 0.1},
        {"rms_norm": 3, "add_rms_norm": 2, "rope": 2, "silu_and_mul": 2, **LOSS},
    ),
    "gpt2": ({}, {"layer_norm": 5, "gelu_tanh": 2, **LOSS}),
}


@pytest.mark.parametrize("name", MODELS)
def test_loss_and_gradients(name, native_device, calls, monkeypatch):
    monkeypatch.setattr(built_in, "SMALL_INPUT", 0)
    options, expected = MODELS[name]
    model, untouched = twins(causal_lm(name, **options).train(), native_device)
    assert_agree(model, untouched)
    assert calls == expected
    assert polykernel.report(model).skipped == []
    assert {entry.backend for entry in polykernel.report(model).replaced} <= {"cpu", "triton"}


def error(results, exact):
    return sum((results[name].float() - value).norm() ** 2 for name, value in exact.items()) ** 0.5


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt2"])
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_as_accurate_as_eager(name, autocast, native_device, calls, monkeypatch):
    monkeypatch.setattr(built_in, "SMALL_INPUT", 0)
    model, untouched = twins(causal_lm(name).eval(), native_device)
    exact = step(copy.deepcopy(untouched))

    def in_bfloat16(model):
        if autocast:
            return step(model, torch.autocast(native_device.type, torch.bfloat16)(model.__call__))
        return step(model.bfloat16())

    ours, eager = in_bfloat16(model), in_bfloat16(untouched)
    assert calls == MODELS[name][1]
    assert ours["output"].dtype == eager["output"].dtype
    assert error(ours, exact) < 2 * error(eager, exact)


def test_generation(native_device, calls):
    model, untouched = twins(causal_lm("llama").eval(), native_device)
    prompt = torch.tensor([[0, 0, 5, 6], [7, 8, 9, 10]], device=native_device)
    options = {"attention_mask": prompt != 0, "max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    assert torch.equal(model.generate(prompt, **options), untouched.generate(prompt, **options))
    assert calls["rope"] == 2 * 6


def test_rotary_that_turns_the_other_way_goes_on_doing_so(calls):
    assert_agree(*twins(causal_lm("nanochat", layers=1)))
    assert calls["rope"] == 1


def test_only_the_instance_changes(calls):
    def outline(model):
        modules = [
            (path, type(part), inspect.signature(part.forward)) for path, part in model.named_modules()
        ]
        return modules, list(model.state_dict()), [id(parameter) for parameter in model.parameters()]

    model, other = causal_lm("llama"), causal_lm("llama")
    before, attributes = outline(model), [set(vars(module)) for module in model.modules()]
    random_state, fired = torch.get_rng_state(), []
    for module in model.modules():
        module.register_forward_pre_hook(lambda *_: fired.append(True))
    polykernel.kernelize(model)
    assert outline(model) == before and torch.equal(torch.get_rng_state(), random_state) and not fired
    step(other)
    step(polykernel.restore(model))
    assert not calls
    assert [set(vars(module)) for module in model.modules()] == attributes


def saved_and_loaded(model):
    torch.save(model, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_keeps_its_kernels_and_uses_its_own_weights(duplicate, native_device, calls):
    model, untouched = twins(causal_lm("gemma2"), native_device)
    duplicated = duplicate(model)
    assert polykernel.report(duplicated) == polykernel.report(model)
    for parameter in polykernel.restore(model).parameters():
        parameter.detach().zero_()
    assert_agree(duplicated, untouched)
    assert calls == MODELS["gemma2"][1]


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_recomputes(reentrant, native_device, calls):
    model, untouched = twins(causal_lm("llama").train(), native_device)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_agree(model, untouched)
    assert calls["add_rms_norm"] == calls["rope"] == 4


def test_gradient_checkpointing_survives_a_later_change_of_class(calls):
    model, untouched = twins(causal_lm("llama").train())
    for layer in model.model.layers:
        layer.__class__ = type("Sharded", (type(layer),), {})  # As FSDP does.
    model.gradient_checkpointing_enable()
    assert_agree(model, untouched)
    assert calls["rope"] == 4


def test_kernelized_on_the_meta_device_and_loaded_afterwards(native_device, calls):
    untouched = causal_lm("llama").to(native_device)
    with torch.inference_mode():
        model = polykernel.kernelize(copy.deepcopy(untouched).to("meta"))
    assert {entry.backend for entry in polykernel.report(model).replaced} == {"reference"}
    assert all("only while" in entry.reason for entry in polykernel.report(model).replaced)
    model.load_state_dict(copy.deepcopy(untouched.state_dict()), assign=True)
    model.model.rotary_emb = untouched.model.rotary_emb
    assert "reference" not in {entry.backend for entry in polykernel.report(model).replaced}
    assert_agree(model, untouched)
    assert calls == LLAMA


@pytest.mark.parametrize("first", [False, True])
def test_offloaded_weights_are_reported_where_they_run(first, native_device):
    accelerate = pytest.importorskip("accelerate")
    model = causal_lm("llama", layers=1)
    expected = polykernel.report(polykernel.kernelize(copy.deepcopy(model).to(native_device)))
    accelerate.cpu_offload(polykernel.kernelize(model) if first else model, native_device)
    assert model.lm_head.weight.is_meta
    found = polykernel.report(model if first else polykernel.kernelize(model))
    assert found.replaced == [entry for entry in expected.replaced if entry.kind != "padding"]
    assert [(entry.kind, "offloaded" in entry.reason) for entry in found.skipped] == [("padding", True)]


def test_lora_added_afterwards(native_device, calls):
    peft = pytest.importorskip("peft")
    adapted = []
    for model in twins(causal_lm("llama"), native_device):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        adapted.append(peft.get_peft_model(model, config).train())
    assert_agree(*adapted)
    assert calls == LLAMA
