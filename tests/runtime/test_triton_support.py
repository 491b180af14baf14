"""Triton is chosen only where it can compile and start. The GPU is a mock, and the compiler is real."""

import errno
import sys
import sysconfig
from contextlib import nullcontext
from types import ModuleType, SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import polykernel
from polykernel import ops
from polykernel.measure import doctor
from polykernel.ops.catalogue import CATALOGUE
from polykernel.runtime import KERNEL_DTYPES, Choice, backends, choose_backend, triton_support
from support.devices import properties

triton = pytest.importorskip("triton")
GPU = torch.device("cuda", 0)


@pytest.fixture
def forgetful():
    def forget():
        triton_support.why_not_on.cache_clear()
        triton_support._why_not_for.cache_clear()

    forget()
    yield
    forget()


@pytest.fixture
def card(monkeypatch, forgetful):
    """Installs a GPU whose start runs `start`, and returns the list of its starts."""

    def install(architecture, start=lambda: None):
        amd, starts = architecture.startswith("gfx"), []
        if amd:
            found = properties("amd", gcnArchName=f"{architecture}:sramecc+:xnack-")
        else:
            major, minor = divmod(int(architecture.removeprefix("sm_")), 10)
            found = properties("nvidia", major=major, minor=minor)
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)
        monkeypatch.setattr(torch.version, "hip", "7.0" if amd else None)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: found)
        monkeypatch.setattr(triton_support, "_start", lambda device: (starts.append(device), start()))
        return starts

    return install


def choice(operator="rms_norm", dtype=torch.bfloat16):
    return choose_backend(GPU, [dtype], operator)


def fail(message):
    raise RuntimeError(message)


@pytest.mark.parametrize("architecture", ["sm_70", "sm_75", "sm_86", "sm_120", "gfx1100", "gfx942"])
def test_every_operator_gets_triton_but_fp16_products_without_tensor_cores(card, architecture):
    starts = card(architecture)
    assert choice("varlen_attention") == Choice("torch")
    names = CATALOGUE.keys() - {"varlen_attention"}
    choices = {(name, dtype): choice(name, dtype) for name in names for dtype in KERNEL_DTYPES}
    others = {key: found for key, found in choices.items() if found != Choice("triton")}
    slower = {("moe", torch.float16), ("grouped_matmul", torch.float16)}
    assert set(others) == (slower if architecture.startswith("sm_7") else set())
    assert all(found.backend == "reference" and "tensor cores" in found.reason for found in others.values())
    assert starts == [GPU]


def test_the_experts_ask_by_name(monkeypatch, native_device):
    asked = []
    monkeypatch.setattr(
        backends, "choose_backend", lambda *call: asked.append(call[2]) or Choice("reference")
    )
    x, weight = torch.ones(1, 2, device=native_device), torch.ones(1, 2, 2, device=native_device)
    experts = torch.zeros(1, 1, dtype=torch.int64, device=native_device)
    ops.grouped_matmul(x, weight, experts)
    ops.moe(x, experts, x[:, :1], weight, weight, activation=torch.relu)
    assert [name for name in asked if name != "sort_slots"] == ["expert_product"] * 3


@pytest.mark.parametrize(
    ("architecture", "words"), [("sm_61", "7.0 or newer"), ("gfx906", "RDNA 2"), ("gfx1010", "RDNA 2")]
)
def test_a_gpu_that_is_too_old_gets_the_reference(card, architecture, words):
    starts = card(architecture)
    assert (choice().backend, words in choice().reason, starts) == ("reference", True, [])


def test_a_gpu_that_is_not_a_target_is_tried(card):
    card("sm_87")
    assert choice() == Choice("triton")
    starts = card("sm_990")
    assert (choice().backend, starts) == ("reference", [])
    assert "cannot compile for sm_990" in choice().reason and "upgrade torch" in choice().reason


