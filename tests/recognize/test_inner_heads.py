"""A head inside a submodule is fused with the loss of the model around it."""

import copy
import pickle

import pytest
import torch
from layers.models import causal_lm, twins
from layers.test_fused_loss import FUSED, assert_same_gradients, batch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import polykernel


class Prediction(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.decoder = nn.Linear(16, 16), nn.Linear(16, 64)

    def forward(self, x):
        return self.decoder(self.dense(x).tanh())


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.prediction, self.checkpoints = Prediction(), False

    def forward(self, x):
        return checkpoint(self.prediction, x, use_reentrant=False) if self.checkpoints else self.prediction(x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.holder = nn.Embedding(64, 16), Holder()

    def get_output_embeddings(self):
        return self.holder.prediction.decoder

    def forward(self, input_ids, labels=None):
        logits = self.holder(x=self.embed(input_ids))
        return logits if labels is None else F.cross_entropy(logits.view(-1, 64), labels.view(-1))


def losses(entries):
    return [entry.path for entry in entries if entry.kind == "loss"]


@pytest.mark.parametrize(
    "duplicate", [lambda model: model, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_fused_only_in_a_call_with_labels(duplicate, native_device, calls):
    model, untouched = twins(Model(), native_device)
    model, inputs = duplicate(model), batch(native_device)
    assert_same_gradients((model, untouched), lambda model: model(**inputs))
    assert calls == {FUSED: 1} and losses(polykernel.report(model).replaced) == [""]
    assert type(model(inputs["input_ids"])) is torch.Tensor
    assert type(model.holder(torch.ones(2, 16, device=native_device))) is torch.Tensor


def test_an_error_ends_the_announcement():
    model, _ = twins(Model())
    model.embed = nn.Embedding(64, 3)
    with pytest.raises(RuntimeError, match="shapes"):
        model(**batch())
    assert type(model.holder(torch.ones(2, 16))) is torch.Tensor


def wrap_forward(holder):
    holder.forward = lambda x: Holder.forward(holder, x)


@pytest.mark.parametrize(
    "change",
    [
        lambda holder: setattr(holder, "checkpoints", True),
        lambda holder: holder.prediction.register_forward_hook(lambda module, args, output: output * 2),
        wrap_forward,
    ],
)
def test_anything_around_the_head_is_reported_and_runs_as_before(change, calls):
    models = twins(Model())
    for model in models:
        change(model.holder)
    assert_same_gradients(models, lambda model: model(**batch()))
    assert not calls and losses(polykernel.report(models[0]).skipped) == [""]


def test_compiled_without_a_break():
    model, untouched = twins(Model())
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(**batch()), untouched(**batch()))


def test_nothing_is_touched_where_the_mapping_has_no_loss():
    with polykernel.use_kernel_mapping({}, inherit_mapping=False), pytest.warns(UserWarning, match="nothing"):
        model = polykernel.kernelize(Model())
    assert not any("forward" in vars(module) for module in model.modules())


def test_bert(calls):
    models = twins(causal_lm("bert", layers=1, is_decoder=True).eval())
    assert_same_gradients(models, lambda model: model(**batch()).loss)
    assert calls[FUSED] == 1


class Outer(nn.Module):
    """Keeps the labels from its language model, as Llama 4's does, or hands them on."""

    def __init__(self):
        super().__init__()
        self.language_model = causal_lm("llama", layers=1)

    def get_output_embeddings(self):
        return self.language_model.lm_head

    def forward(self, input_ids, labels=None):
        return F.cross_entropy(self.language_model(input_ids)[0].view(-1, 64), labels.view(-1))


class HandsOn(Outer):
    def forward(self, input_ids, labels=None):
        return self.language_model(input_ids, labels=labels).loss


@pytest.mark.parametrize(("cls", "paths"), [(Outer, ["", "language_model"]), (HandsOn, ["language_model"])])
def test_a_language_model_inside_another(cls, paths, calls):
    models = twins(cls())
    assert_same_gradients(models, lambda model: model(**batch()))
    assert_same_gradients(models, lambda model: model.language_model(**batch()).loss)
    report = polykernel.report(models[0])
    assert (calls[FUSED], losses(report.replaced), losses(report.skipped)) == (2, paths, [])
