"""XPU variants from `polykernel build` and `polykernel export`."""

import json
import shutil
import subprocess
import sys

import pytest

from support.fixtures import JUDGES

from .toolchain import TESTS, installed

EXAMPLE = TESTS.parent / "examples" / "kernels" / "softcap-sycl"
MAIN = "import sys; from polykernel.cli import main; sys.exit(main(sys.argv[1:]))"
# With no compiler of any kind, and nothing cached.
BARE = "import os; from pathlib import Path; os.environ.update(PATH='', XDG_CACHE_HOME=os.devnull)\n"
LOADERS = {
    "polykernel": "from polykernel import get_local_kernel\n",
    "kernels": "sys.modules['polykernel'] = None; sys.path.insert(0, sys.argv[2])\n"
    "from kernels import get_local_kernel\n",
}
SOFTCAP = """
kernel = get_local_kernel(Path(sys.argv[1]))
for dtype in (torch.float32, torch.float16):
    x = (40 * torch.randn(7, 301)).to("xpu", dtype).T.requires_grad_()
    found, expected = kernel.softcap(x, 30.0), (30 * torch.tanh(x.float() / 30)).to(dtype)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (found, expected)))
print(Path(kernel.__file__).parent.name)
"""
ACTIVATION = """
kernel = get_local_kernel(Path(sys.argv[1]))
x, out = torch.randn(3, 74).to("xpu", torch.bfloat16), torch.empty(3, 37, dtype=torch.bfloat16, device="xpu")
kernel.silu_and_mul(out, x)
torch.testing.assert_close(out, torch.nn.functional.silu(x[:, :37]) * x[:, 37:])
print(Path(kernel.__file__).parent.name, kernel.runtime.choose_backend(x.device, [x.dtype], "silu").backend)
"""


@pytest.fixture
def polykernel(toolchain):
    """The command line: with a CPU build of torch, or with an XPU build for some version of oneAPI."""

    def run(*arguments, xpu_build=None):
        code = f"from intel import xpu; {MAIN}" if xpu_build else MAIN
        environment = toolchain.environment(xpu_build or "2025.3")
        command = [sys.executable, "-c", code, *arguments, "--json"]
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)

    return run


@pytest.fixture
def example(tmp_path):
    return shutil.copytree(EXAMPLE, tmp_path / "my kernél", ignore=shutil.ignore_patterns("build"))


def portable_variant(done):
    assert done.returncode == 0, done.stderr
    (written,) = [variant for variant in json.loads(done.stdout)["variants"] if variant["abi"]]
    abi = written["abi"]
    assert ("GLIBC" in abi["needs"], abi["python"], abi["faults"]) == (True, "abi3 3.9", [])
    return written["variant"]


def test_build_makes_a_variant_for_each_oneapi_and_each_process_loads_its_own(
    polykernel, example, run_on_xpu
):
    old, new = (
        portable_variant(polykernel("build", example, "--portable", xpu_build=v)) for v in (None, "2026.0")
    )
    assert (old, new) == tuple(f"torch-stable-abi29-xpu{v}-x86_64-linux" for v in (20253, 20260))
    assert run_on_xpu("2025.3", "opencl", BARE + LOADERS["polykernel"] + SOFTCAP, example) == old
    for release in ("0.16", "newest"):
        code = BARE + LOADERS["kernels"] + SOFTCAP
        assert run_on_xpu("2026.0", "level-zero", code, example, installed(JUDGES / release)) == new


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("KERNEL broken(float* out) { *out = undeclared; }", "undeclared"),
        (
            "struct Pair { int a, b; }; KERNEL paired(Pair pair, int* out) { *out = pair.b; }",
            "parameter 0 of paired",
        ),
    ],
)
def test_a_kernel_that_cannot_be_compiled_or_launched_fails_the_build(polykernel, example, source, words):
    with (example / "softcap" / "softcap.sycl").open("a") as file:
        file.write(source)
    done = polykernel("build", example)
    assert (done.returncode, words in done.stderr, (example / "build").exists()) == (1, True, False)


def test_export_adds_the_sycl_activations_and_another_oneapi_gets_the_source(
    polykernel, tmp_path, run_on_xpu
):
    variant = portable_variant(polykernel("export", tmp_path / "export", "--sycl", xpu_build="2026.0"))
    code, arguments = (
        BARE + LOADERS["kernels"] + ACTIVATION,
        (tmp_path / "export", installed(JUDGES / "newest")),
    )
    assert run_on_xpu("2026.0", "level-zero", code, *arguments) == f"{variant} sycl"
    # That process has no Triton either.
    assert run_on_xpu("2025.3", "opencl", code, *arguments) == "torch-xpu reference"
