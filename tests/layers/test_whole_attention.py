"""Attention's projections, any norms of its heads and the rotation, as one autograd node."""

import contextlib

import pytest
import torch
from layers.models import WIDTH, Norm, assert_agree, causal_lm, step, twins
from layers.test_projections import nodes, sample
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import polykernel


def rotate(q, k, cos, sin):
    def turned(x):
        half = x.shape[-1] // 2
        return x * cos.unsqueeze(1) + torch.cat((-x[..., half:], x[..., :half]), -1) * sin.unsqueeze(1)

    return turned(q), turned(k)


class Heads(nn.Module):
    """Two heads of queries, and one of keys and values."""

    def __init__(self, bias=False):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(WIDTH, heads * WIDTH, bias=bias) for heads in (2, 1, 1))

    def forward(self, x, tables):
        shape = (*x.shape[:-1], -1, WIDTH)
        q = self.q(x).view(shape).transpose(1, 2)
        k = self.k(x).view(shape).transpose(1, 2)
        v = self.v(x).view(shape).transpose(1, 2)
        cos, sin = tables
        q, k = rotate(q, k, cos, sin)
        return q, k, v


class Normed(Heads):
    def __init__(self, bias=False):
        super().__init__(bias)
        self.q_norm, self.k_norm = Norm(), Norm()

    def forward(self, x, tables):
        shape = (*x.shape[:-1], -1, WIDTH)
        q = self.q_norm(self.q(x).view(shape)).transpose(1, 2)
        k = self.k(x).view(shape).transpose(1, 2)
        v = self.v(x).view(shape).transpose(1, 2)
        k = self.k_norm(k)
        cos, sin = tables
        q, k = rotate(q, k, cos, sin)
        return q, k, v


class UsesQueriesAgain(Heads):
    def forward(self, x, tables):
        shape = (*x.shape[:-1], -1, WIDTH)
        q = self.q(x).view(shape).transpose(1, 2)
        k = self.k(x).view(shape).transpose(1, 2)
        v = self.v(x).view(shape).transpose(1, 2)
        cos, sin = tables
        turned, k = rotate(q, k, cos, sin)
        return turned + q, k, v


class SwapsTables(Heads):
    def forward(self, x, tables):
        shape = (*x.shape[:-1], -1, WIDTH)
        q = self.q(x).view(shape).transpose(1, 2)
        k = self.k(x).view(shape).transpose(1, 2)
        v = self.v(x).view(shape).transpose(1, 2)
        sin, cos = tables
        q, k = rotate(q, k, cos, sin)
        return q, k, v


class ChangesTables(Heads):
    def forward(self, x, tables):
        shape = (*x.shape[:-1], -1, WIDTH)
        q = self.q(x).view(shape).transpose(1, 2)
        k = self.k(x).view(shape).transpose(1, 2)
        v = self.v(x).view(shape).transpose(1, 2)
        cos, sin = tables
        tables[0].mul_(2)
        q, k = rotate(q, k, cos, sin)
        return q, k, v


class ProjectsAgain(Heads):
    def forward(self, x, tables):
        shape = (*x.shape[:-1], -1, WIDTH)
        q = self.q(x).view(shape).transpose(1, 2)
        k = self.k(x).view(shape).transpose(1, 2)
        v = self.v(x).view(shape).transpose(1, 2)
        cos, sin = tables
        q, k = rotate(q, k, cos, sin)
        return q, k, v + self.k(x).view(shape).transpose(1, 2)


class BindsAVariable(Heads):
    def forward(self, x, tables):
        y = 2 * x
        shape = (*x.shape[:-1], -1, WIDTH)
        q = self.q(x).view(shape).transpose(1, 2)
        k = self.k(x).view(shape).transpose(1, 2)
        v = self.v(y := x).view(shape).transpose(1, 2)
        cos, sin = tables
        q, k = rotate(q, k, cos, sin)
        return q, k, v + y[:, None]


class NamesTheRotationLate(Heads):
    def forward(self, x, tables):
        shape = (*x.shape[:-1], -1, WIDTH)
        q = self.q(x).view(shape).transpose(1, 2)
        k = self.k(x).view(shape).transpose(1, 2)
        v = self.v(x).view(shape).transpose(1, 2)
        cos, sin = tables
        function = rotate
        q, k = function(q, k, cos, sin)
        return q, k, v


