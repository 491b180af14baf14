"""Activations that a forward computes in a method, a function or an expression."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from diffusers.models.attention import FeedForward
from diffusers.models.transformers.transformer_flux import FluxSingleTransformerBlock
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.activations import ReLUSquaredActivation

import polykernel
from polykernel.layers import built_in
from polykernel.layers.rewrite import activation

WIDTH = 16


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)


class Square(Mlp):
    def forward(self, x):
        x = self.up(x)
        x = F.relu(x).square()
        return self.down(x)


class Power(Mlp):
    def forward(self, x):
        return self.down(torch.relu(self.up(x) + 1) ** 2)


class Methods(Mlp):
    def forward(self, x):
        return self.down(self.up(x).relu().pow(2))


def relu2(x):
    positive = F.relu(x)
    return positive * positive


class Function(Mlp):
    def forward(self, x):
        return self.down(relu2(self.up(x)))


class Submodule(Mlp):
    def __init__(self):
        super().__init__()
        self.act = ReLUSquaredActivation()

    def forward(self, x):
        return self.down(self.act(self.up(x)))


class OverwritesInput(Mlp):
    def forward(self, x):
        x = self.up(x)
        result = torch.square(F.relu(x))
        return self.down(x.zero_() + result)


class WrittenOutGelu(Mlp):
    def forward(self, x):
        x = self.up(x)
        return self.down(0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * x**3))))


def results(module, *inputs, call=None):
    output = (module if call is None else call)(*inputs)
    output = torch.cat(output, 1) if isinstance(output, tuple) else output
    return output, torch.autograd.grad(output.float().sin().sum(), [inputs[0], *module.parameters()])


def both(module, device="cpu"):
    return polykernel.kernelize(copy.deepcopy(module.to(device))), module


def sample(device="cpu"):
    return torch.randn(2, 3, WIDTH, device=device, requires_grad=True)


def check(module, untouched, *inputs, call=None):
    actual, expected = results(module, *inputs, call=call), results(untouched, *inputs)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "cls", [Square, Power, Methods, Function, Submodule, OverwritesInput, WrittenOutGelu]
)
def test_spellings(cls, native_device, calls):
    module, untouched = both(cls(), native_device)
    check(module, untouched, sample(native_device))
    assert calls == {"gelu_tanh" if cls is WrittenOutGelu else "relu_squared": 1}
    assert [(each.kind, each.calls) for each in polykernel.report(module).replaced] == [("activation", 1)]


class Cubed(Mlp):
    def forward(self, x):
        return self.down(F.relu(self.up(x)) ** 3)


class TwoDraws(Mlp):
    def forward(self, x):
        return self.down(F.relu(self.up(x)) * F.relu(self.up(-x)))


class InPlace(Mlp):
    def forward(self, x):
        x = self.up(x)
        return self.down(F.relu(x, True).square() + x)


class Shadowed(Mlp):
    def forward(self, x, F=None):
        return self.down(F.relu(self.up(x)).square())


@pytest.mark.parametrize("cls", [Cubed, TwoDraws, InPlace, Shadowed])
def test_look_alikes_are_left_alone(cls):
    with pytest.warns(UserWarning, match="replaced nothing"):
        polykernel.kernelize(cls())


def test_a_patch_takes_effect(monkeypatch):
    module, untouched = both(Square())
    monkeypatch.setattr(F, "relu", torch.tanh)
    check(module, untouched, sample())
    assert polykernel.report(module).replaced[0].fallbacks == {activation.CHANGED: 1}


@pytest.mark.parametrize("hooked", [False, True])
def test_a_gpus_autocast_widens_only_what_somebody_sees(hooked, monkeypatch):
    module, seen = polykernel.kernelize(Square()), []
    monkeypatch.setattr(activation, "widens_under_autocast", lambda x: True)
    monkeypatch.setattr(polykernel.ops, "relu_squared", lambda x: seen.append(x.dtype) or x)
    if hooked:
        module.down.register_forward_pre_hook(lambda *_: None)
    with torch.autocast("cpu", torch.bfloat16):
        module(sample())
    assert seen == [torch.float32 if hooked else torch.bfloat16]


@pytest.mark.parametrize(
    ("name", "operator"),
    [
        ("geglu", "mul_and_gelu"),
        ("swiglu", "mul_and_silu"),
        ("gelu", "gelu"),
        ("gelu-approximate", "gelu_tanh"),
        ("geglu-approximate", "gelu_quick"),
    ],
)
def test_the_feed_forwards_of_diffusers(name, operator, native_device, calls, monkeypatch):
    monkeypatch.setattr(built_in, "SMALL_INPUT", 0)
    check(*both(FeedForward(WIDTH, activation_fn=name), native_device), sample(native_device))
    assert calls == {operator: 1}


@pytest.mark.parametrize("name", ["geglu", "gelu"])
@pytest.mark.parametrize("change", ["instance", "class", "setting"])
def test_a_changed_method_takes_effect(name, change, calls, monkeypatch):
    monkeypatch.setattr(built_in, "SMALL_INPUT", 0)
    modules = both(FeedForward(WIDTH, activation_fn=name))
    for layer in (each.net[0] for each in modules):
        if change == "class":
            monkeypatch.setattr(type(layer), "gelu", lambda _, x: x.tanh())
        else:
            setattr(layer, *(("gelu", torch.tanh) if change == "instance" else ("approximate", "tanh")))
    check(*modules, sample())
    assert bool(calls) == (name == "geglu" and change == "setting")  # Which it does not read.


@pytest.mark.parametrize(
    ("build", "operator"),
    [(Square, "relu_squared"), (lambda: FeedForward(WIDTH, activation_fn="geglu"), "mul_and_gelu")],
)
def test_compiled_without_a_break(build, operator):
    (module, untouched), graphs = both(build()), []
    compiled = torch.compile(module, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    check(module, untouched, sample(), call=compiled)
    assert operator in graphs[0].code


@pytest.fixture
def joined(monkeypatch):
    found, operator = [], activation.cat_activation
    monkeypatch.setattr(activation, "cat_activation", lambda *args: found.append(args[2]) or operator(*args))
    return found


def test_an_activation_is_written_into_its_concatenation(native_device, joined):
    module, untouched = both(FluxSingleTransformerBlock(WIDTH, 2, 8), native_device)
    inputs = sample(native_device), sample(native_device), torch.randn(2, WIDTH, device=native_device)
    check(module, untouched, *inputs)
    check(module, untouched, *inputs, call=lambda *args: checkpoint(module, *args, use_reentrant=False))
    assert joined == ["gelu_tanh"] * 3


@pytest.mark.parametrize("name", ["act_mlp", "proj_mlp"])
def test_hooks_keep_the_activation_in_its_place(name, joined):
    modules, kept = both(FluxSingleTransformerBlock(WIDTH, 2, 8)), []
    for block in modules:
        getattr(block, name).register_forward_hook(lambda _, x, y: kept.append(y))
        block.attn.register_forward_hook(lambda *_: kept.pop().mul_(2).sum() * 0 + _[2])
    inputs = sample(), sample(), torch.randn(2, WIDTH)
    with torch.no_grad():
        torch.testing.assert_close(*(block(*inputs) for block in modules), rtol=1e-4, atol=1e-4)
    assert not joined
