"""Starts the tests in `inner/`, and those of the activations that all backends share, on each driver."""

import pytest

from .toolchain import VERSIONS

SHARED = [f"ops/test_{name}.py" for name in ("accuracy", "activation", "extremes", "promises", "properties")]
DRIVERS = [("2025.3", "opencl"), *((version, "level-zero") for version in VERSIONS)]


@pytest.mark.parametrize(
    ("version", "driver", "way"), [(*DRIVERS[0], "eager"), *((*each, "dispatched") for each in DRIVERS)]
)
def test_the_activations_pass_every_backends_tests(run_inner, version, driver, way):
    assert run_inner(version, driver, SHARED, f"--way={way}") > 250


def test_the_activations_trace_and_compile(run_inner):
    assert run_inner(*DRIVERS[-1], ["ops/test_tracing.py"], "--way=eager") > 25


@pytest.mark.parametrize(("version", "driver"), [*DRIVERS, ("2026.0", "opencl")])
def test_the_runtime_and_the_way_to_the_kernels(run_inner, version, driver):
    marks = "not level_zero" if driver == "opencl" else "not opencl"
    slow = (version, driver) in (DRIVERS[0], DRIVERS[-1])
    files = ["on_runtime.py", "on_activations.py"]
    assert run_inner(version, driver, files, "-m", marks if slow else f"{marks} and not once") > 50


@pytest.mark.parametrize(("version", "gpu"), [("2025.3", "pvc"), ("2026.0", "pvc"), ("2026.0", "dg2")])
def test_intels_driver_accepts_every_module_and_launch(run_inner, version, gpu):
    assert run_inner(version, gpu, ["on_real_driver.py"]) == 4
