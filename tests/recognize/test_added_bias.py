"""A bias that is added to the head's output joins the fused loss."""

import pytest
import torch
from layers.models import twins
from layers.test_fused_loss import FUSED, assert_same_gradients, batch, gradients
from torch import nn
from torch.nn import functional as F


class Model(nn.Module):
    def __init__(self, finish, own_bias=True):
        super().__init__()
        self.embed, self.head = nn.Embedding(64, 16), nn.Linear(16, 64, bias=own_bias)
        self.bias, self.finish = nn.Parameter(torch.zeros(64)), finish

    def forward(self, input_ids, labels=None):
        self.logits = self.finish(self.head(self.embed(input_ids)), self.bias)
        return F.cross_entropy(self.logits.view(-1, 64), labels.view(-1))


def changed_afterwards(logits, bias):
    total = logits + (bias := bias * 1)
    bias.mul_(torch.arange(64, device=bias.device))
    return total


def hooked_afterwards(logits, bias):
    total = logits + bias
    logits.register_hook(lambda grad: grad / 2)
    return total


def without_gradient(logits, bias):
    with torch.no_grad():
        frozen = logits + bias
    return frozen + bias


@pytest.mark.parametrize("own_bias", [False, True])
@pytest.mark.parametrize(
    ("finish", "fused"),
    [
        (lambda logits, bias: logits + bias, True),
        (lambda logits, bias: logits + bias.detach().view(1, 64), True),
        (lambda logits, bias: 2 * ((logits + bias) / 3).tanh(), True),
        (lambda logits, bias: logits / 3 + bias, False),
        (lambda logits, bias: logits + bias + bias, False),
        (lambda logits, bias: logits.add(bias, alpha=2), False),
        (lambda logits, bias: logits + bias.expand(7, 64).cumsum(0), False),
        (lambda logits, bias: logits + bias.double(), False),
        (lambda logits, bias: logits.detach() + bias, False),
        (changed_afterwards, False),
        (hooked_afterwards, False),
        (without_gradient, False),
    ],
)
def test_gradients_and_logits(finish, fused, own_bias, native_device, calls):
    models = twins(Model(finish, own_bias), native_device)
    assert_same_gradients(models, lambda model: model(**batch(native_device)))
    assert calls[FUSED] == fused
    for model in models:
        model.bias.data.zero_()
    torch.testing.assert_close(*(model.logits.detach() + 0 for model in models))


def test_only_the_bias_is_trained():
    models = twins(Model(torch.add))
    for model in models:
        model.requires_grad_(False).bias.requires_grad_()
    assert_same_gradients(models, lambda model: model(**batch()))


def test_under_inference_mode(calls):
    with torch.inference_mode():
        torch.testing.assert_close(*(model(**batch()) for model in twins(Model(torch.add))))
    assert calls[FUSED] == 1


@pytest.mark.parametrize(("dtype", "fused"), [(torch.bfloat16, True), (torch.float16, False)])
def test_under_autocast(dtype, fused, native_device, calls):
    models, inputs = twins(Model(torch.add), native_device), batch(native_device)
    exact = gradients(models[1], models[1](**inputs))
    ours, eager = (
        gradients(model, torch.autocast(native_device.type, dtype)(model)(**inputs)) for model in models
    )
    errors = [sum((found[name] - exact[name]).norm() for name in exact) for found in (ours, eager)]
    assert errors[0] <= 2 * errors[1] and calls[FUSED] == fused
    assert models[0].logits.dtype == models[1].logits.dtype
