import pytest

from polykernel import ops

from .checks import DTYPES, assert_accurate, random

pytestmark = pytest.mark.usefixtures("instruction_set")


@pytest.mark.parametrize("dtype", DTYPES)
def test_partial_vectors_and_long_rows(dtype):
    for pairs in (3, 7, 13, 16, 29, 64, 2100):
        x = random(9, 2 * pairs + 3, dtype=dtype, scale=5)
        for view in (x[:, 3:], x[:, 3:].contiguous()):
            assert_accurate(ops.clamped_swiglu, [view])
