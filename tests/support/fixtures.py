"""A Hub, new processes, shared builds, Hugging Face's `kernels` as judge, and a CPU with slow GEMMs."""

import os
import sys
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from polykernel.ops import _gemm as gemm
from polykernel.ops import gemm as core
from polykernel.runtime import backends
from support.hub import LocalHub
from support.processes import Forker, Judge

JUDGES = Path(os.environ.get("POLYKERNEL_JUDGES") or Path(sys.prefix, "judges"))


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    """An empty Hub and an empty cache, for this process and those that it starts."""
    from huggingface_hub import constants

    server, home = LocalHub(), tmp_path_factory.mktemp("hub é")
    for name in ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "LOCAL_KERNELS", "HF_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    for name in ("HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_IMPLICIT_TOKEN", "HF_HUB_DISABLE_PROGRESS_BARS"):
        monkeypatch.setenv(name, "1")
        monkeypatch.setattr(constants, name, True)
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_HOME", str(home))
    monkeypatch.setenv("KERNELS_CACHE", str(home / "kernels"))
    # huggingface_hub has read the environment already.
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    server.cache = home / "kernels"
    yield server
    server.stop()


@pytest.fixture(scope="session")
def build_once(tmp_path_factory):
    """Gives a folder that `fill` has filled, in whichever of pytest's workers needed it first."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def folder_of(name, fill):
        folder, done = shared / name, shared / f"{name}.done"
        with FileLock(shared / f"{name}.lock"):
            if not done.exists():
                folder.mkdir(exist_ok=True)
                fill(folder)
                done.touch()
        return folder

    return folder_of


@pytest.fixture(scope="session")
def forker():
    started = Forker()
    yield started
    started.close()


@pytest.fixture(params=["0.16", "newest"])
def judge(request, forker, hub, monkeypatch):
    """Each release of `kernels` that `make judges` installs. It sees the Hub of the `hub` fixture."""
    folder = JUDGES / request.param
    if not (folder / "kernels").is_dir():
        report = pytest.fail if os.environ.get("POLYKERNEL_REQUIRE_JUDGES") else pytest.skip
        report(f"{folder} is missing: run `make judges`")
    # With this set, kernels 0.16 on huggingface_hub 1 makes an invalid header. Only the local Hub is told.
    monkeypatch.delenv("HF_HUB_DISABLE_TELEMETRY")
    return Judge(request.param, folder, forker)


@pytest.fixture
def any_gemm(device, monkeypatch):
    """The GEMM core serves any size. It gives the chip's tile."""
    if backends.forced != "triton" or not (tile := core.gemm_tile(device)):
        pytest.skip("needs a chip with a GEMM tile")
    for name in ("LEAST_FACTORS", "LEAST_SUMS", "LEAST_SHARE"):
        monkeypatch.setattr(core, name, 0)
    return tile


@pytest.fixture
def cpu_gemms(monkeypatch):
    """oneDNN is faster and half precision slow, at any size. It lists the shapes of oneDNN's operands."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("needs oneDNN")
    shapes, onednn = [], gemm.onednn_linear
    monkeypatch.setattr(
        gemm, "onednn_linear", lambda x, w, *more: shapes.append((x.shape, w.shape)) or onednn(x, w, *more)
    )
    monkeypatch.setattr(gemm, "onednn_is_faster", lambda: True)
    monkeypatch.setattr(gemm, "onednn_has_instructions", lambda _: False)
    monkeypatch.setattr(gemm, "TILE", 64)
    for name in ("LEAST_SIDE", "LEAST_PRODUCTS", "LEAST_WIDENED_SIDE", "LEAST_WIDENED_PRODUCTS"):
        monkeypatch.setattr(gemm, name, 1)
    return shapes
