"""Norms and activations are recognised in any spelling, and look-alikes are not."""

import math
import random
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F

from polykernel.recognize import Activation, Norm, Recognizer, Unrecognized, candidate_kind

WIDTH = 12
BF16 = (torch.bfloat16, torch.bfloat16)
SEEN = []
CLAMP = False


def layer(forward, **attributes):
    """A module with the vectors `g` and `b`, the number `e`, and this forward."""
    module = type("Layer", (nn.Module,), {"forward": forward})()
    module.g, module.b, module.e = nn.Parameter(torch.ones(WIDTH)), nn.Parameter(torch.zeros(WIDTH)), 1e-5
    vars(module).update(attributes)
    return module


def stateless(forward, **attributes):
    module = layer(forward, **attributes)
    del module.g, module.b
    return module


def recognize(module):
    return Recognizer().layer(module)


def rms(x, eps):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def accumulating(self, x):
    variance = x.float().square().mean(dim=-1, keepdim=True)
    variance += self.e
    return self.g * (x * variance.rsqrt()).to(x.dtype)


SQUARES = [lambda x: x * x, lambda x: x**2, lambda x: torch.pow(x, 2.0), torch.square]
MEANS = [
    lambda x: x.mean(-1, keepdim=True),
    lambda x: torch.mean(x, dim=[-1], keepdim=True),
    lambda x: x.sum(-1, True) / x.shape[-1],
    lambda x: (1.0 / x.size(-1)) * x.sum(dim=x.dim() - 1, keepdim=True),
]
DIVISIONS = [
    lambda x, v: x * torch.rsqrt(v),
    lambda x, v: x / v.sqrt(),
    lambda x, v: (1 / torch.sqrt(v)) * x,
    lambda x, v: x * v**-0.5,
    lambda x, v: torch.div(x, v**0.5),
]
WIDENINGS = [lambda x: x.float(), lambda x: x.to(torch.float32), lambda x: x.to(dtype=torch.float32)]
NARROWINGS = [lambda y, x: y.type_as(x), lambda y, x: y.to(x.dtype), lambda y, x: y.to(x)]


@settings(max_examples=20)
@given(
    st.tuples(*map(st.sampled_from, (SQUARES, MEANS, DIVISIONS, WIDENINGS, NARROWINGS))),
    st.sampled_from(["llama", "gemma"]),
    st.sampled_from([0.0, 1.0]),
)
def test_every_spelling_of_rms_norm(parts, casting, offset):
    square, mean, divide, widen, narrow = parts

    def forward(self, x):
        normed = divide(widen(x), self.e + mean(square(widen(x))))
        if casting == "gemma":
            return narrow((widen(self.g) + offset) * normed, x)
        return narrow(normed, x) * (offset + self.g)

    found = recognize(layer(forward))
    assert isinstance(found, Norm), found
    assert (found.kind, found.weight, found.eps, found.offset) == ("rms_norm", "g", ("e",), offset)
    assert BF16 in found.dtypes
    assert (BF16 in found.rounds_once) == (casting == "gemma")


def written_out_layer_norm(self, x):
    centered = x - x.mean(-1, keepdim=True)
    return self.b + self.g * centered / torch.sqrt(x.var(-1, unbiased=False, keepdim=True) + self.e)


@pytest.mark.parametrize(
    ("module", "expected"),
    [
        (layer(lambda s, x: F.rms_norm(x, (WIDTH,), s.g, s.e)), ("rms_norm", "g", None, ("e",))),
        (layer(lambda s, x: rms(x, 1e-6) * s.b), ("rms_norm", "b", None, 1e-6)),
        (layer(accumulating), ("rms_norm", "g", None, ("e",))),
        (stateless(lambda s, x: rms(x.float(), s.e).type_as(x)), ("rms_norm", None, None, ("e",))),
        (
            layer(lambda s, x: rms(x, s.config.eps) * s.g, config=SimpleNamespace(eps=1e-3)),
            ("rms_norm", "g", None, ("config", "eps")),
        ),
        # `e` is equal to the literal, but is not what the code uses.
        (layer(lambda s, x: rms(x, max(s.e, 1e-5)) * s.g), ("rms_norm", "g", None, 1e-5)),
        (nn.RMSNorm(WIDTH), ("rms_norm", "weight", None, torch.finfo(torch.float32).eps)),
        (nn.LayerNorm(WIDTH), ("layer_norm", "weight", "bias", ("eps",))),
        (nn.LayerNorm(WIDTH, bias=False), ("layer_norm", "weight", None, ("eps",))),
        (nn.LayerNorm(WIDTH, elementwise_affine=False), ("layer_norm", None, None, ("eps",))),
        (layer(lambda s, x: F.layer_norm(x, (WIDTH,), s.g + 1, s.b, s.e)), ("layer_norm", "g", "b", ("e",))),
        (layer(written_out_layer_norm), ("layer_norm", "g", "b", ("e",))),
    ],
)
def test_roles_of_attributes(module, expected):
    found = recognize(module)
    assert isinstance(found, Norm), found
    assert (found.kind, found.weight, found.bias, found.eps) == expected