class Attention(nn.Module):
    def __init__(self, heads, used=(0, 1, 2), tables=lambda x: (x.cos(), x.sin())):
        super().__init__()
        self.heads, self.used, self.tables = heads, used, tables

    def forward(self, x):
        angles = torch.arange(3.0 * WIDTH).view(1, 3, WIDTH).to(x)
        heads = self.heads(x.sin(), self.tables(angles))
        return sum((index + heads[index]).tanh().sum(1) for index in self.used)


KINDS = pytest.mark.parametrize("heads", [Heads, Normed])


def is_whole(model):
    return "QkvProjectionBackward" in {type(node).__name__ for node in nodes(model(sample(model)))}


def assert_agree_in_both_modes(model, untouched):
    assert_agree(model, untouched)
    with torch.no_grad():
        x = sample(model)
        torch.testing.assert_close(model(x), untouched(x), rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize(
    ("heads", "bias", "expected"),
    [
        *((Heads, False, True), (Heads, True, True), (Normed, False, True), (Normed, True, False)),
        *((cls, False, False) for cls in (UsesQueriesAgain, SwapsTables, ChangesTables, ProjectsAgain)),
        *((cls, False, False) for cls in (BindsAVariable, NamesTheRotationLate)),
    ],
)
def test_forwards(device, heads, bias, expected):
    models = twins(Attention(heads(bias)), device)
    assert is_whole(models[0]) == expected
    assert_agree_in_both_modes(*models)


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "gemma3_text"])
def test_real_models_run_it_in_training_and_decoding(native_device, name):
    models = twins(causal_lm(name), native_device)
    tokens = torch.randint(3, 64, (2, 5), device=native_device)
    found = [type(node).__name__ for node in nodes(models[0](tokens).logits)]
    assert (found.count("QkvProjectionBackward"), found.count("GatedMlpBackward")) == (2, 2)
    assert_agree(*models)
    assert torch.equal(*(model.generate(tokens, max_new_tokens=3, do_sample=False) for model in models))
    entries = polykernel.report(models[0]).replaced
    may_fall_back = "loss", "attention", "padding", "decoding"  # Three tokens are not worth a trace.
    assert not any(each.fallbacks for each in entries if each.kind not in may_fall_back)


@KINDS
@pytest.mark.parametrize(
    "tables",
    [
        lambda x: [x.cos(), x.sin()],
        lambda x: (x.cos()[:, :1], x.sin()[:, :1]),
        lambda x: (x.cos()[..., :1], x.sin()[..., :1]),
        lambda x: (x.cos().expand(2, -1, -1), x.sin()),
        lambda x: (x.cos().bfloat16(), x.sin()),
        lambda x: (x.requires_grad_().cos(), x.sin()),
    ],
    ids=["list", "one position", "one element", "unlike batches", "unlike dtypes", "trained"],
)
def test_other_tables_go_the_long_way(native_device, heads, tables):
    models = twins(Attention(heads(), tables=tables), native_device)
    assert not is_whole(models[0])
    assert_agree_in_both_modes(*models)


@pytest.mark.parametrize("name", ["q", "k", "v", "q_norm", "k_norm"])
@pytest.mark.parametrize("change", ["hook", "attribute", "frozen"])
def test_a_layer_that_is_changed_later(native_device, name, change):
    models = twins(Attention(Normed()), native_device)
    for model in models:
        layer = getattr(model.heads, name)
        if change == "hook":
            layer.register_forward_hook(lambda _, __, output: 2 * output)
        elif change == "attribute":
            vars(model.heads)[name] = lambda x, layer=layer: 2 * layer(x)
        else:
            layer.requires_grad_(False)
    assert is_whole(models[0]) == (change == "frozen" and name != "q")
    assert_agree_in_both_modes(*models)


def test_a_parametrized_norm_makes_its_weight_once(native_device):
    models = twins(Attention(Normed()), native_device)
    for model in models:
        nn.utils.parametrize.register_parametrization(model.heads.q_norm, "scale", nn.Dropout(0.5))
        model.heads.q.requires_grad_(False)
    assert_agree(*models)


