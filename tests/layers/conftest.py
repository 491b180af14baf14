from collections import Counter

import pytest

from support.counting import counting


@pytest.fixture
def calls():
    """How often each operator has been called."""
    with counting(Counter()) as counts:
        yield counts
