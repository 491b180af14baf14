"""The survey asks its questions of whole kinds of modules, and must notice a change in any one."""

import types

import pytest
import torch
from layers.models import causal_lm
from setups.training import with_lora
from torch import nn

import polykernel
from polykernel._compat import many_modules
from polykernel.layers.padding.survey import Survey

HOOKS = ("forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook")


class Tagged(torch.Tensor):
    pass


@pytest.fixture(params=[True, False], ids=["private", "public"])
def model(request, monkeypatch, native_device):
    monkeypatch.setattr(many_modules, "_IS_KNOWN", many_modules._IS_KNOWN and request.param)
    adapted = with_lora(causal_lm("llama", layers=3).to(native_device), lora_dropout=0.1)
    return polykernel.kernelize(adapted).get_base_model()


def late(model):
    """Not the first of its kind."""
    return model.model.layers[1].mlp.up_proj


def test_the_order_is_torchs(model):
    late(model).shared, late(model).absent = model.model.layers[2].mlp, nn.Identity()
    late(model).absent = None
    assert Survey(model).modules == [*model.modules()]


def renamed(module):
    module.other = vars(module).pop("inplace")


CHANGES = {
    "a scalar": lambda layer: setattr(layer.lora_dropout["default"], "p", 0.2),
    "the mode": lambda layer: layer.lora_A.eval(),
    "a dict": lambda layer: layer.scaling.update(default=7.0),
    "a list": lambda layer: layer.merged_adapters.append("default"),
    "a new attribute": lambda layer: setattr(layer.base_layer, "window", 3),
    "another attribute": lambda layer: renamed(layer.lora_dropout["default"]),
    "another type": lambda layer: setattr(layer.base_layer, "in_features", [1]),
    "a class": lambda layer: layer.lora_dropout.update({"default": nn.AlphaDropout(0.1)}),
    "a new module": lambda layer: layer.add_module("extra", nn.Identity()),
    "a weight": lambda layer: setattr(layer.base_layer, "weight", nn.Parameter(Tagged(2, 2))),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_in_one_module_changes_the_settings(model, change):
    before = Survey(model).settings()
    assert {before: True}[Survey(model).settings()]
    change(late(model))
    assert Survey(model).settings() != before


def test_collected_tensors_are_no_settings(model):
    late(model).seen = [torch.zeros(2)]
    before = Survey(model).settings()
    late(model).seen.append(torch.zeros(2))
    assert Survey(model).settings() == before


@pytest.mark.parametrize("hook", HOOKS)
def test_a_hook_on_one_module(model, hook):
    layers = model.model.layers
    for each in (model, layers[1]):
        getattr(each, f"register_{hook}")(lambda *_: None)
    assert "LlamaDecoderLayer in it has a hook" in Survey(model).obstacle(zeroes=False)
    assert Survey(model).obstacle_in_layers(layers, zeroes=True) is None
    getattr(late(model).lora_B, f"register_{hook}")(lambda *_: None)
    assert "ModuleDict in it has a hook" in Survey(model).obstacle_in_layers(layers, zeroes=True)


@pytest.mark.parametrize("name", ["mlp", "mlp.up_proj.base_layer"])
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda module: module.compile(), "compiled"),
        (lambda module: setattr(module, "forward", torch.compile(module.forward)), "compiled"),
        (lambda module: setattr(module, "forward", lambda x: x), "forward of its own"),
        (lambda module: setattr(module, "forward", types.MethodType(lambda _, x: x, module)), "of its own"),
    ],
)
def test_another_call_of_one_module(model, name, change, reason):
    assert Survey(model).obstacle(zeroes=False) is None
    change(model.model.layers[1].get_submodule(name))
    assert reason in Survey(model).obstacle(zeroes=False)
