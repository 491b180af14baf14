"""A kernel's sources, as its `build.toml` describes them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ..names import Dependency
from ..variants import Version, dotted
from .errors import Unbuildable

MANIFEST = "build.toml"
CAPABILITY = r"\d+\.\d[af]?(\+PTX)?"
A_CAPABILITY = 'a string such as "8.0", "9.0a" or "12.0+PTX"'


@dataclass(frozen=True)
class Bounds:
    """The versions of torch, or of a toolkit, that the sources are meant for."""

    oldest: Version | None = None
    newest: Version | None = None

    def require(self, what: str, found: Version) -> None:
        if self.oldest and found < self.oldest:
            raise Unbuildable(f"it needs {what} {dotted(self.oldest)} or newer, and this is {dotted(found)}")
        if self.newest and found > self.newest:
            raise Unbuildable(f"it needs {what} {dotted(self.newest)} or older, and this is {dotted(found)}")


@dataclass(frozen=True)
class Component:
    """Sources that are compiled alike: those of `[torch]`, or of one `[kernel.<name>]`."""

    key: str
    backend: str | None
    """None for the binding, which is part of every backend's library."""
    sources: tuple[PurePosixPath, ...]
    includes: tuple[PurePosixPath, ...]
    cxx_flags: tuple[str, ...]
    device_flags: tuple[str, ...] = ()
    """`cuda-flags`, `hip-flags` or `sycl-flags`."""
    archs: tuple[str, ...] = ()
    oldest_toolkit: Version | None = None
    libraries: tuple[str, ...] = ()
    """What it `depends` on besides torch."""


@dataclass(frozen=True)
class Target:
    """What the manifest says of one backend."""

    python_depends: tuple[str, ...] = ()
    kernel_depends: tuple[Dependency, ...] = ()
    toolkit: Bounds = Bounds()
    stable_abi: Version | None = None
    archs: tuple[str, ...] = ()
    """The chips that a source-only kernel is limited to."""


@dataclass(frozen=True)
class Project:
    folder: Path
    name: str
    version: int
    license: str
    targets: Mapping[str, Target]
    """By backend."""
    suffixes: frozenset[str]
    """Which files of the Python package are shipped."""
    torch: Bounds
    components: tuple[Component, ...]
    """Empty for a source-only kernel."""

    @property
    def package(self) -> Path:
        return self.folder / "torch-ext" / self.name.replace("-", "_")
