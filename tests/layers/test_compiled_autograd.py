"""Compiled autograd after a kernelized model's eager forward."""

import pytest
import torch
from layers.adapters import assert_all_fused, lora_twins, tokens
from layers.batches import assert_close, counts, padded, stepped
from layers.models import causal_lm, twins
from torch._dynamo.utils import counters

from polykernel.layers.buckets import REPEATS

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Dynamo")]


def assert_same_gradients(models, inputs, loss_of=lambda output: output.loss):
    ours, untouched = models
    loss_of(untouched(**inputs)).backward()
    loss = loss_of(ours(**inputs))
    torch.compiler.reset()
    captures = counters["compiled_autograd"]["captures"]
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: loss.backward(), backend="aot_eager")()
    assert counters["compiled_autograd"]["captures"] > captures
    assert_close(*([each.grad for each in model.parameters()] for model in models))


def with_a_hook(output):
    output.logits.register_hook(lambda grad: 2 * grad)
    return output.loss


@pytest.mark.parametrize("loss_of", [lambda output: output.loss, with_a_hook], ids=["plain", "hooked"])
def test_fused_loss(native_device, loss_of):
    models = twins(causal_lm("llama", layers=1), native_device)
    assert_same_gradients(models, tokens(native_device), loss_of)
    assert counts(models[0], "loss") == (1, 0)


def test_every_adapter_gets_its_gradient(native_device):
    models = lora_twins(causal_lm("llama", layers=1), native_device)
    assert_same_gradients(models, tokens(native_device))
    assert_all_fused(models[0])


def test_an_adapted_head(native_device):
    models = lora_twins(causal_lm("llama", layers=1), native_device, target_modules=["lm_head", "q_proj"])
    assert_same_gradients(models, tokens(native_device))
    assert counts(models[0], "linear") == counts(models[0].base_model.model, "loss") == (1, 0)


@pytest.mark.parametrize("at_pads", [0, 1])
def test_logits_of_dropped_pads(native_device, at_pads):
    inputs = padded("right", native_device)
    weights = inputs["attention_mask"].clamp(min=at_pads)[..., None]
    models = twins(causal_lm("llama", layers=1), native_device)
    assert_same_gradients(models, inputs, lambda out: out.loss + (weights * out.logits).square().mean())
    assert counts(models[0], "padding")[0] == 1


@pytest.mark.parametrize("lora", [False, True])
def test_layers_that_run_as_cuda_graphs(graph_device, lora):
    models = (lora_twins if lora else twins)(causal_lm("llama", layers=2).train(), graph_device)
    for _ in range(REPEATS):
        stepped(models[0], tokens(graph_device))
    models[0].zero_grad()
    assert_same_gradients(models, tokens(graph_device))
    assert counts(models[0], "cuda_graph") == (1, 0)
