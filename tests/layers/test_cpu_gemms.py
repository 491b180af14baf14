"""Whole models on a CPU where torch's usual GEMMs are slow: none of them runs, and the numbers stay."""

import copy

import pytest
import torch
from layers.adapters import adapted
from layers.batches import assert_same_step, padded, stepped
from layers.models import batch, causal_lm, twins
from torch import nn

from polykernel.layers.attention import widening

pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("cpu_gemms")
GEMMS = "aten::mm", "aten::addmm", "aten::addmm_"


def checkpointed(model, reentrant=False):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def profiled(call):
    """Its result, and the dtypes in which torch's usual GEMMs and attention ran."""
    with torch.profiler.profile(record_shapes=True) as profile:
        result = call()
    events = profile.profiler.kineto_results.events()
    gemms = {each.dtypes()[1] for each in events if each.name() in GEMMS}
    return result, gemms, {each.dtypes()[0] for each in events if "flash_attention" in each.name()}


SETUPS = {
    "plain": lambda model: model,
    "checkpoints": checkpointed,
    "reentrant checkpoints": lambda model: checkpointed(model, True),
    "frozen layers": lambda model: model.model.layers.requires_grad_(False) and model,
}


@pytest.mark.parametrize("setup", SETUPS)
def test_fp32_runs_on_onednn(setup):
    models = [SETUPS[setup](each.train()) for each in twins(causal_lm("qwen2"))]
    assert_same_step(models, batch())
    assert profiled(lambda: stepped(models[0], batch()))[1] == set()


@pytest.mark.parametrize(
    "setup", ["plain", "checkpoints", "autocast", "padded", pytest.param("lora", marks=pytest.mark.slow)]
)
def test_bf16_runs_in_fp32_and_is_as_accurate(monkeypatch, setup):
    monkeypatch.setattr(widening, "LEAST_QUERIES", 1)
    inputs, base = padded("right", "cpu") if setup == "padded" else batch(), causal_lm("qwen2").train()
    base = adapted(base) if setup == "lora" else SETUPS.get(setup, SETUPS["plain"])(base)
    models = [each.bfloat16() for each in twins(base)]
    exact = stepped(copy.deepcopy(models[1]).double(), inputs)

    def error(model):
        if setup == "autocast":  # As Accelerate does.
            model.float().forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
        found = stepped(model, inputs)
        return sum(
            (found[name] - x).norm() / x.norm() for name, x in exact.items() if "k_proj.bias" not in name
        )

    ours, gemms, attention = profiled(lambda: error(models[0]))
    assert ours <= 2 * error(models[1])
    assert "c10::BFloat16" not in gemms and attention == {"float"}


def test_logits_without_labels():
    model, eager = twins(causal_lm("llama"))
    with torch.no_grad():
        output, gemms, _ = profiled(lambda: model(batch()["input_ids"]))
    torch.testing.assert_close(output.logits, eager(batch()["input_ids"]).logits, rtol=1e-3, atol=1e-4)
    assert not gemms


def test_hooks_subclasses_and_patches_still_run(monkeypatch):
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    for model in (models := twins(causal_lm("llama"))):
        first, second = (each.self_attn.o_proj for each in model.model.layers)
        first.register_forward_hook(lambda _, __, output: 3 * output)
        second.__class__ = Doubled
    assert_same_step(models, batch())
    linear = nn.functional.linear
    monkeypatch.setattr(nn.functional, "linear", lambda *args: linear(*args).tanh())
    assert_same_step(twins(causal_lm("llama")), batch())


def test_a_lone_layers_output_may_be_overwritten_and_differentiated_twice():
    def slopes(model):
        x = torch.randn(2, 5, 32, generator=torch.Generator().manual_seed(0), requires_grad=True)
        output = (mlp := model.model.layers[0].mlp.requires_grad_(False))(x).mul_(2)
        (slope,) = torch.autograd.grad(output.square().sum(), x, create_graph=True)
        with torch.inference_mode():
            return slope, mlp(x), x

    found = [slopes(each) for each in twins(causal_lm("llama", mlp_bias=True))]
    torch.testing.assert_close(
        *((a, b, torch.autograd.grad(a.sum(), x)) for a, b, x in found), rtol=1e-3, atol=1e-4
    )


@pytest.mark.parametrize("made", ["weights", "input"])
def test_a_frozen_model_takes_inference_tensors(made):
    def output(model):
        with torch.inference_mode():
            model = copy.deepcopy(model) if made == "weights" else model
        with torch.inference_mode(made == "input"):
            x = torch.linspace(-1, 1, 320).view(2, 5, 32)
        return model.model.layers[0].mlp(x)

    models = [each.requires_grad_(False) for each in twins(causal_lm("llama", layers=1))]
    torch.testing.assert_close(*map(output, models), rtol=1e-3, atol=1e-4)
