"""Writing one variant's folder, under an id that follows from all that is in it."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path

from ..metadata import Metadata, write_metadata
from .abi import Abi
from .package import Files

# `kernels` 0.16 looks for Ascend's source-only variant under another name than later releases do.
_ALIASES = {"cann": ("npu",)}


@dataclass(frozen=True)
class Written:
    backend: str
    variant: str
    id: str
    archs: tuple[str, ...] = ()
    abi: Abi | None = None
    """None for a source-only variant, and where the checker is missing."""


def identity(metadata: Metadata, files: Files, *more: str) -> str:
    content = hashlib.sha256(ascii((metadata, sorted(files.items()), more)).encode())
    return f"_{metadata.name}_{metadata.backend}_{content.hexdigest()[:12]}".replace("-", "_")


def write_variant(folder: Path, files: Files, metadata: Metadata) -> Written:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    write_metadata(folder, metadata)
    return Written(str(metadata.backend), folder.name, str(metadata.id), metadata.archs)


def write_source_only(parent: Path, files: Files, metadata: Metadata) -> list[Written]:
    metadata, backend = replace(metadata, id=identity(metadata, files)), str(metadata.backend)
    names = (backend, *_ALIASES.get(backend, ()))
    return [write_variant(parent / f"torch-{name}", files, metadata) for name in names]
