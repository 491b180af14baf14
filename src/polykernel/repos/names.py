"""Names that become paths or URLs: repositories, revisions and files. None may lead out of its folder."""

import re
from dataclasses import dataclass

from .documents import Node
from .errors import RepositoryError

COMMIT = "[0-9a-f]{40}|[0-9a-f]{64}"
_PART = r"\w(?:[\w.-]{0,94}\w)?"
_REPO_ID = rf"(?!.*(?:--|\.\.)){_PART}/{_PART}"
_A_REPO_ID = "a repository such as 'kernels-community/activation'"
_A_REVISION = "a branch, a tag or a commit"
_A_VERSION = "a whole number such as 1, which names the branch v1"


@dataclass(frozen=True)
class Dependency:
    """A repository on the Hub at a version, at a revision, or with neither at `main`."""

    repo_id: str
    version: int | None = None
    revision: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.repo_id, str):
            raise TypeError(f"repo_id must be a string; got {type(self.repo_id).__name__}")
        if not is_repo_id(self.repo_id):
            raise RepositoryError(f"repo_id must be {_A_REPO_ID}; got {self.repo_id!r}")
        if self.version is not None and self.revision is not None:
            raise RepositoryError("give either a version or a revision, not both")
        if self.version is not None and not _is_version(self.version):
            raise RepositoryError(f"version must be {_A_VERSION}; got {self.version!r}. A tag is a revision")
        if self.revision is not None and not _is_revision(self.revision):
            raise RepositoryError(f"revision must be {_A_REVISION}; got {self.revision!r}")

    @property
    def ref(self) -> str:
        return (self.revision or "main") if self.version is None else f"v{self.version}"

    def __str__(self) -> str:
        return f"{self.repo_id}@{self.ref}"

    def to_json(self) -> dict[str, object]:
        pin = {"revision": self.ref} if self.version is None else {"version": self.version}
        return {"repo-id": self.repo_id, **pin}


def read_dependency(node: Node) -> Dependency:
    repo_id, revision = read_repo_id(node["repo-id"]), node["revision"]
    if revision.value is None:
        return Dependency(repo_id, version=read_version(node["version"]))
    if node["version"].value is not None:
        node.refuse("must have either a version or a revision, not both")
    if not _is_revision(revision.value):
        revision.expected(_A_REVISION)
    return Dependency(repo_id, revision=revision.value)


def read_repo_id(node: Node) -> str:
    return node.matching(_REPO_ID, _A_REPO_ID)


def read_version(node: Node) -> int:
    if not _is_version(node.value):
        node.expected(_A_VERSION)
    return int(node.value)


def is_repo_id(name: str) -> bool:
    return re.fullmatch(_REPO_ID, name, re.ASCII) is not None


def is_commit(revision: str) -> bool:
    return re.fullmatch(COMMIT, revision) is not None


def stays_inside(path: str) -> bool:
    """Whether a relative path names something below its folder, on every operating system."""
    plain = path.isprintable() and not re.search(r"[\\:]", path)
    return plain and all(part.strip(". ") for part in path.split("/"))


def _is_version(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**31


def _is_revision(value: object) -> bool:
    return isinstance(value, str) and len(value) < 256 and stays_inside(value)
