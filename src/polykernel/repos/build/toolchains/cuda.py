"""nvcc for `.cu` files, and the C++ compiler with CUDA's headers for the rest."""

import os
import re
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import torch

from ...errors import RepositoryError
from ...variants import dotted, parse_version
from ..errors import Unbuildable
from ..package import Note
from ..project import A_CAPABILITY, CAPABILITY, Component, Target
from .cpu import TORCH, Toolchain, cxx_standard, run

ARCH_VARIABLE = "TORCH_CUDA_ARCH_LIST"
USUAL_ARCHS = ("7.5", "8.0", "8.6", "8.9", "9.0", "10.0", "12.0")


class Cuda(Toolchain):
    defines = ("CUDA_KERNEL", "USE_CUDA=1")
    suffixes = (*Toolchain.suffixes, ".cu")
    torch_libraries = ("torch_cuda", "c10_cuda", *Toolchain.torch_libraries)
    driver = "libcuda.so.1"

    def __init__(self, target: Target, note: Note) -> None:
        if torch.version.cuda is None:
            raise Unbuildable(f"torch {torch.__version__} is not built for CUDA")
        super().__init__(target, note)
        self.nvcc = _find_nvcc()
        self.release = parse_version(self._ask("--version").partition("release ")[2] or "0")
        # The library runs on the CUDA runtime that torch loads, whichever nvcc compiled it.
        if self.release[0] != (major := parse_version(torch.version.cuda)[0]):
            raise Unbuildable(
                f"{self.nvcc} is of CUDA {dotted(self.release)}, and torch of {torch.version.cuda}; "
                f"set CUDA_HOME to a toolkit {major}.x"
            )
        target.toolkit.require("CUDA", self.release)
        self.known = set(re.findall(r"sm_(\d+)", self._ask("--list-gpu-code")))
        # nvcc may be a link or a script, so only it knows where its toolkit is.
        settings = self._ask("--dryrun", "-E", "-x", "cu", os.devnull)
        self.includes = _folders(settings, "(?:SYSTEM_)?INCLUDES")
        self.libraries = _folders(settings, "LIBRARIES")

    def accepts(self, component: Component) -> bool:
        if component.oldest_toolkit and self.release < component.oldest_toolkit:
            self.note(f"{component.key} is left out: it needs CUDA {dotted(component.oldest_toolkit)}")
            return False
        return True

    def archs(self, component: Component) -> Sequence[str]:
        if not any(source.suffix == ".cu" for source in component.sources):
            return ()
        asked = _asked_archs()
        if component.archs:
            # A component for other chips than those asked for is still linked, and so still compiled.
            numbers = set(map(_number, asked))
            wanted = [arch for arch in component.archs if _number(arch) in numbers] or list(component.archs)
        else:
            wanted = asked or list(USUAL_ARCHS)
        archs = [arch for arch in wanted if _number(arch) in self.known]
        if not archs:
            raise Unbuildable(
                f"{component.key} is for {', '.join(wanted)}, unknown to CUDA {dotted(self.release)}"
            )
        if not component.archs and not asked:
            archs[-1] += "+PTX"  # For chips newer than the compiler.
        elif unknown := [arch for arch in wanted if arch not in archs]:
            self.note(f"{component.key} is not built for {', '.join(unknown)}, unknown to this nvcc")
        return archs

    def compile(self, component: Component, source: PurePosixPath, flags: Sequence[str]) -> list[str]:
        if source.suffix != ".cu":
            return super().compile(component, source, flags)
        host = ["-ccbin", self.cxx[0]] if "CXX" in os.environ and len(self.cxx) == 1 else []
        own = component.device_flags
        if self.release < (12, 8):  # The option is newer, and what it turns off is too.
            own = tuple(flag for flag in own if "static-global-template-stub" not in flag)
        return [
            self.nvcc,
            *host,
            f"-std={cxx_standard()}",
            "-Xcompiler=-fPIC,-fvisibility=hidden",
            "--expt-relaxed-constexpr",
            "--expt-extended-lambda",
            *(flag for arch in self.archs(component) for flag in _code_flags(arch)),
            *flags,
            *self.shared_flags(),
            *own,
        ]

    def link(self, components: Sequence[Component], objects: Sequence[str]) -> list[str]:
        # Toolkits from wheels have no libcudart.so, and no stub of the driver.
        names = (f"libcudart.so.{self.release[0]}", "libcuda.so")
        found = [name for name in names if any((folder / name).exists() for folder in self.libraries)]
        folders = (f"-L{folder}" for folder in self.libraries)
        return [*super().link(components, objects), *folders, *(f"-l:{name}" for name in found)]

    def system_includes(self) -> list[Path]:
        # torch's headers need cuSPARSE's and others, which a small toolkit lacks and torch's wheels bring.
        whole = any((folder / "cusparse.h").exists() for folder in (*self.includes, Path("/usr/include")))
        wheels = [] if whole else sorted((TORCH.parent / "nvidia").glob("*/include"))
        return [*super().system_includes(), *self.includes, *wheels]

    def _ask(self, *arguments: str) -> str:
        done = run([self.nvcc, *arguments])
        if done.returncode:
            raise Unbuildable(f"{self.nvcc} {arguments[0]} fails: {' '.join(done.stdout.split())}")
        return done.stdout


def _find_nvcc() -> str:
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if home := os.environ.get(variable):
            if not (found := shutil.which(os.path.join(home, "bin", "nvcc"))):
                raise Unbuildable(f"{variable} is {home!r}, which has no bin/nvcc")
            return os.path.abspath(found)
    if not (found := shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")):
        raise Unbuildable("there is no nvcc; install the CUDA toolkit, or name its folder in CUDA_HOME")
    return os.path.abspath(found)


def _folders(settings: str, name: str) -> list[Path]:
    lines = re.findall(rf"^#\$ {name}=(.*)$", settings, re.MULTILINE)
    words = (re.sub(r"^-(I|L|isystem)", "", word) for line in lines for word in shlex.split(line))
    return [Path(word) for word in words if os.path.isdir(word)]


def _asked_archs() -> list[str]:
    archs = re.findall(r"[^;,\s]+", os.environ.get(ARCH_VARIABLE, ""))
    for arch in archs:
        if not re.fullmatch(CAPABILITY, arch):
            raise RepositoryError(f"{ARCH_VARIABLE} has {arch!r}; each entry must be {A_CAPABILITY}")
    return archs


def _number(arch: str) -> str:
    return re.sub(r"\D", "", arch)


def _code_flags(arch: str) -> list[str]:
    name = arch.removesuffix("+PTX").replace(".", "")
    kinds = ("sm", "compute") if arch.endswith("+PTX") else ("sm",)
    return [f"-gencode=arch=compute_{name},code={kind}_{name}" for kind in kinds]
