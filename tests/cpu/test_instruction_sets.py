import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from polykernel.runtime import cpu

from .emulator import FLAGS, KERNEL_SOURCES, write_kernel_list

on_x86_linux = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="x86 Linux"
)


@pytest.fixture
def reload(monkeypatch):
    """A monkeypatch whose changes the loader will notice, and afterwards forget."""
    previous = cpu.instruction_set()
    cpu.kernels.cache_clear()
    cpu.missing.cache_clear()
    yield monkeypatch
    monkeypatch.undo()
    cpu.kernels.cache_clear()
    cpu.missing.cache_clear()
    cpu.kernels().select(previous)


def test_the_fastest_is_the_default(reload):
    reload.delenv("POLYKERNEL_CPU_ISA", raising=False)
    assert cpu.instruction_set() == cpu.instruction_sets()[0]


@pytest.mark.parametrize("name", cpu.instruction_sets())
def test_each_can_be_forced(reload, name):
    reload.setenv("POLYKERNEL_CPU_ISA", name)
    assert cpu.instruction_set() == name


def test_forcing_what_cannot_run_is_an_error(reload):
    lacking = "avx2" if "neon" in cpu.instruction_sets() else "neon"
    for name, problem in [("sse9", "is not an instruction set"), (lacking, "is not available on this CPU")]:
        reload.setenv("POLYKERNEL_CPU_ISA", name)
        with pytest.raises(ValueError, match=f"POLYKERNEL_CPU_ISA={name} {problem}.*portable"):
            cpu.instruction_set()


def test_a_missing_extension_names_the_remedy(reload):
    reload.setitem(sys.modules, f"{cpu.__name__}._kernels", None)
    assert "install GCC or Clang" in cpu.missing()
    assert cpu.instruction_sets() == ()
    with pytest.raises(RuntimeError, match="were not built"):
        cpu.kernels()


@on_x86_linux
def test_detection_agrees_with_the_system():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {
        "avx512": {"avx512f", "avx512bw", "avx512dq"},
        "avx2": {"avx2", "fma", "f16c"},
        "portable": set(),
    }
    assert cpu.instruction_sets() == tuple(name for name, needed in needs.items() if needed <= flags)


@on_x86_linux
@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
@pytest.mark.slow
def test_no_function_is_shared_between_instruction_sets(tmp_path):
    """The linker would keep one copy of such a function, and might run AVX code on a CPU without it."""
    # Without optimisation, every inline function that is called gets a symbol.
    options = ["-O0", "-mavx2", "-mfma", "-mf16c", "-DPOLYKERNEL_ISA=avx2", "-r", "-o", tmp_path / "all.o"]
    subprocess.run(["g++", *FLAGS, write_kernel_list(tmp_path), *options, *KERNEL_SOURCES], check=True)
    listing = subprocess.check_output(["nm", "-gC", "--defined-only", tmp_path / "all.o"], text=True)
    functions = [line for line in listing.splitlines() if line.split()[1] in "TW"]
    assert functions
    assert [line for line in functions if "polykernel::avx2::" not in line] == []
