"""These tests run only under `make test-intel`. Each way to a device needs a process of its own."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from .toolchain import TESTS, Toolchain

# Backward runs on the calling thread. Autograd's device thread frees its tensors after backward has returned,
# and torch aborts if Python is exiting by then.
START = """
import sys; sys.modules["triton"] = None
from intel import xpu
import torch
torch.autograd.set_multithreading_enabled(False)
"""


@pytest.fixture(scope="session")
def toolchain():
    return Toolchain()


@pytest.fixture
def run_on_xpu(toolchain, tmp_path):
    """Runs code in a process that has a simulated XPU, and neither Triton nor Intel's compiler."""

    def run(version, driver, code, *arguments):
        environment = toolchain.environment(version, driver) | {"PATH": "/usr/bin"}
        command = [sys.executable, "-c", START + code, *arguments]
        return subprocess.check_output(command, env=environment, cwd=tmp_path, text=True).strip()

    return run


@pytest.fixture
def run_inner(toolchain, tmp_path):
    """Runs test files on a simulated XPU, and returns how many tests passed. None may fail or be skipped."""

    def run(version, driver, files, *options, **variables):
        paths = [TESTS / name if "/" in name else Path(__file__).with_name("inner") / name for name in files]
        own = "--noconftest -p intel.fixtures -p no:cacheprovider -q -rPs --tb=short --show-capture=stdout"
        done = subprocess.run(
            [
                sys.executable,
                "-m",
                "pytest",
                *own.split(),
                f"--basetemp={tmp_path / 'inner'}",
                *options,
                *paths,
            ],
            env=toolchain.environment(version, driver) | variables,
            cwd=tmp_path,
            capture_output=True,
            text=True,
            check=False,
        )
        for recording in tmp_path.glob("*.aub"):  # The simulated GPU's, of hundreds of megabytes.
            recording.unlink()
        print(re.sub(r"(?m)^_+ test_.*\n(?=[_=])", "", done.stdout), done.stderr)
        summary = done.stdout.strip().rpartition("\n")[2]
        assert (done.returncode, "skipped" in summary) == (0, False), summary
        return int(re.search(r"(\d+) passed", summary)[1])

    return run
