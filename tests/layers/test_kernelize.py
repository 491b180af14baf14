"""Replaced layers, `report` and `restore`."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from layers.models import WIDTH, Block, Norm, assert_agree, kinds, twins
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrize

import polykernel
from polykernel.layers import built_in

SOURCELESS = """
class Mine(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gamma = torch.nn.Parameter(torch.ones(16))

    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5) * self.gamma
"""


def test_a_norm_without_a_source_file(device, calls):
    exec(SOURCELESS, names := {"torch": torch, "__name__": "typed_in"})
    assert_agree(*twins(names["Mine"](), device))
    assert calls == {"rms_norm": 1}


def test_weights_and_eps_are_read_on_each_call(native_device, calls):
    model, untouched = twins(Norm(), native_device)
    for each in (model, untouched):
        each.tiny, each.scale = 0.5, nn.Parameter(torch.arange(WIDTH, device=native_device) / 3)
    assert_agree(model, untouched)
    for each in (model, untouched):
        parametrize.register_parametrization(each, "scale", nn.Tanh())
    assert_agree(model, untouched)
    assert calls == {"rms_norm": 2}


def test_changed_settings_bring_back_the_layers_own_code(calls, monkeypatch):
    monkeypatch.setattr(built_in, "SMALL_INPUT", 0)
    model, untouched = twins(nn.Sequential(nn.LayerNorm(WIDTH, bias=False), nn.GELU(), nn.SiLU()))
    assert_agree(model, untouched)
    assert calls == {"layer_norm": 1, "gelu": 1, "silu": 1}
    for each in (model, untouched):
        each[0].bias, each[1].approximate, each[2].inplace = nn.Parameter(torch.ones(WIDTH)), "tanh", True
    assert_agree(model, untouched)
    assert calls.total() == 3
    assert len(polykernel.report(model).skipped) == 3


@pytest.mark.parametrize(
    "x",
    [
        torch.ones(3, 1),
        torch.tensor(2.0),
        torch.arange(WIDTH),
        torch.ones(WIDTH).double(),
        torch.ones(0, WIDTH),
    ],
    ids=["broadcast", "scalar", "integers", "float64", "empty"],
)
def test_unusual_input_gives_what_it_gave(x):
    model, untouched = twins(Norm())
    torch.testing.assert_close(model(x), untouched(x))
    torch.testing.assert_close(model(hidden=x), untouched(hidden=x))


def test_optional_arguments_reach_the_layers_own_code(calls):
    class Gated(Norm):
        def forward(self, x, gate=None):
            return super().forward(x if gate is None else x * functional.relu(gate))

    model, untouched = twins(Gated())
    x, gate = torch.randn(2, WIDTH)
    for args, kwargs in [((x,), {}), ((x, gate), {}), ((x,), {"gate": gate})]:
        torch.testing.assert_close(model(*args, **kwargs), untouched(*args, **kwargs))
    assert calls == {"rms_norm": 1}
    assert "one argument" in polykernel.report(model).replaced[0].reason


def test_a_single_torch_call_is_kept_for_small_input(native_device, calls):
    model, untouched = twins(nn.Sequential(nn.LayerNorm(WIDTH), nn.SiLU()), native_device)
    x = torch.randn(built_in.SMALL_INPUT // WIDTH, WIDTH, device=native_device)
    assert torch.equal(model(x[1:]), untouched(x[1:])) and not calls
    torch.testing.assert_close(model(x), untouched(x), rtol=1e-4, atol=1e-5)
    assert calls == {"layer_norm": 1, "silu": 1}


class Cubic(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3)))


class NoUpcast(Norm):
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.tiny) * self.scale


@pytest.mark.parametrize(
    "build", [Cubic, NoUpcast, Norm, lambda: nn.RMSNorm(WIDTH), lambda: nn.LayerNorm(WIDTH)]
)
def test_autocast_gives_the_same_dtype(build, native_device, monkeypatch):
    monkeypatch.setattr(built_in, "SMALL_INPUT", 0)
    model, untouched = twins(build().bfloat16(), native_device)
    x = torch.randn(4, WIDTH, device=native_device).bfloat16()
    with torch.autocast(native_device.type, torch.bfloat16):
        torch.testing.assert_close(model(x), untouched(x), rtol=0.03, atol=0.03)


def test_report():
    model = polykernel.kernelize(nn.Sequential(Block(), nn.ReLU()))
    report = polykernel.report(model)
    assert kinds(report.replaced) == {"0.norm": "rms_norm", "0.mlp": "gated_mlp", "0.mlp.act": "activation"}
    assert [(entry.path, entry.reason) for entry in report.skipped] == [("1", "it uses relu")]
    assert str(report).splitlines()[-2].split() == ["skipped", "1", "activation", "it", "uses", "relu"]
    assert kinds(polykernel.report(model[0].mlp).replaced) == {"": "gated_mlp", "act": "activation"}
    for entry in polykernel.report(model.double()).replaced:
        assert entry.backend == "reference" and "float64" in entry.reason


def test_a_warning_when_nothing_is_replaced():
    with pytest.warns(UserWarning, match="replaced nothing.*relu"):
        polykernel.kernelize(nn.Sequential(nn.Linear(2, 2), nn.ReLU()))


def test_twice_and_back(calls):
    model, untouched = twins(Block())
    first = polykernel.report(model)
    assert polykernel.report(polykernel.kernelize(model)) == first
    assert_agree(model, untouched)
    assert calls == {"add_rms_norm": 1, "swiglu": 1}
    assert_agree(polykernel.restore(model), untouched)
    assert calls.total() == 2 and polykernel.report(model).replaced == []


@pytest.mark.parametrize("hooked_first", [False, True])
def test_accelerates_wrappers(hooked_first, calls):
    hooks = pytest.importorskip("accelerate.hooks")

    class Doubling(hooks.ModelHook):
        def post_forward(self, module, output):
            return 2 * output

    model, untouched = twins(Block())
    if hooked_first:
        polykernel.restore(model)
    for module in (*model.modules(), *untouched.modules()):
        hooks.add_hook_to_module(module, Doubling())
    for each in (model, untouched):
        hooks.remove_hook_from_module(each.mlp.act)
    if hooked_first:
        polykernel.kernelize(model)
    assert_agree(model, untouched)
    assert_agree(copy.deepcopy(model), untouched)
    assert calls == {"rms_norm": 2, "swiglu": 2}
    assert_agree(polykernel.restore(model), untouched)
    assert calls.total() == 4


def test_somebody_elses_forward_is_kept(calls):
    model, untouched = twins(Block())
    for each in (model, untouched):
        each.norm.forward = lambda x, inner=each.norm.forward: inner(x) + 1
    assert_agree(model, untouched)
    assert calls["rms_norm"] == 1
    assert_agree(polykernel.kernelize(model), untouched)
    assert calls["rms_norm"] == 1
    assert "forward of its own" in polykernel.report(model).skipped[0].reason


def test_loading_a_model_whose_code_has_changed(monkeypatch, calls):
    saved = pickle.dumps(polykernel.kernelize(Norm()))
    monkeypatch.setattr(Norm, "forward", lambda self, x: x + 1)
    with pytest.warns(UserWarning, match="code has changed"):
        model = pickle.loads(saved)
    assert torch.equal(model(torch.zeros(WIDTH)), torch.ones(WIDTH))
    assert polykernel.report(model).replaced == []


def test_neither_import_nor_kernelize_loads_a_heavy_library():
    script = (
        "import sys, torch, polykernel; polykernel.kernelize(torch.nn.RMSNorm(4));"
        "sys.exit(str({'triton', 'transformers', 'torch._dynamo'} & set(sys.modules) or '') or 0)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_shallow_copy_runs_and_is_restored_as_a_module_of_its_own():
    model = polykernel.kernelize(Norm())
    shallow, x = copy.copy(model), torch.randn(3, len(model.scale))
    assert torch.equal(shallow(x), model(x))
    shallow.tiny = 0.5
    assert pickle.loads(pickle.dumps(shallow)).tiny == 0.5
    assert vars(polykernel.restore(shallow)).keys() == vars(Norm()).keys()
    assert polykernel.report(model).replaced