@pytest.mark.parametrize("version", ["3.5.1", "3.9.0"])
@pytest.mark.parametrize(
    ("missing", "remedy"), [("PATH", "install gcc or clang"), ("CC", "unset CC"), ("headers", "python3-dev")]
)
def test_without_tools_for_c_the_reference_runs(card, monkeypatch, tmp_path, version, missing, remedy):
    # Triton 3.5 may start from its cache, and fail at the next kernel.
    card("sm_90", lambda: version == "3.5.1" or fail("gcc returned 1"))
    monkeypatch.setattr(triton, "__version__", version)
    for name in ("CC", "CPATH", "C_INCLUDE_PATH"):
        monkeypatch.delenv(name, raising=False)
    if missing == "headers":
        monkeypatch.setenv("CC", "sh")
        monkeypatch.setattr(sysconfig, "get_paths", lambda _: {"include": str(tmp_path)})
    else:
        monkeypatch.setenv(missing, str(tmp_path))
    assert choice().backend == "reference" and remedy in choice().reason


def test_report_and_doctor_give_the_reason_and_forcing_raises(card, monkeypatch):
    model = polykernel.kernelize(torch.nn.RMSNorm(8))
    card("sm_90", lambda: fail("device kernel image is invalid"))
    monkeypatch.setitem(
        polykernel.report.__globals__, "choose_backend", lambda _, *rest: choose_backend(GPU, *rest)
    )
    (entry,) = polykernel.report(model).replaced
    tried = doctor._try(CATALOGUE["silu"], GPU)
    for found in (entry, tried):
        assert found.backend == "reference"
        assert "kernel image is invalid" in found.reason and "install the Triton" in found.reason
    monkeypatch.setattr(backends, "forced", "triton")
    with pytest.raises(RuntimeError, match="kernel image is invalid"):
        choice()


def test_a_cache_that_cannot_be_written_has_its_own_remedy(card):
    def start():
        raise OSError(errno.EROFS, "Read-only file system", "/.triton")

    card("sm_90", start)
    assert "/.triton" in choice().reason and "TRITON_CACHE_DIR" in choice().reason


def test_a_folder_named_triton_is_not_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", ModuleType("triton"))
    monkeypatch.delitem(sys.modules, "triton.language")
    assert "cannot be imported" in backends._why_no_triton.__wrapped__()


def test_a_full_gpu_is_not_remembered(card):
    card("sm_90", lambda: fail("Triton Error [CUDA]: out of memory"))
    with pytest.raises(RuntimeError, match="out of memory"):
        choice()
    card("sm_90")
    assert choice() == Choice("triton")


def test_a_triton_without_the_devices_driver_cannot_start(monkeypatch, forgetful):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.xpu, "is_available", lambda: True)
    monkeypatch.setattr(torch.xpu, "device", nullcontext)
    absent = SimpleNamespace(get_current_target=lambda: fail("0 active drivers"))
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=absent))
    found = choose_backend(torch.device("xpu", 0), [torch.float32], "rms_norm")
    assert found.backend == "reference" and "0 active drivers" in found.reason


def test_a_real_gpu_starts_even_while_it_is_traced_or_captured(gpu, forgetful):
    with FakeTensorMode():
        assert backends.why_unavailable("triton", gpu) is None
    if gpu.type == "cuda":
        x = torch.ones(4, 8, device=gpu)
        triton_support.why_not_on.cache_clear()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            assert backends.why_unavailable("triton", gpu) is None
            y = ops.silu(x)
        graph.replay()
        torch.testing.assert_close(y, torch.nn.functional.silu(x))


def test_a_real_gpu_with_no_compiler(gpu, run_python, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    done = run_python(
        "import torch, polykernel\n"
        f"x = torch.randn(4, 8, device='{gpu}')\n"
        "model = polykernel.kernelize(torch.nn.RMSNorm(8, device=x.device))\n"
        "torch.testing.assert_close(polykernel.ops.silu(x), torch.nn.functional.silu(x))\n"
        "torch.testing.assert_close(model(x), torch.nn.functional.rms_norm(x, (8,)))\n"
        "print(polykernel.report(model).replaced[0].reason)"
    )
    assert "install gcc or clang" in done.stdout, done.stderr
