"""polykernel's own kernels as a repository."""

import ast
from dataclasses import replace
from importlib import import_module, metadata
from importlib.util import resolve_name
from pathlib import PurePosixPath

import pytest
import torch
from authoring.projects import VERIFY, contents, project
from torch.nn import functional

import polykernel
from polykernel.ops.catalogue import CATALOGUE
from polykernel.repos.build import build
from polykernel.repos.export import export
from polykernel.repos.export.run import package
from polykernel.runtime import backends
from support.calls import first_call, variables

LAYERS = {
    "silu": "Silu",
    "gelu": "Gelu",
    "gelu_tanh": "GeluTanh",
    "gelu_new": "NewGELU",
    "gelu_fast": "FastGELU",
    "gelu_quick": "QuickGELU",
    "silu_and_mul": "SiluAndMul",
    "mul_and_silu": "MulAndSilu",
    "gelu_and_mul": "GeluAndMul",
    "gelu_tanh_and_mul": "GeluTanhAndMul",
    "fatrelu_and_mul": "FatreluAndMul",
}
VARIANTS = ["torch-cann", "torch-cpu", "torch-cuda", "torch-npu", "torch-rocm", "torch-xpu"]
WITHOUT_POLYKERNEL = "import sys; sys.modules['polykernel'] = None\n"
# Their entries in the catalogue are only wrappers.
NOT_EXPORTED = "adamw", "decode_attention", "expert_matvec", "matvec", "sample_tokens"
NOT_EXPORTED += "causal_conv1d_step", "gated_delta_step", "ssd_step"


@pytest.fixture
def kernel(exported, device):
    """The export beside the installed package. It has no C++, so there its default is the reference."""
    loaded = polykernel.get_local_kernel(exported, device)
    with loaded.runtime.use_backend("triton" if backends.forced == "triton" else "reference"):
        yield loaded


@pytest.mark.parametrize("name", LAYERS)
def test_the_activation_interface(kernel, device, name):
    x, options = torch.randn(3, 10, device=device), (0.5,) * (name == "fatrelu_and_mul")
    expected = CATALOGUE[name].reference(x, *options)
    out = torch.empty_like(expected)
    assert getattr(kernel, name)(out, x, *options) is out
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(getattr(kernel.layers, LAYERS[name])(*options)(x), expected)


def test_a_destination_passes_gradients_on(kernel, device):
    x = torch.randn(2, 4, device=device, requires_grad=True)
    found = kernel.silu(torch.empty_like(x), x)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (found, functional.silu(x))))
    with pytest.raises(ValueError, match="out must have"):
        kernel.silu(x.new_empty(3, 2, 4), x)


@pytest.mark.parametrize("name", [name for name in CATALOGUE if name not in (*LAYERS, *NOT_EXPORTED)])
def test_every_other_operator_of_the_catalogue(kernel, device, name):
    """Backward too, for which some import further modules."""
    call = first_call(replace(entry := CATALOGUE[name], function=getattr(kernel, name)), device)
    inputs = [each.requires_grad_() for each in variables(call.args)] if entry.differentiable else []

    def outcome(function):
        result = function(*call.args)
        loss = sum(each.sin().sum() for each in variables(result))
        return result, torch.autograd.grad(loss, inputs, materialize_grads=True) if inputs else ()

    torch.testing.assert_close(outcome(call.function), outcome(call.reference), rtol=1e-4, atol=1e-4)


def test_its_layers_compile_with_its_own_operators(kernel, device):
    layer, graphs = kernel.layers.RMSNormZeroCentered(), []
    layer.weight, layer.eps = torch.nn.Parameter(torch.randn(8, device=device)), 0.5
    x = torch.randn(2, 8, device=device)
    found = torch.compile(layer, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)(x)
    torch.testing.assert_close(found, functional.rms_norm(x, (8,), 1 + layer.weight, 0.5))
    assert (f"torch.ops.{kernel.__name__}.rms_norm" in graphs[0].code) == (backends.forced == "triton")


def test_it_imports_only_what_it_brings():
    """Also in functions, and in the modules of backends that are not here."""
    modules = {PurePosixPath("top", name): source for name, source in package().items()}
    names = {".".join(path.with_suffix("").parts).removesuffix(".__init__") for path in modules}
    for path, source in modules.items():
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), ".".join(path.parent.parts))
                assert module in names if node.level else not module.startswith("polykernel"), path
            elif isinstance(node, ast.Import):
                assert not any(alias.name.startswith("polykernel") for alias in node.names), path


