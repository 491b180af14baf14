import os
from unittest.mock import patch

import pytest
from setups.watch import watch


@pytest.fixture
def seen():
    with watch() as counts:
        yield counts


@pytest.fixture
def fresh_accelerator():
    """Accelerate keeps its device and precision for the whole process."""
    from accelerate.state import AcceleratorState, GradientState

    with patch.dict(os.environ):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
