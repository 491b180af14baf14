"""Kernels' sources for the tests to build."""

import shutil
from pathlib import Path

from support.repositories import write

ROOT = Path(__file__).parents[2]
GENERAL = """\
[general]
name = "my-kernel"
version = 1
edition = 5
license = "MIT"
backends = ["cpu", "cuda"]
"""
SOURCE_ONLY = GENERAL + "\n[torch-noarch]\n"
COMPILED = f"""{GENERAL}
[torch]
src = []

[kernel.mine]
backend = "cpu"
depends = ["torch"]
src = ["mine.cpp"]
"""
PACKAGE = "torch-ext/my_kernel"
# For a judge: each release's own check of a variant's digest.
VERIFY = """
import pathlib, kernels
if kernels.__version__.startswith("0.16"):
    from kernels_data import Digest, Metadata
else:
    from kernels._rust import Digest, Metadata

def verify(repository):
    variants = sorted(pathlib.Path(repository, "build").iterdir())
    for variant in variants:
        digest = Metadata.read_from_file(variant / "metadata.json").digest
        digest.validate(Digest.hash_variant(digest.algorithm, variant))
    return [variant.name for variant in variants]
"""


def project(folder, manifest=SOURCE_ONLY, files=None):
    files = {"build.toml": manifest, f"{PACKAGE}/__init__.py": "", "mine.cpp": "", **(files or {})}
    return write(
        folder, {name: data.encode() if isinstance(data, str) else data for name, data in files.items()}
    )


def example(name, parent):
    source = ROOT / "examples/kernels" / name
    return shutil.copytree(source, parent / "my kernel é", ignore=shutil.ignore_patterns("build"))


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}