@pytest.mark.parametrize(
    ("forward", "operator"),
    [
        (lambda s, x: F.silu(x), "silu"),
        (lambda s, x: torch.sigmoid(x) * x, "silu"),
        (lambda s, x: F.gelu(x), "gelu"),
        (lambda s, x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0))), "gelu"),
        (lambda s, x: F.gelu(x, approximate="tanh"), "gelu_tanh"),
        (lambda s, x: 0.5 * x * (1 + torch.tanh(0.79788456 * x * (1 + 0.044715 * x * x))), "gelu_tanh"),
        (lambda s, x: x * (1.702 * x).sigmoid(), "gelu_quick"),
    ],
)
def test_activations(forward, operator):
    found = recognize(stateless(forward))
    assert isinstance(found, Activation), found
    assert found.operator == operator


class ClippedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-1e4, 1e4)


def swallows_errors(self, x):
    try:
        x = x.clamp(-1e4, 1e4)
    except Exception:
        x = x * 1
    return rms(x, self.e) * self.g


def remembers(self, x):
    self.last = x
    return rms(x, self.e) * self.g


def statistics_without_gradient(self, x):
    with torch.no_grad():
        scale = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.e)
    return x * scale * self.g


def overwrites_fp32_input(self, x):
    wide = x.float()
    wide *= torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.e)
    return wide.to(x.dtype) * self.g


def hides_its_clamp(self, x):
    try:
        x = x.clamp(-1e4, 1e4)
    except:  # noqa: E722
        x = x * 1
    return rms(x, self.e) * self.g


def tries_a_sixth_axis(self, x):
    try:
        x = x * x.mean(5, keepdim=True)
    except Exception:
        x = x * 1
    return rms(x, self.e) * self.g


LOOK_ALIKES = {
    "clamp behind a bare except": (hides_its_clamp, "clamp"),
    "tries a sixth axis": (tries_a_sixth_axis, "IndexError"),
    "branch on a fifth axis": (lambda s, x: x * 1 if x.shape[4:] else rms(x, s.e) * s.g, "shape"),
    "five axes in training": (lambda s, x: rms(x, 1.0 if x.shape[4:] and s.training else s.e) * s.g, "mode"),
    "activation up to some rank": (lambda s, x: x if x.shape[7:] else F.silu(x), "shape"),
    "only the scale": (lambda s, x: (x.pow(2).mean(-1, True) + s.e).rsqrt(), "shaped like"),
    "clamp": (lambda s, x: rms(x.clamp(-1e4, 1e4), s.e) * s.g, "clamp"),
    "clamp in fp16": (
        lambda s, x: rms(x.clamp(-6e4, 6e4) if x.dtype == torch.half else x, s.e) * s.g,
        "clamp",
    ),
    "clamp behind except": (swallows_errors, "clamp"),
    "branch on values": (lambda s, x: rms(x, s.e) * s.g if x.isfinite().all() else x, "values"),
    "branch on length": (lambda s, x: rms(x, s.e) * s.g if x.shape[0] < 9999 else x, "shape"),
    "branch on a ratio": (lambda s, x: rms(x, s.e) * s.g if x.numel() / 2 + 1 < 1e9 else x, "shape"),
    "branch on rank": (lambda s, x: rms(x, s.e) * s.g if len(x.shape) < 6 else x, "len"),
    "branch on device": (lambda s, x: x if x.is_cuda else rms(x, s.e) * s.g, "is_cuda"),
    "branch on autocast": (lambda s, x: x if torch.is_autocast_enabled() else rms(x, s.e) * s.g, "autocast"),
    "branch on grad mode": (lambda s, x: rms(x, s.e) * s.g if torch.is_grad_enabled() else x, "is_grad"),
    "branch on a global": (lambda s, x: x if CLAMP else rms(x, s.e) * s.g, "CLAMP"),
    "branch on chance": (lambda s, x: x if random.random() < 1e-9 else rms(x, s.e) * s.g, "random"),
    "eps in training": (lambda s, x: rms(x, 2e-9 if s.training else 1e-9) * s.g, "mode"),
    "dropout": (lambda s, x: F.dropout(rms(x, s.e) * s.g, 1e-9, s.training), "dropout"),
    "noise": (lambda s, x: rms(x, s.e) * s.g + (1e-9 * torch.randn(WIDTH) if s.training else 0), "randn"),
    "detach": (lambda s, x: rms(x, s.e) * s.g.detach(), "detach"),
    "no_grad": (statistics_without_gradient, "no_grad|gradient"),
    "custom function": (lambda s, x: rms(ClippedGradient.apply(x), s.e) * s.g, "ClippedGradient"),
    "eps outside the root": (lambda s, x: x / (x.pow(2).mean(-1, True).sqrt() + 1e-12) * s.g, "no known"),
    "sum for mean": (lambda s, x: x * (x.pow(2).sum(-1, True) + s.e).rsqrt() * s.g, "no known"),
    "fixed axis": (lambda s, x: x * (x.pow(2).mean(2, True) + s.e).rsqrt() * s.g, "IndexError"),
    "with a bias": (lambda s, x: rms(x, s.e) * s.g + s.b, "no known"),
    "unbiased": (lambda s, x: (x - x.mean(-1, True)) / (x.var(-1, keepdim=True) + s.e).sqrt(), "unbiased"),
    "rounds to half": (lambda s, x: rms(x, s.e).half().to(x.dtype) * s.g, "float16"),
    "rounds by adding": (lambda s, x: (rms(x, s.e) + 1 - 1) * s.g, "cancel"),
    "in place": (overwrites_fp32_input, "in place"),
    "keeps its input": (remembers, "assigns"),
    "logs": (lambda s, x: SEEN.append(x) or rms(x, s.e) * s.g, "SEEN"),
    "nearly quick": (lambda s, x: x * torch.sigmoid(1.70201 * x), "no known"),
    "returns a pair": (lambda s, x: (rms(x, s.e) * s.g, x), "tuple"),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_are_refused_for_the_right_reason(name):
    forward, cause = LOOK_ALIKES[name]
    module = layer(forward)
    attributes, states = set(vars(module)), (torch.get_rng_state(), random.getstate())
    found = recognize(module)
    assert isinstance(found, Unrecognized)
    assert any(word in found.reason for word in cause.split("|")), found.reason
    assert set(vars(module)) == attributes and not SEEN
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]


