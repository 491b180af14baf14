"""Modules and modes of torch's that no rule serves. The model must run as it did."""

import pytest
import torch
from layers.adapters import lora_twins
from layers.models import assert_same_gradients, causal_lm, mixture, twins
from torch import nn

import polykernel

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")


def padded(device):
    ids = torch.randint(3, 64, (2, 9), generator=torch.Generator().manual_seed(0)).to(device)
    mask = (torch.arange(9) < torch.tensor([[9], [3]])).to(device)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def assert_runs_alike(models, device):
    assert_same_gradients(models, lambda model: model(**padded(device), use_cache=False).loss)
    prompt = padded(device)["input_ids"]
    assert torch.equal(*(model.generate(prompt, max_new_tokens=20, do_sample=False) for model in models))
    assert any(entry.calls for entry in polykernel.report(models[0]).replaced)


@pytest.mark.parametrize("is_late", [False, True])
def test_scripted_and_traced_parts(native_device, is_late):
    models = twins(causal_lm("llama"), native_device)
    if not is_late:
        polykernel.restore(models[0])
    for model in models:
        first, second = (polykernel.restore(layer.mlp) for layer in model.model.layers)
        model.model.layers[0].mlp, second.up_proj = torch.jit.script(first), torch.jit.script(second.up_proj)
        example = torch.ones(1, 2, 32, device=native_device)
        model.model.norm = torch.jit.trace(polykernel.restore(model.model.norm), example)
    if not is_late:
        polykernel.kernelize(models[0])
    assert_runs_alike(models, native_device)


def test_a_scripted_model_is_left_alone():
    with pytest.warns(UserWarning, match="replaced nothing"):
        model = polykernel.kernelize(torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.SiLU())))
    assert not polykernel.report(model).replaced and model(torch.ones(4)).shape == (4,)


def test_lazy_layers_that_have_no_weights_yet(native_device):
    models = twins(causal_lm("llama"), native_device)
    for model in map(polykernel.restore, models):
        model.model.layers[0].mlp.up_proj = nn.LazyLinear(48, device=native_device)
        model.lm_head = nn.LazyLinear(64, bias=False, device=native_device)
    assert polykernel.report(polykernel.kernelize(models[0])).replaced
    for model in models:
        torch.manual_seed(0)
        model(**padded(native_device))
    assert_runs_alike(models, native_device)


@pytest.mark.parametrize("kind", ["qwen3", "mixtral", "lora"])
def test_enable_grad_in_inference_mode(native_device, kind):
    base = mixture(kind) if kind == "mixtral" else causal_lm("qwen3")
    models = (lora_twins if kind == "lora" else twins)(base, native_device)
    with torch.inference_mode(), torch.enable_grad():
        ours, its = (model(**padded(native_device)) for model in models)
        torch.testing.assert_close((ours.loss, ours.logits), (its.loss, its.logits), rtol=1e-3, atol=1e-4)
    assert not ours.loss.requires_grad
