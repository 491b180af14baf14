import pytest
from cli.conftest import command  # noqa: F401

from polykernel.repos.export import export


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export é")
    export(folder)
    return folder
