"""The choice of backend, and its reasons."""

import subprocess
import sys

import pytest
import torch

import polykernel
from polykernel import ops
from polykernel.runtime import Choice, backends, choose_backend, cpu

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("device", "dtype", "reason"),
    [("cpu", torch.float64, "float64"), ("meta", torch.float32, "meta"), ("mps", torch.float16, "mps")],
)
def test_the_reference_comes_with_its_reason(device, dtype, reason):
    choice = choose_backend(torch.device(device), [torch.float32, dtype])
    assert choice.backend == "reference"
    assert reason in choice.reason


def test_without_kernels_the_reference_runs_and_forcing_them_fails(monkeypatch):
    monkeypatch.setattr(cpu, "missing", lambda: "no compiler")
    assert choose_backend(CPU, [torch.float32]) == Choice("reference", "no compiler")
    with pytest.raises(RuntimeError, match="no compiler"), polykernel.use_backend("cpu"):
        pass


def test_a_forced_backend_never_falls_back(device):
    x = torch.ones(2, device=device, dtype=torch.float64)
    with pytest.raises(RuntimeError, match=r"cannot run this call.*float64"):
        ops.silu(x)


def test_unknown_and_absent_backends():
    with pytest.raises(ValueError, match="triton, cpu, sycl, reference"), polykernel.use_backend("cuda"):
        pass
    with pytest.raises(RuntimeError, match="SYCL"), polykernel.use_backend("sycl"):
        ops.silu(torch.ones(2))


def test_use_backend_nests_and_survives_an_exception(device):
    outer, x = backends.forced, torch.ones(2, device=device, requires_grad=True)
    with pytest.raises(KeyError), polykernel.use_backend("reference"):
        assert type(ops.gelu_quick(x).grad_fn).__name__ == "MulBackward0"
        raise KeyError
    assert backends.forced == outer
    assert type(ops.gelu_quick(x).grad_fn).__name__ == "GeluQuickBackward"


def test_import_is_light():
    heavy = ["triton", "transformers", "diffusers", "torch._dynamo", "rich"]
    code = (
        "import sys, torch, polykernel; polykernel.ops.silu(torch.ones(2));"
        f"print([name for name in {heavy} if name in sys.modules], torch.cuda.is_initialized())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[] False"
