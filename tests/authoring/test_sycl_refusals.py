"""When an XPU variant cannot be built. `make test-intel` builds some."""

import shutil
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "kernels" / "softcap-sycl"


@pytest.fixture
def example(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    return shutil.copytree(EXAMPLE, tmp_path / "example", ignore=shutil.ignore_patterns("build"))


def test_without_intels_compiler(command, example, tmp_path):
    assert command("build", example).is_refusal("cannot build xpu", "icpx", "install")
    assert command("export", tmp_path / "export", "--sycl").is_refusal("icpx", "install")
    assert not (example / "build").exists() and not (tmp_path / "export").exists()


def test_host_code(command, example):
    manifest = example / "build.toml"
    manifest.write_text(manifest.read_text().replace('.sycl"', '.sycl", "host.cpp"'))
    (example / "host.cpp").touch()
    assert command("build", example).is_refusal("host.cpp is host code")
