"""The kinds of value in a `build.toml`. An absent list reads as an empty one."""

import difflib
import posixpath
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from ..documents import Node
from ..variants import Version, parse_version
from .project import A_CAPABILITY, CAPABILITY, Bounds


def allow(table: Node, *keys: str) -> None:
    """Refuse any other key, which would otherwise be a misspelling with no effect."""
    for key, entry in table.entries():
        if key not in keys:
            close = difflib.get_close_matches(key.lower(), keys, n=1)
            hint = f"did you mean {close[0]}?" if close else f"the keys here are {', '.join(keys)}"
            entry.refuse(f"is not a known key; {hint}")


def choice(node: Node, among: Collection[str]) -> str:
    if not isinstance(node.value, str) or node.value not in among:
        node.expected(f"one of {', '.join(among)}")
    return node.value


def text(node: Node) -> str:
    return node.matching(r"[^\0]*[^\0\s][^\0]*", "a string that is not empty")


def texts(node: Node) -> tuple[str, ...]:
    return tuple(map(text, node.elements()))


def version(node: Node) -> Version | None:
    if node.value is None:
        return None
    # Unquoted, 2.10 would be the number 2.1.
    return parse_version(node.matching(r"\d{1,4}(\.\d{1,4}){0,2}", 'a version in quotes, such as "2.10"'))


def bounds(table: Node) -> Bounds:
    return Bounds(version(table["minver"]), version(table["maxver"]))


def archs(node: Node, backend: str) -> tuple[str, ...]:
    if backend != "cuda":
        return texts(node)
    return tuple(arch.matching(CAPABILITY, A_CAPABILITY) for arch in node.elements())


def path(node: Node) -> PurePosixPath:
    return PurePosixPath(posixpath.normpath(text(node).replace("\\", "/")))


def source(node: Node) -> PurePosixPath:
    found = path(node)
    if found.is_absolute() or ".." in found.parts:
        node.expected("a path inside the kernel's folder")
    if not Path(node.file).parent.joinpath(found).is_file():
        node.refuse(f"is {node.value!r}, and there is no such file")
    return found
