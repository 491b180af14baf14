"""A build's `metadata.json`."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from .digest import ALGORITHMS, METADATA, Digest, digest_of
from .documents import Node, read_json, write_whole
from .names import Dependency, read_dependency, read_version, stays_inside

_WORD = r"\w[\w-]{0,199}"
_A_WORD = "made of letters, digits, '_' and '-'"


@dataclass(frozen=True, kw_only=True)
class Metadata:
    """Builds from before `kernels` 0.14 lack some of the first five fields, or the whole file."""

    name: str | None = None
    id: str | None = None  # Unique to one build, and the namespace of its operators.
    version: int | None = None
    license: str | None = None
    backend: str | None = None
    archs: tuple[str, ...] = ()
    python_depends: tuple[str, ...] = ()
    kernel_depends: tuple[Dependency, ...] = ()
    digest: Digest | None = None
    zipped: bool = False  # The package is in `<id>.zip`.


def read_metadata(folder: Path) -> Metadata:
    """Keys that are not known are ignored, as later builders add some."""
    if not (folder / METADATA).is_file():
        return Metadata()
    root = read_json(folder / METADATA)
    root.required(dict)
    layout, version = root["build-layout"], root["version"]
    zipped = layout.value is not None and layout.matching("files|zip", "'files' or 'zip'") == "zip"
    return Metadata(
        name=_word(root["name"]),
        id=_word(root["id"], required=zipped),
        version=None if version.value is None else read_version(version),
        license=root["license"].optional(str),
        backend=_word(root["backend"]["type"]),
        archs=tuple(arch.required(str) for arch in root["backend"]["archs"].elements()),
        python_depends=tuple(name.matching(_WORD, _A_WORD) for name in root["python-depends"].elements()),
        kernel_depends=tuple(map(read_dependency, root["kernel-depends"].elements())),
        digest=None if root["digest"].value is None else _digest(root["digest"]),
        zipped=zipped,
    )


def write_metadata(folder: Path, metadata: Metadata) -> Metadata:
    """Write it with the digest of what is now in the folder, and return that."""
    required = {key: getattr(metadata, key) for key in ("name", "id", "version", "license", "backend")}
    if missing := [key for key, value in required.items() if value is None]:
        raise ValueError(f"{METADATA} needs {', '.join(missing)}")
    digest = digest_of(folder)
    optional = {
        "kernel-depends": [dependency.to_json() for dependency in metadata.kernel_depends],
        "build-layout": metadata.zipped and "zip",
    }
    content = {
        **required,
        "backend": {"type": metadata.backend, **({"archs": metadata.archs} if metadata.archs else {})},
        "python-depends": metadata.python_depends,
        **{key: value for key, value in optional.items() if value},
        "digest": {"algorithm": digest.algorithm, "files": digest.files},
    }
    write_whole(folder / METADATA, json.dumps(content, indent=2) + "\n")
    return replace(metadata, digest=digest)


def _word(node: Node, *, required: bool = False) -> str | None:
    return node.matching(_WORD, _A_WORD) if required or node.value is not None else None


def _digest(node: Node) -> Digest:
    algorithm = node["algorithm"].matching("|".join(ALGORITHMS), " or ".join(map(repr, ALGORITHMS)))
    node["files"].required(dict)
    files = {}
    for name, entry in node["files"].entries():
        if not stays_inside(name):
            entry.refuse("is not a path inside the build's folder")
        files[name] = entry.required(str)
    return Digest(algorithm, files)