def test_a_custom_gradient_is_found_behind_an_attribute_or_a_parent_class():
    assert isinstance(recognize(layer(lambda s, x: F.silu(s.f(x)), f=ClippedGradient.apply)), Unrecognized)

    class Logging(nn.Module):
        def forward(self, x):
            SEEN.append(x)
            return F.silu(x)

    class Child(Logging):
        def forward(self, x):
            return super().forward(x)

    assert isinstance(recognize(Child()), Unrecognized)
    assert not SEEN


def test_a_subclass_that_calls_its_parent():
    class Upcasting(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x.float()).to(x.dtype)

    found = recognize(Upcasting(WIDTH))
    assert found.kind == "layer_norm" and found.single_call is None


def test_dtypes_in_which_the_result_has_another_dtype_are_left_out():
    found = recognize(layer(lambda s, x: rms(x.float(), s.e) * s.g))
    assert (torch.float32, torch.float32) in found.dtypes
    assert BF16 not in found.dtypes


def test_instances_of_one_class_are_told_apart():
    recognizer = Recognizer()
    operators = [recognizer.layer(nn.GELU(kind)).operator for kind in ("none", "tanh", "none")]
    assert operators == ["gelu", "gelu_tanh", "gelu"]
    assert isinstance(recognizer.layer(nn.SiLU()), Activation)
    assert "in place" in recognizer.layer(nn.SiLU(inplace=True)).reason


@pytest.mark.parametrize(
    "context",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.device("meta"),
        lambda: torch.autocast("cpu"),
        FakeTensorMode,
    ],
)
def test_the_callers_context_does_not_matter(context):
    def forward(self, x):
        return self.g * rms(x.float(), self.e).to(x.dtype)

    expected, module = recognize(layer(forward)), layer(forward).half()
    with context():
        assert recognize(module) == expected
    assert isinstance(expected, Norm)


def test_only_plausible_modules_are_candidates():
    others = [nn.Linear(2, 2), nn.Dropout(), nn.Sequential(nn.SiLU()), nn.Embedding(2, 2), nn.LazyLinear(2)]
    assert [candidate_kind(module) for module in others] == [None] * len(others)
    assert candidate_kind(nn.ReLU()) == "activation"
    assert candidate_kind(nn.LayerNorm((2, 3))) == "layer_norm"
    assert isinstance(recognize(nn.LayerNorm((2, 3))), Unrecognized)