def test_the_installed_packages_vendors_do_not_break_it(exported, monkeypatch):
    vendors = import_module(f"{polykernel.get_local_kernel(exported, 'cpu').__name__}.hardware.vendors")
    point = metadata.EntryPoint("mine", "polykernel.hardware.ascend:ASCEND", "polykernel.vendors")
    monkeypatch.setattr(metadata, "entry_points", lambda group: [point] * (group == point.group))
    assert vendors.vendors.__wrapped__() == vendors.BUILT_IN


def test_kernels_loads_it_where_polykernel_is_missing(judge, hub, exported):
    hub.publish("kernels-community/polykernel", exported)
    code = """
import torch
kernel = kernels.get_kernel("kernels-community/polykernel", version=1, backend="cpu")
gated = kernel.silu_and_mul(torch.empty(2), torch.tensor([0.0, 20.0, 3.0, 2.0]))

@kernels.use_kernel_forward_from_hub("Gate")
class Gate(torch.nn.Module):
    threshold = 1.0
    def forward(self, x): ...

layer = kernels.LayerRepository("kernels-community/polykernel", layer_name="FatreluAndMul", version=1)
with kernels.use_kernel_mapping({"Gate": {"cpu": layer}}):
    gate = kernels.kernelize(Gate(), mode=kernels.Mode.TRAINING | kernels.Mode.TORCH_COMPILE, device="cpu")
result = gated.tolist(), gate(torch.tensor([0.5, 2.0, 3.0, 4.0])).tolist(), verify(folder)
"""
    assert judge.run(WITHOUT_POLYKERNEL + VERIFY + code, folder=exported) == [[0, 40], [0, 8], VARIANTS]


@pytest.mark.slow
def test_transformers_runs_a_model_on_it(judge, hub, exported, tmp_path):
    if not judge.run("from transformers.utils import is_kernels_available as fits; result = fits()"):
        pytest.skip("this transformers needs another release of kernels")
    hub.publish("kernels-community/polykernel", exported)
    code = """
import kernels, torch
from transformers import AutoModelForCausalLM, KernelConfig, LlamaConfig

device = "cuda" if torch.cuda.is_available() else "cpu"
sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, vocab_size=9)
plain = AutoModelForCausalLM.from_config(LlamaConfig(**sizes, rms_norm_eps=0.01, hidden_act="relu"))
torch.nn.init.normal_(plain.model.norm.weight)
plain.save_pretrained(folder)
# A KernelConfig cannot name the CPU.
layer = kernels.LayerRepository("kernels-community/polykernel", layer_name="RMSNorm", version=1)
kernels.register_kernel_mapping({"RMSNorm": {"cpu": layer}})
config = KernelConfig({"RMSNorm": "kernels-community/polykernel:RMSNorm"}, inherit_mapping=False)
options = dict(device_map=device, use_kernels=True, kernel_config=None if device == "cpu" else config)
model = AutoModelForCausalLM.from_pretrained(folder, **options)

def outcome(model):
    tokens = torch.arange(6, device=device)[None]
    output = model(tokens, labels=tokens)
    return output.logits, torch.autograd.grad(output.loss, list(model.parameters()))

torch.testing.assert_close(outcome(model), outcome(plain.to(device)))
result = [each.forward.__qualname__ for name, each in model.named_modules() if name.endswith("norm")]
"""
    assert judge.run(WITHOUT_POLYKERNEL + code, folder=tmp_path) == ["RMSNorm.forward"] * 3


def test_it_replaces_only_an_earlier_export(command, tmp_path):
    (mine := tmp_path / "new/folder/README.md").parent.mkdir(parents=True)
    assert command("export", mine.parent).status == 0
    assert "library_name: kernels" in mine.read_text()
    mine.write_text("mine")
    before = contents(mine.parent)
    assert sorted(each.variant for each in export(mine.parent).variants) == VARIANTS
    assert contents(mine.parent) == before
    assert command("export", mine).is_refusal(str(mine))

    build(other := project(tmp_path / "other"))
    assert command("export", other).is_refusal("a kernel's sources")
    (other / "build.toml").unlink()
    before = contents(other)
    assert command("export", other).is_refusal("torch-cpu is not from an export")
    assert contents(other) == before
