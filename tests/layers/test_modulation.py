"""Modulated norms, gated adds and group norms as people spell them, and what must keep them from fusing."""

import copy
import warnings
from contextlib import suppress

import pytest
import torch
from layers.diffusion import exact_convolutions  # noqa: F401
from layers.models import WIDTH, assert_agree, step, twins
from torch import nn
from torch.nn import functional as F

import polykernel
from polykernel.layers import built_in
from polykernel.layers.rewrite import modulating
from polykernel.ops import grouped_norm

BOTH, APART = {"gated_add_modulate": 1}, {"gated_add": 1, "modulate": 1}


def modulated(x, shift, scale):
    return x * (1 + scale) + shift


def spoil(x):
    x.mul_(2)


class Block(nn.Module):
    def __init__(self, norm=None):
        super().__init__()
        self.vectors, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.norm = norm or nn.LayerNorm(WIDTH, elementwise_affine=False)

    def split(self, x):
        return self.vectors(x.mean(1, keepdim=True)).chunk(3, -1)

    def forward(self, x):
        gate, scale, shift = self.split(x)
        x = x + gate * self.mix(x)
        return self.norm(x) * (1 + scale) + shift + x


class Swapped(Block):
    def forward(self, x):
        gate, scale, shift = self.split(x)
        x = torch.add(self.mix(x).mul(gate), x)
        h = shift + self.norm(x).mul(scale + 1.0)
        return h * x


class FactorFirst(Block):
    def forward(self, x):
        gate, scale, shift = self.split(x)
        kept = x = x + gate * self.mix(x)
        x = (1 + scale) * self.norm(x)
        return x * kept + shift


class ReadEarly(Block):
    def forward(self, x):
        gate, scale, shift = self.split(x)
        x = x + gate * self.mix(x)
        return x + self.mix(self.norm(x) * (1 + scale) + shift)


class Walrus(Block):
    def forward(self, x):
        gate, scale, shift = self.split(x)
        return (x := x + gate * self.mix(x)) * (self.norm(x) * (1 + scale) + shift)


class SumAsShift(Block):
    def forward(self, x):
        gate, scale, _ = self.split(x)
        x = x + gate * self.mix(x)
        return self.norm(x) * (1 + scale) + x


class SumIsHooked(Block):
    def forward(self, x):
        gate, scale, shift = self.split(x)
        x = x + gate * self.mix(x)
        h = self.norm(x) * (1 + scale) + shift
        x.register_hook(lambda grad: 3 * grad)
        return h + x


class InHelper(Block):
    def forward(self, x):
        gate, scale, shift = self.split(x)
        return x + gate * self.mix(modulated(self.norm(x), shift, scale))


class InLoop(Block):
    def forward(self, x):
        gate, scale, shift = self.split(x)
        for _ in range(2):
            x = x + gate * self.mix(x)
            h = self.norm(x) * (1 + scale) + shift
            x = x * h
        return x


class ProductIsKept(Block):
    def forward(self, x):
        gate, _, _ = self.split(x)
        product = gate * self.mix(x)
        return (x + product) * product


class WriteInBetween(Block):
    def forward(self, x):
        gate, _, _ = self.split(x.detach())
        branch = self.mix(x)
        with torch.no_grad():
            gate, _ = gate.clone(), None
        product = gate.unsqueeze(0)[0] * branch
        spoil(branch)
        return x + product + self.vectors(x).sum()


class WritesAfter(Block):
    """Its own code saves none of these."""

    def forward(self, x):
        gate, scale, shift = (each.clone() for each in self.split(x))
        wide, branch = x.bfloat16(), self.mix(x).bfloat16()
        h = (self.norm(wide.float()) * (1 + scale) + shift).type_as(x)
        h = h.float() + branch.float() * gate
        spoil(wide), spoil(branch), spoil(scale), spoil(shift)
        return h


