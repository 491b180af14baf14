"""How calls on XPU tensors reach the SYCL kernels, and what only those kernels promise."""

import json
from dataclasses import replace

import pytest
import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.utils._python_dispatch import TorchDispatchMode

import polykernel
from intel import xpu
from intel.toolchain import NATIVE
from polykernel import ops
from polykernel.cli import main
from polykernel.ops import _op
from polykernel.ops.activation import reference, sycl
from polykernel.ops.catalogue import CATALOGUE, Maker
from polykernel.runtime import KERNEL_DTYPES, backends, choose_backend
from polykernel.runtime.spirv.source import SyclSource
from support import accuracy

ACTIVATIONS = list(backends.sycl_sources)
QUEUE = xpu.current_queues[0]


def randn(*shape, dtype=torch.float32):
    return Maker(xpu.DEVICE, dtype)(*shape)


@pytest.fixture
def unbuilt(monkeypatch, tmp_path):
    """As on a machine that has never had Intel's compiler."""
    monkeypatch.setenv("PATH", "/usr/bin")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    source = SyclSource(sycl.SOURCE.path, sycl.SOURCE.names)
    monkeypatch.setattr(backends, "sycl_sources", dict.fromkeys(ACTIVATIONS, source))


def test_the_thirteen_activations_and_the_two_split_ones_have_an_xpu_kernel():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    assert len(ACTIVATIONS) == 15
    assert all(has_kernel(f"polykernel::{name}", "XPU") for name in ACTIVATIONS)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_the_short_eager_path_launches_one_sycl_kernel(name, launches, monkeypatch):
    entry = CATALOGUE[name]
    args = next(iter(entry.samples(Maker(xpu.DEVICE, torch.float32)))).args
    monkeypatch.setattr(_op.Operator, "_call_traced", None)
    entry.function(*args)
    monkeypatch.setattr(_op.Operator, "_prepare", None)
    torch.testing.assert_close(entry.function(*args), entry.reference(*args))
    assert len(launches) == 2


def test_the_xpu_key_leads_to_the_sycl_kernel(launches):
    x, operator = randn(3, 20), torch.ops.polykernel.silu_and_mul.default
    torch.testing.assert_close(
        operator.redispatch(DispatchKeySet(DispatchKey.XPU), x), reference.silu_and_mul(x)
    )
    assert launches == [("silu_gated_fp32", QUEUE)]


def test_a_dispatch_mode_sees_the_operator(launches):
    seen = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(operator)
            return operator(*args, **(kwargs or {}))

    x = randn(8, dtype=torch.bfloat16)
    with Recorder():
        ops.gelu(x)
    assert (seen, launches) == ([torch.ops.polykernel.gelu.default], [("gelu_bf16", QUEUE)])


