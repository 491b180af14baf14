"""GCC or Clang against the installed torch: all that the CPU needs, and the base of every other backend."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import torch

from ...errors import RepositoryError
from ...variants import OLDEST_PYTHON
from ..errors import Unbuildable
from ..package import Note
from ..project import Component, Target

TORCH = Path(torch.__file__).parent


def run(command: Sequence[str], folder: Path | None = None) -> "subprocess.CompletedProcess[str]":
    """Both of the command's streams come back as `stdout`."""
    return subprocess.run(
        command,
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )


class Toolchain:
    """Turns components into commands, and runs none that compile. Making one raises `Unbuildable`."""

    defines: tuple[str, ...] = ("CPU_KERNEL",)
    suffixes: tuple[str, ...] = (".cpp", ".cc", ".cxx", ".c++", ".c")
    """Of the files to compile. Other entries of `src` are headers."""
    torch_libraries: tuple[str, ...] = ("torch_cpu", "c10")
    driver: str | None = None
    """A library that the kernel may need, but that only a machine with the device has."""

    def __init__(self, target: Target, note: Note) -> None:
        if sys.platform != "linux":
            raise Unbuildable("polykernel compiles kernels on Linux only")
        self.note = note
        self.cxx = self.find_compiler()

    def find_compiler(self) -> list[str]:
        if named := os.environ.get("CXX", "").strip():
            first, *rest = [named] if shutil.which(named) else _words_in("CXX")
            if not (found := shutil.which(first)):
                raise Unbuildable(f"CXX is {named!r}, which is not a program")
            return [os.path.abspath(found), *rest]
        if not (found := next(filter(None, map(shutil.which, ("c++", "g++", "clang++"))), None)):
            raise Unbuildable("there is no C++ compiler; install GCC or Clang, or name one in CXX")
        return [found]

    def accepts(self, component: Component) -> bool:
        """Whether the component is part of this build. If not, a note says why."""
        return True

    def archs(self, component: Component) -> Sequence[str]:
        """The chips that the component is compiled for, as `metadata.json` spells them."""
        return ()

    def compile(self, component: Component, source: PurePosixPath, flags: Sequence[str]) -> list[str]:
        """The command without its input and output. `flags` are the build's -D and -I."""
        language = ["-x", "c"] if source.suffix == ".c" else [f"-std={cxx_standard()}"]
        own = [*_words_in("CXXFLAGS"), *component.cxx_flags]
        return [*self.cxx, *language, "-fPIC", "-fvisibility=hidden", *flags, *self.shared_flags(), *own]

    def link(self, components: Sequence[Component], objects: Sequence[str]) -> list[str]:
        """The command without its output. There is no run path, as torch has loaded these libraries."""
        openmp = ["-fopenmp"] if any("-fopenmp" in component.cxx_flags for component in components) else []
        libraries = [f"-L{TORCH / 'lib'}", *(f"-l{name}" for name in self.torch_libraries)]
        own = _words_in("LDFLAGS")
        return [*self.cxx, "-shared", "-Wl,--as-needed", *objects, *openmp, *libraries, *own]

    def system_includes(self) -> list[Path]:
        headers = TORCH / "include"
        return [headers, headers / "torch/csrc/api/include", Path(sysconfig.get_path("include"))]

    def shared_flags(self) -> list[str]:
        """Those that a device's compiler takes as well."""
        defines = (
            *self.defines,
            "NDEBUG",
            f"_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
            "Py_LIMITED_API=0x{:02x}{:02x}0000".format(*OLDEST_PYTHON),
        )
        includes = (word for folder in self.system_includes() for word in ("-isystem", str(folder)))
        return ["-O3", *(f"-D{define}" for define in defines), *includes]


def _words_in(variable: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(variable, ""))
    except ValueError as error:
        raise RepositoryError(f"{variable} cannot be split into words: {error}") from None


def cxx_standard() -> str:
    """The C++ that this torch's headers are written in."""
    config = TORCH / "share/cmake/Torch/TorchConfig.cmake"
    found = config.is_file() and re.search(r"CXX_STANDARD (\d+)", config.read_text(encoding="utf-8"))
    return f"c++{found[1] if found else 20}"
