"""A gated MLP that is one expression, with no biases, as one autograd node."""

import contextlib

import pytest
import torch
from layers.models import MLP, WIDTH, assert_agree, step, twins
from layers.test_projections import nodes, sample
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import polykernel

LAYERS = ["gate", "up", "down"]


class Unbiased(MLP):
    def __init__(self, act=None):
        super().__init__(act)
        self.gate.bias = self.up.bias = self.down.bias = None


class Functional(Unbiased):
    def forward(self, x):
        return self.down(self.up(x) * F.gelu(self.gate(x), approximate="tanh")).mul_(2)


class TwoInputs(Unbiased):
    def forward(self, x):
        y = x.sin()
        return self.down(self.act(self.gate(x)) * self.up(y))


class KeepsGate(Unbiased):
    def forward(self, x):
        return self.down(self.act(gate := self.gate(x)) * self.up(x)) + gate[..., :WIDTH]


class HasAShortcut(Unbiased):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x)) * self.last(x).sigmoid()


class LiesBetweenTwoLayers(HasAShortcut):
    def forward(self, x):
        x = x.sin()
        return self.first(x) + self.down(self.act(self.gate(x)) * self.up(x)) * self.last(x).sigmoid()


class SwapsItsLayers(Unbiased):
    def forward(self, x):
        x, gate, up = x.sin(), self.gate, self.up
        self.gate, self.up = up, gate
        output = self.down(self.act(gate(x)) * up(x))
        self.gate, self.up = gate, up
        return output


class Pruned(Unbiased):
    def __init__(self):
        super().__init__()
        for layer, shape in ((self.gate, (0, WIDTH)), (self.up, (0, WIDTH)), (self.down, (WIDTH, 0))):
            layer.weight = nn.Parameter(torch.empty(shape))


class Broadcasts(Unbiased):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, 1, bias=False)


def is_whole(model):
    return "GatedMlpBackward" in {type(node).__name__ for node in nodes(model(sample(model)))}


def assert_agree_in_both_modes(model, untouched):
    assert_agree(model, untouched)
    with torch.no_grad():
        x = sample(model)
        torch.testing.assert_close(model(x), untouched(x), rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize(
    ("cls", "expected"),
    [
        (Unbiased, True),
        (Functional, True),
        (MLP, False),
        (TwoInputs, False),
        (KeepsGate, False),
        (Broadcasts, False),
        *((cls, False) for cls in (HasAShortcut, LiesBetweenTwoLayers, SwapsItsLayers, Pruned)),
    ],
)
def test_forwards(native_device, cls, expected):
    models = twins(cls(), native_device)
    assert is_whole(models[0]) == expected
    assert_agree_in_both_modes(*models)


def test_calls_are_counted_and_the_product_is_not_saved(native_device):
    model, _ = twins(Unbiased(), native_device)
    output = model(sample(model))
    assert [t.shape[-1] for t in output.grad_fn.saved_tensors if t.dim() == 3] == [WIDTH, 24, 24]
    with torch.inference_mode():
        model(torch.ones_like(output))
    entries = polykernel.report(model).replaced
    assert [(e.kind, e.calls, e.fallbacks) for e in entries] == [("gated_mlp", 2, {}), ("activation", 2, {})]


@pytest.mark.parametrize("name", [*LAYERS, "act"])
@pytest.mark.parametrize("change", ["hook", "forward", "attribute", "class attribute", "__getattr__"])
def test_a_layer_that_is_changed_later_is_called(native_device, name, change):
    models = twins(Unbiased(), native_device)
    for model in models:
        layer = getattr(model, name)

        def doubled(x, layer=layer):
            return 2 * type(layer).forward(layer, x)

        if change == "hook":
            layer.register_forward_hook(lambda _, __, output: 2 * output)
        elif change == "forward":
            layer.forward = doubled
        elif change == "attribute":
            vars(model)[name] = doubled
        elif change == "class attribute":
            model.__class__ = type("Hiding", (Unbiased,), {name: staticmethod(doubled)})
        else:
            members = {"__getattr__": lambda s, n, f=doubled: f if n == name else nn.Module.__getattr__(s, n)}
            model.__class__ = type("Redirecting", (Unbiased,), members)
    assert not is_whole(models[0])
    assert_agree_in_both_modes(*models)


@pytest.mark.parametrize("owner, name", [(F, "linear"), (F, "silu"), (torch.Tensor, "__mul__")])
def test_a_patched_function_is_honoured(native_device, monkeypatch, owner, name):
    models, function = twins(Unbiased(), native_device), getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: function(*args, **kwargs).tanh())
    assert_agree_in_both_modes(*models)


