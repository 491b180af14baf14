"""Linear layers that share an autograd node with a norm, with each other or with a gated product."""

import contextlib

import pytest
import torch
from layers.models import MLP, WIDTH, Norm, assert_agree, causal_lm, step, twins
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import polykernel

FUSED = {"RmsNormAndInputBackward", "SharedProjectionBackward", "GatedProjectionBackward"}


class Layer(nn.Module):
    def __init__(self, mlp=MLP):
        super().__init__()
        self.norm, self.mlp = Norm(), mlp()

    def forward(self, x):
        residual = x
        x = self.norm(x)
        x = self.mlp(x)
        return residual + x


def sample(model):
    return torch.randn(2, 3, WIDTH).to(next(model.parameters())).requires_grad_()


def nodes(output):
    found, pending = set(), [output.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in found:
            found.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return found


def fusions(model):
    return FUSED & {type(node).__name__ for node in nodes(model(sample(model)))}


def saved_activations(model):
    """The shapes of what a forward keeps for backward, besides its input and the parameters."""
    x = sample(model)
    output = model(x)
    saved = [tensor for node in nodes(output) for tensor in getattr(node, "saved_tensors", ())]
    given = {tensor.data_ptr() for tensor in (x, *model.parameters())}
    return sorted({t.data_ptr(): t.shape[-1] for t in saved if t.data_ptr() not in given}.values())


def test_a_layer_does_not_save_the_product(device):
    model, untouched = twins(Layer(), device)
    assert fusions(model) == FUSED and saved_activations(model) == [WIDTH, WIDTH, 24, 24]
    assert_agree(model, untouched)
    reasons = " ".join(entry.reason for entry in polykernel.report(model).replaced)
    assert "share their backward" in reasons and "residual's gradient" in reasons


def test_a_norms_output_may_be_edited_behind_autograds_back(native_device):
    def clamp(_, args):
        args[0].data.clamp_(-0.5, 0.5)

    models = twins(Layer(), native_device)
    for model in models:
        model.mlp.register_forward_pre_hook(clamp)
    assert_agree(*models)


@pytest.mark.parametrize("frozen", ["norm", "gate", "up.weight", "up.bias", "down", "down.bias", "mlp"])
def test_frozen_parameters(native_device, frozen):
    models = twins(Layer(), native_device)
    for model in models:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(frozen not in name)
    assert_agree(*models)


@pytest.mark.parametrize("name", ["gate", "up", "down"])
@pytest.mark.parametrize("change", ["hook", "forward", "parametrization", "subclass"])
def test_a_layer_that_does_more_is_called(native_device, name, change):
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    models = twins(Layer(), native_device)
    for layer in (getattr(model.mlp, name) for model in models):
        if change == "hook":
            layer.register_forward_hook(lambda _, __, output: 2 * output)
        elif change == "forward":
            layer.forward = lambda x, layer=layer: 2 * F.linear(x, layer.weight)
        elif change == "parametrization":
            nn.utils.parametrize.register_parametrization(layer, "weight", nn.Tanh())
        else:
            layer.__class__ = Doubling
    assert len(fusions(models[0])) == (1 if change == "hook" else 2)
    assert_agree(*models)


@pytest.mark.parametrize("how", ["class", "function", "mode"])
def test_a_replaced_linear_is_honoured(native_device, monkeypatch, how):
    linear = F.linear

    def squashed(x, weight, bias=None):
        return linear(x, weight.tanh(), bias)

    class Squashing(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return (squashed if function is linear else function)(*args, **(kwargs or {}))

    models = twins(Layer(), native_device)
    if how == "class":
        monkeypatch.setattr(nn.Linear, "forward", lambda self, x: squashed(x, self.weight, self.bias))
    elif how == "function":
        monkeypatch.setattr(F, "linear", squashed)
    with Squashing() if how == "mode" else contextlib.nullcontext():
        assert_agree(*models)


def test_a_default_device_is_no_obstacle(native_device):
    model, _ = twins(Layer(), native_device)
    with native_device:
        assert fusions(model) == FUSED


def changes_input(self, x):
    x = x * 1
    up = self.up(x).detach()
    doubled = x.mul_(2)
    return self.down(self.act(self.gate(x)) * up) + doubled


def changes_weight(self, x):
    up = self.up(x)
    kept = self.gate.weight.data.clamp_(-0.1, 0.1)
    return self.down(self.act(self.gate(x)) * up) + kept.sum()


def changes_weight_in_a_method(self, x):
    up = self.up(x)
    kept = self.clamp()
    return self.down(self.act(self.gate(x)) * up) + kept.sum()


def leaves_one_unused(self, x):
    _, up = self.up2(x), self.up(x)
    return self.down(self.act(self.gate(x)) * up)


def changes_outputs(self, x):
    up = self.up(x).mul_(2)
    return self.down(self.act(self.gate(x)) * up).mul_(3)


def uses_product_again(self, x):
    product = self.act(self.gate(x)) * self.up(x)
    output = self.down(product)
    return output + product[..., :WIDTH]


def product_in_a_variable(self, x):
    gate, up = torch.cat((self.gate(x), self.up(x)), -1).chunk(2, dim=-1)
    up = up * self.act(gate)
    return self.down(up)


def transposed_factors(self, x):
    return self.down(self.act(self.gate(x).transpose(0, 1)) * self.up(x).transpose(0, 1)).transpose(0, 1)


@pytest.mark.parametrize(
    ("forward", "count"),
    [
        (changes_input, 1),
        (changes_weight, 2),
        (changes_weight_in_a_method, 2),
        (leaves_one_unused, 3),
        (changes_outputs, 3),
        (uses_product_again, 2),
        (product_in_a_variable, 3),
        (transposed_factors, 2),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_forwards(native_device, forward, count):
    model = Layer(
        type("Custom", (MLP,), {"forward": forward, "clamp": lambda s: s.gate.weight.data.clamp_(-0.1, 0.1)})
    )
    model.mlp.up2 = nn.Linear(WIDTH, 24)
    models = twins(model, native_device)
    assert len(fusions(models[0])) == count
    assert_agree(*models)


def test_hooks_on_an_unused_projections_weight_stay_silent(native_device):
    model = Layer(type("Custom", (MLP,), {"forward": leaves_one_unused}))
    model.mlp.up2 = nn.Linear(WIDTH, 24)
    models = twins(model, native_device)
    for model in models:
        model.mlp.up2.weight.register_hook(lambda grad: grad.clamp(-1, 1))
    assert_agree(*models)


def test_a_half_that_is_kept_gets_its_gradient(native_device):
    def forward(self, x):
        gate, up = torch.cat((self.gate(x), self.up(x)), -1).chunk(2, dim=-1)
        product = self.act(gate) * up
        gate.retain_grad()
        self.kept = [gate]
        return self.down(product)

    models = twins(type("Custom", (MLP,), {"forward": forward})(), native_device)
    assert_agree(*models)
    torch.testing.assert_close(*(model.kept[0].grad for model in models))


def test_a_layer_that_repeats_under_autocast_keeps_one_more_copy_of_its_weights_at_most(native_device):
    model, _ = twins(Layer(), native_device)
    with torch.autocast(native_device.type, torch.bfloat16):
        output = model(model(model(sample(model))))
    assert sum("Projection" in type(node).__name__ for node in nodes(output)) == 2
    output.sum().backward()
    with torch.autocast(native_device.type, torch.bfloat16):
        assert fusions(model) == FUSED


def test_compiled_autograd(native_device):
    def gradients(model):
        torch.manual_seed(2)
        torch.compiler.reset()
        loss = model(sample(model)).square().sum()
        with torch._dynamo.config.patch(compiled_autograd=True):
            torch.compile(lambda: loss.backward(), backend="aot_eager")()
        return [parameter.grad for parameter in model.parameters()]

    torch.testing.assert_close(*map(gradients, twins(Layer(), native_device)), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("inside", [False, True], ids=["backward outside", "backward inside"])
def test_autocast(native_device, inside):
    def gradients(model):
        with torch.autocast(native_device.type, torch.bfloat16, enabled=inside):
            return step(model, torch.autocast(native_device.type, torch.bfloat16)(model))

    models = twins(Layer(), native_device)
    with torch.autocast(native_device.type, torch.bfloat16):
        assert fusions(models[0]) == FUSED and len(saved_activations(models[0])) == 4 + 3  # Cast weights.
    for ours, eager in zip(*(gradients(model).values() for model in models), strict=True):
        assert ours.dtype == eager.dtype and (ours - eager).norm() < 0.01 * eager.norm()


def test_second_derivatives_batched_gradients_and_a_second_backward(native_device):
    def results(model):
        torch.manual_seed(2)
        x = sample(model)
        output, inputs = model(x), [x, *model.parameters()]
        upstream = torch.randn(2, *output.shape).to(output)
        batched = torch.autograd.grad(output, inputs, upstream, retain_graph=True, is_grads_batched=True)
        first = torch.autograd.grad(output.square().sum(), inputs, create_graph=True)
        return batched, first, torch.autograd.grad(sum(g.square().mean() for g in first), inputs)

    torch.testing.assert_close(*map(results, twins(Layer(), native_device)), rtol=1e-3, atol=1e-3)


def test_backward_does_eagers_matrix_work(native_device):
    def backward_flops(model):
        output = model(sample(model))
        with FlopCounterMode(display=False) as counter:
            output.sum().backward()
        return counter.get_total_flops()

    ours, eager = map(backward_flops, twins(Layer(), native_device))
    assert ours == eager > 0


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_a_mode_around_forward_alone(native_device, reentrant):
    class Watching(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return function(*args, **(kwargs or {}))

    model, untouched = twins(Layer(), native_device)

    def call(x):
        with Watching():
            return checkpoint(model, x, use_reentrant=reentrant)

    assert_agree(model, untouched, call)


def test_a_changed_weight_is_an_error(native_device):
    model, _ = twins(Layer(), native_device)
    for parameter in (model.norm.scale, model.mlp.up.weight, model.mlp.down.weight):
        output = model(sample(model))
        with torch.no_grad():
            parameter.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            output.sum().backward()


@pytest.mark.parametrize("name", ["qwen3", "gemma3_text"])
def test_the_norms_of_heads_join_the_rotation_unless_hooked(native_device, calls, name):
    models = twins(causal_lm(name), native_device)
    assert_agree(*models)
    assert (calls["rms_norm_rope"], calls["rope"]) == (2, 0)
    for model in models:
        model.model.layers[0].self_attn.k_norm.register_forward_hook(lambda _, __, output: 2 * output)
        attention = model.model.layers[1].self_attn
        attention.q_norm.eps = attention.q_norm.variance_epsilon = 0.5
    assert_agree(*models)
    assert (calls["rms_norm_rope"], calls["rope"]) == (2, 1)  # The hooked layer runs its own rotation.