class BatchSecond(Block):
    def forward(self, x):
        _, scale, shift = self.vectors(x.mean(0)).chunk(3, -1)
        return self.norm(x) * (1 + scale) + shift


class Transposed(Block):
    def forward(self, x):
        gate, _, _ = self.split(x)
        return (x.mT.contiguous().mT + gate * self.mix(x)).mT.view(2, -1).view_as(x)


@pytest.mark.parametrize(
    ("cls", "expected"),
    [
        *((cls, BOTH) for cls in (Block, Swapped, FactorFirst)),
        *((cls, APART) for cls in (ReadEarly, Walrus, SumIsHooked, InHelper)),
        (InLoop, {"gated_add_modulate": 2}),
        (SumAsShift, {"gated_add": 1}),
        *((cls, {}) for cls in (ProductIsKept, WriteInBetween, BatchSecond, Transposed)),
    ],
)
def test_spellings(native_device, calls, cls, expected):
    assert_agree(*twins(cls(), native_device))
    assert calls == expected


@pytest.mark.parametrize(
    ("norm", "expected"),
    [(nn.RMSNorm(WIDTH, 0.1, elementwise_affine=False), BOTH), (nn.LayerNorm(WIDTH), APART)],
    ids=["rms", "affine"],
)
def test_other_norms(native_device, calls, norm, expected):
    assert_agree(*twins(Block(copy.deepcopy(norm)), native_device))
    assert calls == expected


def test_what_eager_does_not_save_may_be_overwritten(native_device, calls):
    model, untouched = twins(WritesAfter(), native_device)
    torch.testing.assert_close(step(model), step(untouched), rtol=2e-2, atol=2e-2)
    assert calls == APART


def test_training_and_inference_give_the_same_bits(native_device):
    model, _ = twins(Block().bfloat16(), native_device)
    x = torch.randn(2, 3, WIDTH).to(native_device, torch.bfloat16)
    trained = model(x)
    with torch.no_grad():
        assert torch.equal(model(x), trained)


def test_hooks_settings_and_patches_are_followed(native_device, calls, monkeypatch):
    models = twins(Block(), native_device)
    for model in models:
        model.norm.eps = 0.5
    assert_agree(*models)
    assert calls == BOTH
    hooks = [model.norm.register_forward_hook(lambda _, args, out: out + args[0]) for model in models]
    assert_agree(*models)
    for model, hook in zip(models, hooks, strict=True):
        hook.remove()
        model.norm = nn.Tanh()
    assert_agree(*models)
    assert calls == BOTH | {"modulate": 2}
    monkeypatch.setattr(torch.Tensor, "__mul__", lambda a, b: torch.mul(a, b) / 2)
    assert_agree(*models)
    (entry,) = (each for each in polykernel.report(models[0]).replaced if each.kind == "modulation")
    assert entry.fallbacks == {"torch's arithmetic is patched": 1}


def test_a_gpus_autocast_widens_the_norm(monkeypatch):
    model, untouched = twins(Block().bfloat16())
    untouched.norm.register_forward_pre_hook(lambda _, args: args[0].float())
    monkeypatch.setattr(modulating, "widens_under_autocast", lambda x: x.dtype != torch.float32)
    actual, expected = (step(each)["output"] for each in (model, untouched))
    torch.testing.assert_close(actual, expected, rtol=3e-2, atol=3e-2)


def test_a_norm_between_casts(native_device, calls):
    class Widened(Block):
        def forward(self, x):
            h = x.bfloat16()
            normed = self.norm(h.float()).to(h.dtype)
            spoil(h)
            return normed

    model, untouched = twins(Widened(nn.LayerNorm(WIDTH)), native_device)
    torch.testing.assert_close(step(model), step(untouched), rtol=2e-2, atol=2e-2)
    assert [(e.calls, e.reason) for e in polykernel.report(model).replaced] == [
        (1, "fused with the casts around it")
    ]


