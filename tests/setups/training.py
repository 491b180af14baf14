"""Data, and the comparisons that the set-ups share."""

import copy
from functools import cache

import pytest
import torch
from layers.models import causal_lm, twins

VOCABULARY = 64


def pair(device, family="qwen3", **options):
    """A kernelized model and its untouched twin, the same on every call. Qwen3 also norms its heads."""
    return [copy.deepcopy(model) for model in _pair(torch.device(device).type, family, **options)]


@cache
def _pair(device, family, **options):
    torch.manual_seed(0)
    return twins(causal_lm(family, **options).train(), device)


def with_lora(model, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False, **options
    )
    return peft.get_peft_model(model, config)


def batch(device="cpu", seed=0, rows=2):
    tokens = torch.randint(3, VOCABULARY, (rows, 8), generator=torch.Generator().manual_seed(seed)).to(device)
    return {"input_ids": tokens, "labels": tokens.masked_fill(tokens % 4 == 0, -100)}


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def weights(model):
    return {name: whole(parameter.detach()).clone() for name, parameter in model.named_parameters()}


def gradients(model):
    return {name: whole(p.grad).clone() for name, p in model.named_parameters() if p.grad is not None}


def changes(model, before):
    """What training did, in which an error is not hidden by the weights' own size."""
    return {name: weight - before[name] for name, weight in weights(model).items()}


def assert_near(found, expected, tolerance=1e-4):
    """Each tensor's error is small beside its own norm."""
    assert found.keys() == expected.keys()
    assert any(value.any() for value in expected.values())
    for name, value in expected.items():
        assert (found[name].dtype, found[name].shape) == (value.dtype, value.shape), name
        error, size = (found[name].float() - value.float()).norm(), value.float().norm()
        assert error <= tolerance * size, f"{name} is off by {error / size:.2g} of its norm"


def step(model, inputs):
    """The loss and the gradients."""
    model.zero_grad()
    loss = model(**inputs).loss
    loss.backward()
    return {"loss": loss.detach(), **gradients(model)}
