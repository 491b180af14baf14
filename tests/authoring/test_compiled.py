"""Building C++ and CUDA. Only the example includes torch's headers, which take long to compile."""

import json
import os
import platform
import re
import shutil
import sys
from pathlib import PurePosixPath

import pytest
import torch
from authoring.projects import COMPILED, VERIFY, contents, example, project

import polykernel
from polykernel.repos.build import build, library
from polykernel.repos.build.abi import has_checker
from polykernel.repos.build.errors import Unbuildable
from polykernel.repos.build.project import Bounds, Component, Target
from polykernel.repos.build.toolchains import Cuda
from polykernel.repos.metadata import read_metadata

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("c++"), reason="needs Linux and a C++ compiler"
)
needs_checker = pytest.mark.skipif(not has_checker(), reason="needs kernel-abi-check")
TORCH = "".join(torch.__version__.split(".")[:2])
PLATFORM = f"{platform.machine()}-linux"


def check_softcap(kernel, device):
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        x = (4 * torch.randn(1001, 40, device=device, dtype=dtype)).T.requires_grad_()
        expected, found = (3 * torch.tanh(x.double() / 3)).to(dtype), kernel.softcap(x, 3.0)
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(*(torch.autograd.grad(y, x, x) for y in (found, expected)))
    assert kernel.softcap(x[:0], 3.0).shape == (0, 1001)
    with pytest.raises(TypeError, match="fp32"):
        kernel.softcap(x.double(), 3.0)


@pytest.fixture(scope="session")
def softcap(build_once):
    parent = build_once("softcap", lambda folder: build(example("softcap-compiled", folder), ["cpu"]))
    (variant,) = parent.glob("*/build/*")
    return variant


def test_the_example_on_the_cpu(softcap):
    assert softcap.name == f"torch{TORCH}-cxx11-cpu-{PLATFORM}"
    kernel = polykernel.get_local_kernel(softcap.parents[1], "cpu")
    check_softcap(kernel, "cpu")
    assert str(kernel.ops.softcap) == f"{read_metadata(softcap).id}.softcap"


def test_kernels_loads_it_beside_polykernel(judge, hub, softcap):
    hub.publish("kernels-community/softcap", folder := softcap.parents[1])
    code = """
import polykernel, runpy, torch
theirs = kernels.get_kernel("kernels-community/softcap", version=1, backend="cpu")
ours = polykernel.get_local_kernel(folder, "cpu")
second_copy = runpy.run_path(f"{variant}/_ops.py")["ops"]
result = [each.softcap(torch.tensor(1e3), 3.0).item() for each in (theirs, ours, second_copy)], verify(folder)
"""
    assert judge.run(VERIFY + code, folder=folder, variant=softcap) == [[3, 3, 3], [softcap.name]]