def test_unlike_norms_and_another_rotary_function(native_device, monkeypatch):
    models = twins(Attention(Normed()), native_device)
    for model in models:
        model.heads.k_norm.tiny = 0.5
    assert not is_whole(models[0])
    assert_agree_in_both_modes(*models)
    models = twins(Attention(Heads()), native_device)
    monkeypatch.setitem(globals(), "rotate", lambda q, k, cos, sin: (q * 2, k * cos.unsqueeze(1)))
    assert_agree_in_both_modes(*models)


@KINDS
@pytest.mark.parametrize("used", [(0,), (1,), (2,), (0, 2)])
def test_an_unused_output_leaves_its_parameters_alone(native_device, heads, used):
    def results(model):
        torch.manual_seed(2)
        output, called = model(sample(model)), []
        for name, parameter in model.named_parameters():
            parameter.register_hook(lambda grad, name=name: called.append(name) or grad * 2)
        output.sum().backward()
        return [parameter.grad for parameter in model.parameters()], sorted(called)

    (ours, hooked), (eager, expected) = map(results, twins(Attention(heads(), used), native_device))
    torch.testing.assert_close(ours, eager, rtol=1e-3, atol=2e-5)
    assert hooked == expected


@KINDS
def test_second_derivatives_batched_gradients_and_a_second_backward(native_device, heads):
    def results(model):
        torch.manual_seed(2)
        x = sample(model)
        output, inputs = model(x), [x, *model.parameters()]
        upstream = torch.randn(2, *output.shape).to(output)
        batched = torch.autograd.grad(output, inputs, upstream, retain_graph=True, is_grads_batched=True)
        first = torch.autograd.grad(output.square().sum(), inputs, create_graph=True)
        return batched, first, torch.autograd.grad(sum(g.square().mean() for g in first), inputs)

    models = twins(Attention(heads(bias=heads is Heads)), native_device)
    torch.testing.assert_close(*map(results, models), rtol=2e-3, atol=2e-3)


@KINDS
@pytest.mark.parametrize("asked", [[0], [1], [0, 1, 2, 3]])
def test_backward_does_eagers_matrix_work(native_device, heads, asked):
    def results(model):
        torch.manual_seed(2)
        x = sample(model)
        loss, inputs = model(x).square().sum(), [x, *model.parameters()]
        with FlopCounterMode(display=False) as counter:
            return torch.autograd.grad(loss, [inputs[index] for index in asked]), counter.get_total_flops()

    torch.testing.assert_close(*map(results, twins(Attention(heads()), native_device)), rtol=1e-3, atol=1e-4)


@KINDS
def test_a_change_is_an_error_only_where_it_is_in_eager(native_device, heads):
    def results(model):
        torch.manual_seed(2)
        x = sample(model)
        loss = model(x).square().sum()
        model.heads.q.weight.detach().add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            torch.autograd.grad(loss, x, retain_graph=True)
        return torch.autograd.grad(loss, [model.heads.k.weight, model.heads.v.weight])

    torch.testing.assert_close(*map(results, twins(Attention(heads()), native_device)), rtol=1e-3, atol=1e-4)


@KINDS
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("inside", [False, True], ids=["backward outside", "backward inside"])
def test_autocast(native_device, heads, dtype, inside):
    autocast = torch.autocast(native_device.type, torch.bfloat16)

    def results(model):
        with torch.autocast(native_device.type, torch.bfloat16) if inside else contextlib.nullcontext():
            return step(model, autocast(model)).values()

    models = [model.to(dtype) for model in twins(Attention(heads()), native_device)]
    assert autocast(is_whole)(models[0]) == (dtype == torch.bfloat16) or heads is Normed
    for ours, eager in zip(*map(results, models), strict=True):
        assert ours.dtype == eager.dtype and (ours - eager).norm() < 0.03 * eager.norm()


@KINDS
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(native_device, heads, reentrant):
    model, untouched = twins(Attention(heads()), native_device)
    assert_agree(model, untouched, lambda x: checkpoint(model, x, use_reentrant=reentrant))
