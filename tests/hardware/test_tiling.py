"""The public planner."""

from dataclasses import replace
from math import prod

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from polykernel.hardware import Chip, plan_tiles, target

ASCEND = target("Ascend910B4", on_chip_bytes=192 * 1024)
chips = st.builds(
    replace,
    st.sampled_from([ASCEND, target("sm_90"), target("gfx942"), target("pvc")]),
    on_chip_bytes=st.integers(64, 2**16),
    max_grid=st.integers(1, 9),
)


def taken(chip, block, element_bytes, live_copies):
    row = block[-1] * element_bytes
    return prod(block[:-1]) * (row + -row % chip.row_alignment) * live_copies * chip.buffers


@given(chips, st.lists(st.integers(0, 20), min_size=1, max_size=3), st.data())
def test_blocks_are_the_largest_that_fit_and_cover_every_element_once(chip, shape, data):
    tiled = data.draw(st.lists(st.integers(0, len(shape) - 1), min_size=1, unique=True))
    sizes = data.draw(st.sampled_from([1, 2, 4])), data.draw(st.integers(1, 10))
    margin = data.draw(st.floats(0.1, 1))
    try:
        plan = plan_tiles(
            chip, shape, tiled=tiled, element_bytes=sizes[0], live_copies=sizes[1], margin=margin
        )
    except ValueError as error:
        assert "no tile" in str(error)
        assume(False)
    assert all(side & (side - 1) == 0 < side for side in plan.block)
    assert plan.on_chip_bytes == taken(chip, plan.block, *sizes) <= margin * chip.on_chip_bytes
    for axis, size in enumerate(shape):
        doubled = [side * (1 + (index == axis)) for index, side in enumerate(plan.block)]
        is_largest = axis in tiled and taken(chip, doubled, *sizes) > plan.budget_bytes
        assert plan.block[axis] >= size or is_largest
    visits = torch.zeros(shape, dtype=torch.int64)
    for tile in (tile for program in range(plan.grid) for tile in plan.tiles_of(program)):
        visits[tile] += 1
    assert (visits == 1).all() and 1 <= plan.grid <= chip.max_grid


def test_whole_dimensions_count_with_their_padding():
    assert plan_tiles(ASCEND, (1000, 96), tiled=0, live_copies=3).block == (32, 128)
    assert plan_tiles(ASCEND, (10**6, 1), tiled=0, element_bytes=2).block == (2048, 1)  # Rows of 32 bytes.


def test_more_tiles_than_programs():
    plan = plan_tiles(replace(ASCEND, programs_per_core=None), (10**6, 10**4), tiled=(0, -1))
    assert (plan.block, plan.grid, len(list(plan.tiles_of(0)))) == ((1, 16384), 65535, 16)


@pytest.mark.parametrize(
    ("shape", "options", "words"),
    [
        (
            (4, 2**15),
            {},
            "no tile fits .* take 262144 bytes, and the budget is 176947 of the 196608 from the argument",
        ),
        ((), {}, "shape must"),
        ((4, -1), {}, "shape must"),
        ((4, 2.0), {}, "shape must"),
        ((4, 4), {"tiled": 2}, "tiled must"),
        ((4, 4), {"live_copies": 0}, "live_copies must"),
        ((4, 4), {"element_bytes": 0.5}, "element_bytes must"),
        ((4, 4), {"margin": 1.5}, "margin must"),
        ((4, 4), {"margin": float("nan")}, "margin must"),
    ],
)
def test_what_cannot_be_planned_is_an_error(shape, options, words):
    with pytest.raises(ValueError, match=words):
        plan_tiles(ASCEND, shape, **{"tiled": 0, **options})


def test_a_senseless_chip_is_an_error():
    with pytest.raises(ValueError, match="cores of X1 must"):
        Chip(name="X1", vendor="x", cores=0, on_chip_bytes=1024)
