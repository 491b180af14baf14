"""The Triton kernels in the interpreter under other vendors' plans, with more tiles than programs.

`make stand-ins` runs all of the catalogue's samples under those plans.
"""

from dataclasses import replace

import pytest
import torch

from polykernel.hardware import target
from polykernel.measure.rehearsal import planned_for
from polykernel.ops.catalogue import CATALOGUE, Maker
from polykernel.runtime import backends
from support import accuracy

CALLS = {
    "swiglu": lambda make: (make(5, 2100), make(5, 2100)),
    "silu_and_mul": lambda make: (make(5, 2 * 1100),),
    "add_rms_norm": lambda make: (make(5, 2100), make(5, 2100), make(2100)),
    "layer_norm": lambda make: (make(70, 100), make(100), make(100)),
    "rope": lambda make: (make(1, 2, 3, 16), make(1, 1, 3, 16), make(1, 3, 16), make(1, 3, 16)),
    "rms_norm_rope": lambda make: (*make(2, 1, 2, 3, 16), *make(2, 16), *make(2, 1, 3, 16)),
    "cross_entropy": lambda make: (make(3, 4200), make.integers(4200, 3)),
    "linear_cross_entropy": lambda make: (make(3, 8), make(4200, 8), make.integers(4200, 3)),
}


@pytest.fixture
def make(device):
    if backends.forced != "triton" or device.type != "cpu":
        pytest.skip("needs Triton's interpreter")
    return Maker(device, torch.bfloat16)


def check(name, args, needs=None):
    accuracy.check(CATALOGUE[name].function, CATALOGUE[name].reference, args, needs=needs)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("chip", ["gfx942", "pvc", "Ascend910B4"])
def test_a_grid_of_two(make, chip, name):
    with planned_for(replace(target(chip), max_grid=2), "cpu"):
        check(name, CALLS[name](make))


def test_more_rows_than_ascends_grid_may_have(make):
    with planned_for(target("Ascend910B4"), "cpu"):
        check("silu_and_mul", [make(70000, 2)], needs=[])


def test_a_head_that_does_not_fit_is_an_error(make):
    args = *make(2, 1, 2, 1, 256), *make(2, 256), *make(2, 1, 1, 256)
    with (
        planned_for(target("Ascend910B4", on_chip_bytes=2**14), "cpu"),
        pytest.raises(ValueError, match="head of 256"),
    ):
        check("rms_norm_rope", args)