@pytest.mark.parametrize("name", LAYERS)
def test_frozen_and_shared_weights(native_device, name):
    models = twins(Unbiased(), native_device)
    for model in models:
        model.up.weight = model.gate.weight if name == "down" else model.up.weight
    assert_agree(*models)
    for model in models:
        getattr(model, name).requires_grad_(False)
    assert_agree_in_both_modes(*models)


@pytest.mark.parametrize("shape", [(WIDTH,), (5, WIDTH), (0, WIDTH), (2, 1, 3, WIDTH), "transposed"])
def test_inputs(native_device, shape):
    x = torch.randn(3, 2, WIDTH).transpose(0, 1) if shape == "transposed" else torch.randn(shape)

    def results(model):
        output = model(x.to(native_device))
        return output, output.stride(), torch.autograd.grad(output.square().sum(), [*model.parameters()])

    torch.testing.assert_close(*map(results, twins(Unbiased(), native_device)), rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize("inside", [False, True], ids=["backward outside", "backward inside"])
def test_autocast(native_device, inside):
    autocast = torch.autocast(native_device.type, torch.bfloat16)

    def results(model):
        with torch.no_grad(), autocast:
            inferred = model(torch.ones(2, WIDTH, device=native_device))
        with torch.autocast(native_device.type, torch.bfloat16) if inside else contextlib.nullcontext():
            return [inferred, *step(model, autocast(model)).values()]

    models = twins(Unbiased(), native_device)
    assert autocast(is_whole)(models[0])
    for ours, eager in zip(*map(results, models), strict=True):
        assert ours.dtype == eager.dtype and (ours - eager).norm() < 0.01 * eager.norm()


def test_under_autocast_the_gemms_write_the_weights_gradients_in_fp32(gpu):
    if gpu.type != "cuda" or torch.version.hip:
        pytest.skip("only cuBLAS writes a wider dtype")
    model, x, seen = twins(Unbiased(), gpu)[0], torch.randn(64, WIDTH, device=gpu), []
    model.up.weight.register_hook(seen.append)
    with torch.autocast("cuda", torch.bfloat16):
        output = model(x)
    output.sum().backward()
    assert len(seen) == 1 and seen[0].equal(model.up.weight.grad)
    assert not any(each.grad.equal(each.grad.bfloat16().float()) for each in model.parameters())


def test_second_derivatives_batched_gradients_and_a_second_backward(native_device):
    def results(model):
        torch.manual_seed(2)
        x = sample(model)
        output, inputs = model(x), [x, *model.parameters()]
        upstream = torch.randn(2, *output.shape).to(output)
        batched = torch.autograd.grad(output, inputs, upstream, retain_graph=True, is_grads_batched=True)
        first = torch.autograd.grad(output.square().sum(), inputs, create_graph=True)
        return batched, first, torch.autograd.grad(sum(g.square().mean() for g in first), inputs)

    torch.testing.assert_close(*map(results, twins(Unbiased(), native_device)), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("asked", [[0], [1], [1, 2, 3], [0, 1, 2, 3]])
def test_backward_does_eagers_matrix_work(native_device, asked):
    def results(model):
        torch.manual_seed(2)
        x = sample(model)
        loss, inputs = model(x).square().sum(), [x, *model.parameters()]
        with FlopCounterMode(display=False) as counter:
            return torch.autograd.grad(loss, [inputs[index] for index in asked]), counter.get_total_flops()

    torch.testing.assert_close(*map(results, twins(Unbiased(), native_device)), rtol=1e-4, atol=1e-4)


def test_a_change_is_an_error_only_where_it_is_in_eager(native_device):
    def results(model):
        torch.manual_seed(2)
        x = sample(model)
        loss = model(x).square().sum()
        model.gate.weight.detach().add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            torch.autograd.grad(loss, x, retain_graph=True)
        found = torch.autograd.grad(loss, [model.up.weight, model.down.weight])
        with pytest.raises(RuntimeError, match="a second time"):
            torch.autograd.grad(loss, model.down.weight)
        return found

    torch.testing.assert_close(*map(results, twins(Unbiased(), native_device)), rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(native_device, reentrant):
    model, untouched = twins(Unbiased(), native_device)
    assert_agree(model, untouched, lambda x: checkpoint(model, x, use_reentrant=reentrant))


def test_on_onednn(cpu_gemms):
    def results(model, x):
        leaves = x, *model.parameters()
        first = torch.autograd.grad((output := model(x.mT).mul_(2)).sum(), leaves, retain_graph=True)
        (slope,) = torch.autograd.grad(output.square().sum(), x, create_graph=True)
        return output, first, torch.autograd.grad(slope.sum(), leaves)

    x = torch.randn(2, WIDTH, 5, requires_grad=True)
    torch.testing.assert_close(*(results(each, x) for each in twins(Unbiased())), rtol=1e-4, atol=1e-4)
    assert len(cpu_gemms) >= 9