class Resnet(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.act, self.conv = nn.GroupNorm(2, 4), nn.SiLU(), nn.Conv2d(4, 4, 3, padding=1)

    def image(self, x):
        return x.view(2, 3, 4, 4).movedim(-1, 1)

    def forward(self, x):
        return self.conv(self.act(self.norm(self.image(x))))


def swish(x):
    return x * torch.sigmoid(x)


class OwnSwish(Resnet):
    def forward(self, x):
        return swish(self.norm(self.image(x).contiguous()))


class Viewed(Resnet):
    def forward(self, x):
        return F.silu(self.norm(self.image(x)))


class NormIsKept(Resnet):
    def forward(self, x):
        h = self.norm(self.image(x))
        return self.act(h) + h


@pytest.mark.parametrize(("cls", "count"), [(Resnet, 1), (OwnSwish, 1), (Viewed, 1), (NormIsKept, 0)])
def test_group_norm_with_silu(native_device, calls, cls, count):
    models = twins(cls(), native_device)
    assert_agree(*models)
    assert calls["group_norm"] == count
    for model in models:
        model.norm.num_groups = 1
    assert_agree(*models)
    assert calls["group_norm"] == count


@pytest.mark.parametrize("name", ["norm", "act"])
def test_hooks_on_a_group_norm_or_its_silu_fire(native_device, name):
    models = twins(Resnet(), native_device)
    for model in models:
        getattr(model, name).register_forward_hook(lambda _, args, out: out + args[0])
    assert_agree(*models)


@pytest.mark.parametrize(
    ("cls", "order", "is_kept"),
    [
        (Resnet, torch.channels_last, True),
        (Resnet, torch.contiguous_format, False),
        (Viewed, torch.channels_last, False),
    ],
)
def test_where_torch_drops_channels_last_only_such_convolutions_get_it(monkeypatch, cls, order, is_kept):
    seen, group_norm = [], grouped_norm.group_norm
    monkeypatch.setattr(built_in, "_keeps_channels_last", lambda device: False)
    monkeypatch.setattr(
        polykernel.ops, "group_norm", lambda x, *a, **k: seen.append(x) or group_norm(x, *a, **k)
    )
    assert_agree(*twins(cls().to(memory_format=order)))
    assert [x.is_contiguous() for x in seen] == [not is_kept]


def test_a_large_group_norm_alone(native_device, calls):
    model, untouched = twins(nn.Sequential(nn.GroupNorm(2, 4)), native_device)
    x = torch.randn(1, 4, 512, 512, device=native_device)
    torch.testing.assert_close(model(x), untouched(x), rtol=1e-4, atol=1e-4)
    assert calls == {"group_norm": 1}


def test_a_group_norm_that_does_more_is_skipped():
    class Doubled(nn.GroupNorm):
        def forward(self, x):
            return F.group_norm(super().forward(x), 1)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        (entry,) = polykernel.report(polykernel.kernelize(Doubled(2, 4))).skipped
    assert (entry.kind, entry.reason) == ("group_norm", "it does more than call group_norm")


class Widening(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.float()).to(x.dtype)


def test_a_norm_whose_name_does_not_say_so(native_device):
    model, eager = twins(Block(Widening(WIDTH, elementwise_affine=False)), native_device)
    x = torch.randn(2, 5, WIDTH, device=native_device)
    torch.testing.assert_close(model(x), eager(x))
    assert [each.calls for each in polykernel.report(model).replaced if each.kind == "modulation"] != [0]


class Swallowing(Block):
    def forward(self, x):
        gate, scale, shift = self.split(x)
        h = x
        with suppress(RuntimeError):
            x = x + gate * self.mix(x)
            h = self.norm(x) * (1 + scale) + shift[..., :3]
        return h + x


def test_an_error_that_the_model_swallows(native_device):
    (model, eager), x = twins(Swallowing(), native_device), torch.randn(2, 5, WIDTH, device=native_device)
    torch.testing.assert_close(model(x), eager(x))
