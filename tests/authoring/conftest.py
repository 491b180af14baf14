import pytest
from cli.conftest import command  # noqa: F401

from polykernel.repos.export import export


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export é")
    export(folder)
    return folder


@pytest.fixture
def judge(judge, monkeypatch):
    # With this set, kernels 0.16 on huggingface_hub 1 makes an invalid header. Only the local Hub is told.
    monkeypatch.delenv("HF_HUB_DISABLE_TELEMETRY", raising=False)
    return judge
