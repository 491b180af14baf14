"""Fixtures that run a test once for each backend present."""

import gc
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

GPU = torch.accelerator.current_accelerator(check_available=True)
if GPU is not None and GPU.type == "mps":
    GPU = None
if GPU is None:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when a kernel is defined.

os.environ.setdefault("HF_HUB_OFFLINE", "1")  # Importing bitsandbytes may ask the Hub for a kernel.

import polykernel  # noqa: E402
from polykernel.runtime import why_unavailable  # noqa: E402

pytest_plugins = ["support.fixtures", "support.graphs", "support.selection"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(max(1, torch.get_num_threads() // int(os.environ["PYTEST_XDIST_WORKER_COUNT"])))

NATIVE = {"cpp": ("cpu", torch.device("cpu"))}
if GPU is not None:
    NATIVE[GPU.type] = ("triton", torch.device(GPU.type, 0))
TARGETS = NATIVE if GPU is not None else {**NATIVE, "interpreter": ("triton", torch.device("cpu"))}


# They compile, or start processes.
SLOW = (
    "authoring/test_compiled.py",
    "layers/test_compile.py",
    "repos/test_judges.py",
    "test_trl.py::test_a_run_agrees",
    "::test_without_any_private_name",
    "::test_without_it_the_logits_are_computed",
    "::test_the_interpreter_rounds_to_bfloat16",
    "::test_a_broken_package_is_named",
)
SLOW_IF_INTERPRETED = (
    "layers/test_",
    "ops/test_promises.py",
    "::test_norm_widths",
    "::test_random_mlps",
    "::test_rows_far_apart",
    "::test_a_constant_row_centres_to_zero",
    "torch.float32]",
    "::test_any_subset_of_inputs",
    "::test_a_grid_of_two",
    "torch.float16]",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        given = item.callspec.params if hasattr(item, "callspec") else {}
        is_long = given.get("device") == "interpreter" and any(x in item.nodeid for x in SLOW_IF_INTERPRETED)
        if is_long or given.get("instruction_set") == "neon" or any(x in item.nodeid for x in SLOW):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # Otherwise each full collection walks all that torch and transformers have imported.


def pytest_sessionfinish():
    gc.unfreeze()


def _on_target(name):
    backend, device = TARGETS[name]
    if reason := why_unavailable(backend, device):
        # CI sets this, so that a backend cannot go untested unnoticed.
        (pytest.fail if os.environ.get("POLYKERNEL_REQUIRE_BACKENDS") else pytest.skip)(reason)
    if name == "interpreter":
        from polykernel._compat.interpreter import repair_interpreter

        repair_interpreter()
    torch.manual_seed(0)
    with polykernel.use_backend(backend):
        yield device


@pytest.fixture(params=TARGETS)
def device(request):
    """The device of each backend present, with that backend forced."""
    yield from _on_target(request.param)


@pytest.fixture(params=NATIVE)
def native_device(request):
    """As `device`, without Triton's slow interpreter."""
    yield from _on_target(request.param)


@pytest.fixture
def gpu():
    """A real GPU, with Triton forced."""
    if GPU is None:
        pytest.skip("needs a GPU")
    yield from _on_target(GPU.type)


@pytest.fixture
def run_python():
    """Runs code in a process of its own."""
    return lambda code: subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=False
    )