@pytest.mark.parametrize("shape", [(0, 8), (3, 0)])
def test_empty_input_launches_nothing(shape, launches):
    assert ops.silu(randn(*shape)).shape == shape
    assert ops.silu_and_mul(randn(*shape)).shape == (shape[0], shape[1] // 2)
    assert launches == []


@pytest.mark.parametrize("function", [ops.gelu, ops.silu_and_mul])
def test_nothing_is_allocated_beyond_the_output(function):
    for x in (randn(64, 1024), randn(64, 2048)[:, 1:1025]):
        function(x, out=function(x))  # Planning makes an output and drops it, which this count would include.
        before = xpu.native.allocated_bytes()
        out = function(x)
        function(x, out=out)
        assert xpu.native.allocated_bytes() - before == out.nbytes


@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
def test_the_wide_and_the_scalar_path_give_the_same_bits(dtype):
    # Wider than a grid, so that every loop goes round, and with a tail.
    aligned = 4 * randn(2, 70_003 * 2, dtype=dtype)
    shifted = aligned.new_empty(aligned.numel() + 1)[1:].view_as(aligned).copy_(aligned)
    for name in ("gelu_quick", "gelu_tanh_and_mul"):
        entry = CATALOGUE[name]
        assert torch.equal(entry.function(aligned), entry.function(shifted))
        accuracy.check(entry.function, entry.reference, [aligned], needs=[])


def test_more_rows_than_work_groups(monkeypatch):
    chip = replace(sycl.describe(xpu.DEVICE), max_grid=3)
    monkeypatch.setattr(sycl, "describe", lambda device: chip)
    x = randn(41, 24)[:, :20]
    torch.testing.assert_close(ops.mul_and_silu(x), reference.mul_and_silu(x))
    torch.testing.assert_close(ops.silu(x), reference.silu(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_half_precision_product_is_rounded_as_in_pytorch(dtype):
    gate = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(256, 256)
    x = torch.cat([gate, torch.randn(256, 256).to(dtype)], dim=-1)
    actual, expected = ops.fatrelu_and_mul(x.to(xpu.DEVICE), -2.0).cpu(), reference.fatrelu_and_mul(x, -2.0)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.once
@pytest.mark.opencl
def test_more_than_two_to_the_31_elements():
    x, ends = (
        torch.empty(2**31 + 43, dtype=torch.bfloat16, device=xpu.DEVICE),
        randn(64, dtype=torch.bfloat16),
    )
    x[-64:] = ends
    assert torch.equal(ops.gelu_quick(x, out=x)[-64:], ops.gelu_quick(ends))


def test_a_cached_call_follows_the_current_stream(launches):
    x, other = randn(8), xpu.sycl.new_queue(0, False)
    ops.silu(x)
    try:
        xpu.current_queues[0] = other
        ops.silu(x)
    finally:
        xpu.current_queues[0] = QUEUE
    assert [queue for _, queue in launches] == [QUEUE, other]


@pytest.mark.level_zero
def test_it_runs_on_its_inputs_device_whichever_is_current(launches):
    x = randn(3, 20)
    there = ops.silu_and_mul(x.to("xpu:1"))
    assert (there.device.index, torch.xpu.current_device()) == (1, 0)
    assert launches == [("silu_gated_fp32", xpu.current_queues[1])]
    assert torch.equal(there.cpu(), ops.silu_and_mul(x).cpu())


def test_without_triton_the_gradient_is_pytorchs(launches, monkeypatch):
    monkeypatch.setattr(backends, "_why_no_triton", lambda: "there is no Triton")
    for function in (ops.swiglu, torch.ops.polykernel.swiglu):
        accuracy.check(function, reference.swiglu, [randn(3, 20), randn(3, 20)])
    assert len(launches) == 2


@pytest.fixture
def gelu_lacks_sycl(monkeypatch):
    """As the other families do. CI does not run this suite when only they change, so it calls none."""
    monkeypatch.delitem(backends.sycl_sources, "gelu")


def test_other_operators_get_triton_and_cannot_be_forced_onto_sycl(interpreter, launches, gelu_lacks_sycl):
    accuracy.check(ops.gelu, reference.gelu, [randn(3, 20)])
    with polykernel.use_backend("triton"):
        ops.silu(randn(8))
    assert launches == []
    with polykernel.use_backend("sycl"):
        with pytest.raises(RuntimeError, match="only the activations"):
            ops.gelu(randn(3, 20))
        with pytest.raises(RuntimeError, match="cannot read cpu tensors"):
            ops.silu(torch.ones(2))


def test_a_kernelized_mlp_trains(interpreter, launches):
    class Mlp(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gate_proj, self.up_proj = torch.nn.Linear(8, 24), torch.nn.Linear(8, 24)
            self.down_proj, self.act_fn = torch.nn.Linear(24, 8), torch.nn.SiLU()

        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))

    model, x = Mlp().to(xpu.DEVICE), randn(5, 8)

    def gradients():
        return torch.autograd.grad(model(x).square().sum(), list(model.parameters()))

    expected = gradients()
    polykernel.kernelize(model)
    torch.testing.assert_close(gradients(), expected)
    assert launches == [("silu_gated_fp32", QUEUE)]
    assert {entry.kind: entry.backend for entry in polykernel.report(model).replaced} == {
        "gated_mlp": "sycl",
        "activation": "sycl",
    }


def test_report_names_each_layers_backend(interpreter, gelu_lacks_sycl):
    layers = torch.nn.Linear(8, 8), torch.nn.SiLU(), torch.nn.GELU()
    model = polykernel.kernelize(torch.nn.Sequential(*layers).to(xpu.DEVICE))
    assert [entry.backend for entry in polykernel.report(model).replaced] == ["sycl", "triton"]
    with polykernel.use_backend("sycl"):
        silu, gelu = polykernel.report(model).replaced
    assert (silu.backend, gelu.backend, "only the activations" in gelu.reason) == ("sycl", "none", True)


def test_where_they_are_not_built_triton_is_the_fallback(unbuilt, interpreter, launches):
    choice = choose_backend(xpu.DEVICE, [torch.float32], "silu")
    assert (choice.backend, "icpx" in choice.reason) == ("triton", True)
    accuracy.check(ops.silu, reference.silu, [randn(3, 20)])
    assert launches == []
    with pytest.raises(RuntimeError, match="icpx"), polykernel.use_backend("sycl"):
        pass


@pytest.fixture
def doctor(monkeypatch, capsys, interpreter, gelu_lacks_sycl):
    from polykernel.measure import doctor

    def run():
        assert main(["doctor", "--json"]) == 0
        found = json.loads(capsys.readouterr().out)
        backends = {name: tried["backend"] for name, tried in found["devices"][0]["operators"].items()}
        return backends, [missing["remedy"] for missing in found["missing"] if "on xpu" in missing["what"]]

    monkeypatch.setattr(doctor, "present_devices", lambda: [xpu.DEVICE])
    monkeypatch.setattr(doctor, "CATALOGUE", {name: CATALOGUE[name] for name in ("silu", "gelu")})
    return run


def test_doctor_names_the_backend(doctor):
    assert doctor() == ({"silu": "sycl", "gelu": "triton"}, [])


def test_doctor_says_what_to_install(doctor, unbuilt):
    found, (remedy,) = doctor()
    assert found == {"silu": "triton", "gelu": "triton"}
    assert "install oneAPI's DPC++ compiler" in remedy


def test_where_the_driver_refuses_them_triton_is_the_fallback(doctor, launches, monkeypatch):
    source = SyclSource(NATIVE / "unlinked.sycl", ["unlinked"])
    monkeypatch.setattr(backends, "sycl_sources", dict.fromkeys(ACTIVATIONS, source))
    found, (remedy,) = doctor()
    assert (found["silu"], launches) == ("triton", [])
    assert "refuses the SYCL kernels" in remedy and "defined_nowhere" in remedy
    assert choose_backend(torch.device("xpu"), [torch.float32], "silu").backend == "triton"


def test_verify_checks_them(interpreter, capsys):
    assert main(["verify", "--operator", "gelu_and_mul", "--device", "xpu", "--dtype", "bf16", "--json"]) == 0
    (verdict,) = json.loads(capsys.readouterr().out)["verdicts"]
    assert (verdict["backend"], verdict["failures"]) == ("sycl", {})


def test_bench_times_them(capsys):
    options = "--device xpu --size token --against eager --seconds 0.01 --json"
    assert main(["bench", "silu_and_mul", *options.split()]) == 0
    (row,) = json.loads(capsys.readouterr().out)["rows"]
    assert (row["backend"], row["error"]) == ("sycl", None)