def test_the_example_with_cuda(monkeypatch, tmp_path):
    try:
        Cuda(Target(), print)
    except Unbuildable as reason:
        pytest.skip(str(reason))
    if torch.cuda.is_available():
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", f"{torch.cuda.get_device_capability()[0]}.0")
    (written,) = build(folder := example("softcap-compiled", tmp_path), ["cuda"]).variants
    assert written.variant == f"torch{TORCH}-cxx11-cu{torch.version.cuda.replace('.', '')}-{PLATFORM}"
    assert read_metadata(folder / "build" / written.variant).archs == written.archs != ()
    kernel = polykernel.get_local_kernel(folder, "cuda")
    if not torch.cuda.is_available():
        pytest.skip("it builds and loads, and running it needs a GPU")
    check_softcap(kernel, "cuda")
    # A capture fails, or records nothing, if the launch is not on the current stream.
    x = torch.zeros(8, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = kernel.softcap(x, 3.0)
    x.fill_(1e3), graph.replay()
    assert y.tolist() == [3.0] * 8


@pytest.fixture
def tiny(monkeypatch, tmp_path):
    """Writes a kernel of one file. Its trial load does without torch, which it does not use."""
    monkeypatch.setattr(library, "_TRIAL", library._TRIAL.replace(" torch,", ""))
    monkeypatch.setattr(torch.version, "cuda", None)

    def write(code="", manifest=COMPILED, **files):
        return project(tmp_path / "a b é$x", manifest, {"mine.cpp": code, **files})

    return write


@pytest.mark.parametrize(
    ("code", "flags", "words"),
    [
        ("\nint f() { return nope; }", "", ["mine.cpp does not compile", "mine.cpp:2", "nope"]),
        ('__attribute__((visibility("hidden"))) int gone(); int x = gone();', "", ["does not link", "gone"]),
        ("int gone(); int x = gone();", "", ["does not load", "gone"]),
        ("#include <cutlass/cutlass.h>", ', "cutlass_3_8"', ["does not fetch cutlass_3_8", "CPATH"]),
    ],
)
def test_a_failed_build_leaves_the_previous_one(command, tiny, code, flags, words):
    build(folder := tiny())
    before = contents(folder / "build")
    outcome = command("build", tiny(code, COMPILED.replace('["torch"', f'["torch"{flags}')))
    assert (outcome.status, contents(folder / "build")) == (1, before)
    assert all(word in outcome.err for word in words), outcome


def test_the_namespace_follows_all_that_is_compiled(tiny):
    code = '#include "unlisted.h"'
    changes = [("", ""), ("", ""), ("int a;", ""), ("int a;", 'cxx-flags = ["-O1"]')]
    ids = [
        build(tiny(code, COMPILED + flags, **{"unlisted.h": header})).variants[0].id
        for header, flags in changes
    ]
    assert ids[0] == ids[1]
    assert len(set(ids)) == 3


def test_flags_folders_and_the_stable_abi_reach_the_compiler(tiny):
    code = """
#include <it.h>
static_assert(CPU_KERNEL && IT == 1 && sizeof(TEXT) == sizeof("a $b; c"));
static_assert(TORCH_TARGET_VERSION == 0x0209000000000000);
"""
    manifest = COMPILED.replace("src = []", 'stable-abi = { cpu = "2.9" }')
    manifest += """include = ["my headers"]\ncxx-flags = ['-DTEXT="a $b; c"']"""
    (written,) = build(tiny(code, manifest, **{"my headers/it.h": "#define IT 1"})).variants
    assert written.variant == f"torch-stable-abi29-cpu-{PLATFORM}"


def test_a_backend_that_cannot_be_built_here(command, monkeypatch, tiny):
    outcome = command(
        "build", folder := tiny(manifest=COMPILED.replace('"cuda"]', '"cuda", "metal"]')), "--json"
    )
    skipped = json.loads(outcome.out)["skipped"]
    assert (outcome.status, list(skipped)) == (3, ["cuda", "metal"])
    assert "not built for CUDA" in skipped["cuda"]
    assert command("build", folder, "--backend", "cpu", "--backend", "cuda").is_refusal("cannot build cuda")
    assert command("build", tiny(manifest=COMPILED.replace("src = []", 'maxver = "2.1"'))).is_refusal(
        "2.1 or older"
    )
    monkeypatch.setenv("CXXFLAGS", "-DA='")
    assert command("build", tiny()).is_refusal("CXXFLAGS", "quotation")
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert command("build", tiny()).is_refusal("CXX", "no-such-compiler")


@needs_checker
@pytest.mark.skipif(tuple(map(int, re.findall(r"\d+", platform.libc_ver()[1]))) < (2, 30), reason="old glibc")
@pytest.mark.parametrize("link_flags", ["", "-s"], ids=["with symbols", "stripped"])
def test_the_abi_report(command, tiny, monkeypatch, link_flags):
    monkeypatch.setenv("LDFLAGS", link_flags)
    shared = "#include <memory>\nstd::shared_ptr<int> a = std::make_shared<int>(), b = a;"
    folder = tiny(shared)
    assert "meets manylinux_2_28" in command("build", folder, "--portable").out
    before = contents(folder / "build")
    tiny("""
extern "C" int gettid(), PyRun_SimpleString(const char*);
__attribute__((visibility("default"))) int f() { return gettid() + PyRun_SimpleString(""); }
""")
    outcome = command("build", folder, "--portable")
    assert (outcome.status, contents(folder / "build")) == (1, before)
    assert "gettid@GLIBC_2.30" in outcome.err
    abi = build(folder).variants[0].abi
    assert (abi.needs["GLIBC"], abi.python) == ("2.30", "not abi3")
    assert abi.faults == ["PyRun_SimpleString", "gettid@GLIBC_2.30"]


@pytest.fixture
def nvcc_12_6(monkeypatch, tmp_path):
    """A toolkit that answers questions, for what is decided before any compiling."""
    (nvcc := tmp_path / "cu da/bin/nvcc").parent.mkdir(parents=True)
    answers = f'release 12.6, V12.6.85\nsm_75 sm_80 sm_90\n#$ INCLUDES="-I{nvcc.parent}"'
    nvcc.write_text(f"#!/bin/sh\necho '{answers}'\n")
    nvcc.chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", os.fspath(nvcc.parents[1]))
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    return nvcc


@pytest.mark.parametrize(
    ("listed", "asked", "codes"),
    [
        ((), "", "sm_75 sm_80 sm_90 compute_90"),
        ((), "8.0+PTX;9.0a", "sm_80 compute_80 sm_90a"),
        (("8.0", "9.0a", "12.0"), "", "sm_80 sm_90a"),
        (("8.0", "9.0a"), "9.0", "sm_90a"),
        (("9.0a",), "8.0", "sm_90a"),
    ],
)
def test_the_choice_of_capabilities(monkeypatch, nvcc_12_6, listed, asked, codes):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", asked)
    component = Component("kernel.a", "cuda", (source := PurePosixPath("a.cu"),), (), (), archs=listed)
    words = Cuda(Target(), print).compile(component, source, [])
    assert [word.partition(",code=")[2] for word in words if "gencode" in word] == codes.split()
    assert str(nvcc_12_6.parent) in words


def test_a_toolkit_that_does_not_fit(monkeypatch, nvcc_12_6):
    with pytest.raises(Unbuildable, match=r"needs CUDA 12\.8 or newer, and this is 12\.6"):
        Cuda(Target(toolkit=Bounds((12, 8))), print)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with pytest.raises(Unbuildable, match=r"CUDA 12\.6, and torch of 13\.0"):
        Cuda(Target(), print)
