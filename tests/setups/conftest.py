import pytest
from setups.watch import watch


@pytest.fixture
def seen():
    with watch() as counts:
        yield counts
