"""The activation kernels, through Intel's offline compiler, with the launcher's own flags."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from polykernel import spirv
from polykernel.ops.activation.sycl import SOURCE
from polykernel.runtime.spirv import toolchain as launcher

from .toolchain import NATIVE, installed

FLAGS = re.search(r'"(-ze-[^"]+)"', (launcher.HERE / "level_zero.h").read_text())[1]
TARGETS = ["pvc", "acm-g10"]


def assemble(toolchain, source, target, folder, flags=FLAGS):
    """Each kernel's assembly, by name."""
    code = f"from {launcher.__name__} import *; print(spirv_for(Path(sys.argv[1])))"
    module = subprocess.check_output(
        [sys.executable, "-c", code, source], env=toolchain.environment(), text=True
    )
    folder.mkdir(exist_ok=True)
    command = "compile", "-spirv_input", "-file", module.strip(), "-device", target, "-options", flags
    dumps = {"IGC_ShaderDumpEnable": "1", "IGC_DumpToCustomDir": str(folder)}
    subprocess.run(
        [installed(Path("/usr/bin/ocloc")), *command],
        cwd=folder,
        env=dumps,
        check=True,
        stderr=subprocess.DEVNULL,
    )
    texts = [path.read_text() for path in folder.glob("*.asm")]
    found = {re.search(r"//\.kernel __sycl_kernel_(\w+)", text)[1]: text for text in texts}
    assert set(found) == set(spirv.Module(module.strip()).kernel_names)
    return found


def spills(assembly):
    """To memory. A "spill flag" is a predicate that waits in an ordinary register."""
    return bool(re.search(r"^//\.(spill size|private memory size)", assembly, re.MULTILINE))


@pytest.mark.parametrize("target", TARGETS)
def test_no_kernel_spills_and_each_has_wide_accesses_with_64_bit_addresses(toolchain, target, tmp_path):
    kernels = assemble(toolchain, SOURCE.path, target, tmp_path)
    assert len(kernels) == 27
    assert [name for name, assembly in kernels.items() if spills(assembly)] == []
    for name, assembly in kernels.items():
        assert assembly.count("load.ugm.d32x4.a64") >= 1 + ("gated" in name), name
        assert "store.ugm.d32x4.a64" in assembly, name


@pytest.mark.parametrize("target", TARGETS)
def test_a_spill_would_be_seen(toolchain, target, tmp_path):
    assert spills(assemble(toolchain, NATIVE / "crowded.sycl", target, tmp_path)["crowded"])


def test_the_flags_make_division_correctly_rounded(toolchain, tmp_path):
    precise, fast = (
        assemble(toolchain, NATIVE / "probes.sycl", "pvc", tmp_path / name, flags)["divide"]
        for name, flags in {"precise": FLAGS, "fast": "-ze-opt-level=2"}.items()
    )
    # IEEE division starts with this instruction. The other kind multiplies by a reciprocal.
    assert ("math.invm" in precise, "math.invm" in fast) == (True, False)
