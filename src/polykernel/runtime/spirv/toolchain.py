"""Compiling the launcher with the system's C++ compiler, and SYCL kernels with Intel's. Both are cached."""

import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from .errors import ToolchainError

HERE = Path(__file__).parent
LAUNCHER_FLAGS = ("-std=c++17", "-O2", "-shared", "-fPIC", "-fvisibility=hidden")
SYCL_FLAGS = (
    *("-fsycl", "-fsycl-device-only", "-fsycl-device-obj=spirv", "-fno-sycl-instrument-device-code"),
    *("-O2", "-fp-model=precise", "-ffp-contract=off", "-Wno-overriding-option"),
    "-fno-sycl-id-queries-fit-in-int",
    "-fno-sycl-dead-args-optimization",  # It would drop the parameters that a kernel does not read.
    *("-mllvm", "-disable-vector-combine"),  # Older drivers abort on what it makes of a work-item's index.
)
NO_ICPX = (
    "Intel's SYCL compiler, icpx, is not on the PATH; install oneAPI's DPC++ compiler, "
    "or conda-forge's dpcpp_impl_linux-64"
)


def loaded_runtime() -> Path:
    """The libsycl that made this process's queues."""
    if sys.platform != "linux":
        raise ToolchainError("the SPIR-V launcher needs Linux")
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    found = sorted(set(re.findall(r" (/.*/libsycl\.so[.\d-]*)$", maps, re.MULTILINE)))
    if not found:
        raise ToolchainError("no SYCL runtime is loaded; install an XPU build of torch, which brings one")
    if len(found) > 1:
        raise ToolchainError(
            f"several SYCL runtimes are loaded ({', '.join(found)}); uninstall all but torch's"
        )
    return Path(found[0])


def launcher_name(runtime: Path) -> str:
    """A library built against one major version of libsycl crashes with another."""
    return "launcher-sycl{}.so".format("".join(runtime.name.split(".")[2:3]))


def launcher_for(runtime: Path) -> Path:
    """The one that was shipped in this folder, or else one that is built here, once."""
    if (shipped := HERE / launcher_name(runtime)).is_file():
        return shipped
    if not (HERE / "launcher.cpp").is_file():
        raise ToolchainError(f"this copy of the package has no launcher for {runtime.name}")
    sources, stat = [HERE / "launcher.cpp", *sorted(HERE.glob("*.h"))], runtime.stat()
    facts = [runtime, stat.st_size, stat.st_mtime_ns, *platform.libc_ver(), *LAUNCHER_FLAGS]
    return _cached(launcher_name(runtime), sources, facts, lambda output: compile_launcher(runtime, output))


def spirv_for(source: Path) -> Path:
    """The .spv that was shipped beside a SYCL source, or else one that is compiled here, once."""
    if (shipped := source.with_suffix(".spv")).is_file():
        return shipped
    if not source.is_file():
        raise ToolchainError("this copy of the package is without their source")
    return _cached(shipped.name, [source], SYCL_FLAGS, lambda output: compile_sycl(source, output))


def compile_launcher(runtime: Path, output: Path) -> None:
    """The headers are those beside `runtime`, as in oneAPI's own layout, its wheels and conda."""
    compiler = shlex.split(os.environ.get("CXX", "")) or [shutil.which("g++") or "c++"]
    include = runtime.parents[1] / "include"
    if not shutil.which(compiler[0]):
        raise ToolchainError(f"the SPIR-V launcher needs {compiler[0]} (on Debian: `apt install g++`)")
    if not (include / "sycl" / "sycl.hpp").is_file():
        raise ToolchainError(f"the headers of {runtime} are not in {include}; install intel-sycl-rt with pip")
    # -I comes before another oneAPI's headers, which its setvars.sh puts in CPATH, and its icpx has built in.
    headers: list[str | Path] = ["-I", include, "-idirafter", include / "sycl"]
    command = [*compiler, *LAUNCHER_FLAGS, *headers, HERE / "launcher.cpp", runtime, "-o", output]
    try:
        _run(command, "the SPIR-V launcher")
    except ToolchainError as error:
        if re.search(r"ze_api\.h'?:? (No such file|file not found)", str(error)):
            remedy = "(on Debian: `apt install libze-dev`)"
            raise ToolchainError(f"the SPIR-V launcher needs Level Zero's headers {remedy}") from None
        raise


def compile_sycl(source: Path, output: Path, flags: Sequence[str] = ()) -> None:
    """The free-function kernels of one source file, as one SPIR-V module."""
    if not (icpx := shutil.which("icpx")):
        raise ToolchainError(NO_ICPX)
    _run([icpx, *SYCL_FLAGS, *flags, "-x", "c++", source.absolute(), "-o", output], source.name)


def _run(command: Sequence[str | Path], what: str) -> None:
    environment = os.environ | {"LC_ALL": "C"}
    try:
        run = subprocess.run(command, capture_output=True, env=environment, check=False)
    except OSError as error:
        raise ToolchainError(f"{command[0]} cannot be started: {error.strerror}") from None
    if run.returncode:
        said = (run.stdout + run.stderr).decode(errors="replace").strip()
        raise ToolchainError(f"{what} does not compile with {command[0]}:\n{said}")


def _cached(
    name: str, sources: Iterable[Path], facts: Iterable[object], make: Callable[[Path], None]
) -> Path:
    digest = hashlib.sha256(repr([*facts, *(source.read_bytes() for source in sources)]).encode())
    root = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "polykernel").absolute()
    path = root / f"{digest.hexdigest()[:16]}-{name}"
    try:
        if not path.is_file():
            root.mkdir(parents=True, exist_ok=True)
            # Other processes see a whole file or none.
            with tempfile.TemporaryDirectory(dir=root) as scratch:
                make(Path(scratch, name))
                os.replace(Path(scratch, name), path)
    except OSError as error:
        raise ToolchainError(f"{root} cannot be written ({error.strerror}); set XDG_CACHE_HOME") from None
    return path
