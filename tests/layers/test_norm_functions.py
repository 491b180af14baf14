"""Small GPTs whose RMS norm is a function, and norms with an import in a branch."""

import sys

import pytest
import torch
from layers.models import WIDTH, assert_agree, step, twins
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import polykernel

HAS_VENDOR = False


def torchs(x):
    return F.rms_norm(x, (x.size(-1),))


def written_out(x, eps=1e-6):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).type_as(x)


def rms_of_columns(x):
    return x * torch.rsqrt(x.pow(2).mean(-2, keepdim=True) + 1e-6)


norm = torchs


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.mlp = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        x = x + self.mix(norm(x))
        return x + self.mlp(norm(x))


@pytest.fixture
def use_norm(monkeypatch):
    return lambda function: monkeypatch.setattr(sys.modules[__name__], "norm", function)


@pytest.mark.parametrize("function", [torchs, written_out])
def test_both_calls_run_kernels(device, calls, use_norm, function):
    if function is torchs and device.type != "cpu":
        pytest.skip("on a GPU, torch's single call serves small inputs")
    use_norm(function)
    model, untouched = twins(Block(), device)
    assert_agree(model, untouched)
    assert calls == {"rms_norm": 1, "add_rms_norm": 1}
    assert [(e.kind, e.calls, e.fallbacks) for e in polykernel.report(model).replaced] == [
        ("rms_norm", 2, {})
    ]
    assert_agree(model, untouched, lambda x: checkpoint(model, x, use_reentrant=False))


def test_it_compiles_whole(native_device, use_norm):
    use_norm(written_out)
    model, untouched = twins(Block(), native_device)
    assert_agree(model, untouched, torch.compile(model, fullgraph=True, backend="aot_eager"))


def test_keywords_are_part_of_the_formula(native_device, calls):
    class Wide(Block):
        def forward(self, x):
            return written_out(x + self.mix(x), eps=0.5)

    assert_agree(*twins(Wide(), native_device))
    assert calls == {"rms_norm": 1}


def test_a_changed_function_runs_its_own_code(native_device, use_norm, monkeypatch):
    use_norm(written_out)
    model, untouched = twins(Block(), native_device)
    monkeypatch.setattr(written_out, "__defaults__", (0.5,))
    assert_agree(model, untouched)
    assert polykernel.report(model).replaced[0].calls == 0
    monkeypatch.setattr(written_out, "__defaults__", (1e-6,))
    use_norm(rms_of_columns)
    assert_agree(model, untouched)


def test_a_look_alike_is_reported(use_norm):
    use_norm(rms_of_columns)
    with pytest.warns(UserWarning):
        (entry,) = polykernel.report(polykernel.kernelize(Block())).skipped
    assert entry.reason.startswith("rms_of_columns: it reduces other than over the last dimension")


def is_vendor_available():
    return HAS_VENDOR


class VendorNorm(nn.Module):
    def forward(self, x):
        if is_vendor_available():
            import math

            return written_out(x) * math.pi
        return written_out(x)


def test_an_import_matters_only_if_it_runs(native_device, monkeypatch):
    model, untouched = twins(nn.Sequential(nn.Linear(WIDTH, WIDTH), VendorNorm()), native_device)
    step(model)
    assert polykernel.report(model).replaced[0].calls == 1
    monkeypatch.setattr(sys.modules[__name__], "HAS_VENDOR", True)
    assert_agree(model, untouched)
    polykernel.kernelize(model)
    assert [entry.reason for entry in polykernel.report(model).skipped] == ["it imports math"]
