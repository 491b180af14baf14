"""What `make test-intel` has installed, the tests' native parts, and each driver's environment."""

import fcntl
import hashlib
import os
import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

TESTS = Path(__file__).parents[1]
NATIVE = Path(__file__).with_name("native")
VERSIONS = ("2025.3", "2026.0")
SYSTEM_LIBRARIES = Path("/usr/lib/x86_64-linux-gnu")


def installed(path):
    assert path.exists(), f"{path} is missing; `make test-intel` installs it"
    return path


class Toolchain:
    def __init__(self):
        assert "POLYKERNEL_ONEAPI" in os.environ, (
            "these tests need a toolchain; run them with `make test-intel`"
        )
        self.root = installed(Path(os.environ["POLYKERNEL_ONEAPI"]).absolute())
        self.compiler = installed(self.root / VERSIONS[0] / "bin" / "icpx")
        self.loader = installed(self.root / VERSIONS[0] / "lib" / "libze_loader.so.1")
        self.cache = self.root / "cache"
        self.cache.mkdir(exist_ok=True)

    def environment(self, version="2025.3", driver="opencl"):
        """`driver` is "opencl" for the CPU device, "level-zero" for the test driver, or a GPU to simulate."""
        prefix = installed(self.root / version)
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        return (
            inherited
            | self._selection(driver)
            | {
                "PATH": f"{os.environ['PATH']}:{self.compiler.parent}",
                # Only the first version's environment has the Level Zero loader.
                "LD_LIBRARY_PATH": f"{prefix / 'lib'}:{self.loader.parent}",
                "OCL_ICD_VENDORS": str(self._only_cpu_device(prefix)),
                "PYTHONPATH": os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")])),
                "XDG_CACHE_HOME": str(self.cache),
                "OMP_NUM_THREADS": "1",
                "INTEL_TEST_VERSION": "{}{:02}00".format(*map(int, version.split("."))),
                "INTEL_TEST_QUEUES": str(self._queues(prefix)),
                "INTEL_TEST_XPU_DEVICE": str(self._xpu_device()),
            }
        )

    def _selection(self, driver):
        if driver == "opencl":
            return {"ONEAPI_DEVICE_SELECTOR": "opencl:cpu"}
        validated = {"ZE_ENABLE_VALIDATION_LAYER": "1", "ZE_ENABLE_PARAMETER_VALIDATION": "1"}
        common = {"ONEAPI_DEVICE_SELECTOR": "level_zero:*", **validated}
        if driver == "level-zero":
            # The test driver has only immediate command lists, as a Max uses by default.
            return common | {
                "ZE_ENABLE_ALT_DRIVERS": str(self._test_driver()),
                "UR_L0_USE_IMMEDIATE_COMMANDLISTS": "1",
            }
        return common | {
            "ZE_ENABLE_ALT_DRIVERS": str(installed(SYSTEM_LIBRARIES / "libze_intel_gpu.so.1")),
            "NEOReadDebugKeys": "1",
            "SetCommandStreamReceiver": "1",  # It writes its commands to a file, and executes none.
            "ProductFamilyOverride": driver,
            "HardwareInfoOverride": "2x4x8",
        }

    def _only_cpu_device(self, prefix):
        (library,) = prefix.glob("lib/**/libintelocl.so")
        folder = self.cache / f"opencl-{prefix.name}"
        folder.mkdir(exist_ok=True)
        with self._lock(folder.name):
            if not (listing := folder / "cpu.icd").exists():
                listing.write_text(f"{library}\n")
        return folder

    def _queues(self, prefix):
        return self._compile("queues", "-idirafter", prefix / "include", prefix / "lib" / "libsycl.so")

    def _xpu_device(self):
        torch = Path(find_spec("torch").origin).parent
        linked = f"-L{torch / 'lib'}", f"-Wl,-rpath,{torch / 'lib'}", "-ltorch_cpu", "-lc10"
        version = hashlib.sha256((torch / "version.py").read_bytes()).hexdigest()
        return self._compile(
            "xpu_device", "-std=c++20", f"-DTORCH={version}", f"-I{torch / 'include'}", *linked
        )

    def _test_driver(self):
        prefix = self.loader.parents[1]
        wanted = {
            name.decode() for name in re.findall(rb"ze[st]?Get\w+ProcAddrTable", self.loader.read_bytes())
        }
        source = (NATIVE / "level_zero_driver.cpp").read_text()
        defined = {f"zeGet{name}ProcAddrTable" for name in re.findall(r"^TABLE\((\w+)", source, re.MULTILINE)}
        empty = [f"-Wl,--defsym={name}=empty_table" for name in sorted(wanted - defined)]
        opencl = "-idirafter", prefix / "include", prefix / "lib" / "libOpenCL.so"
        return self._compile("level_zero_driver", "-Wl,-Bsymbolic", *empty, *opencl)

    def _compile(self, name, *flags):
        source = NATIVE / f"{name}.cpp"
        digest = hashlib.sha256(repr((source.read_bytes(), flags)).encode()).hexdigest()[:16]
        library = self.cache / f"{name}-{digest}.so"
        with self._lock(library.name):
            if not library.exists():
                command = ["g++", "-std=c++17", "-w", "-shared", "-fPIC", source, *flags, "-o", library]
                subprocess.run(command, check=True)
        return library

    def _lock(self, name):
        """pytest's workers share the cache."""
        file = (self.cache / f"{name}.lock").open("w")
        fcntl.flock(file, fcntl.LOCK_EX)
        return file
