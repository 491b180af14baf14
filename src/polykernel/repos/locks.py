"""`kernels.lock`, which pins each of a project's kernels to a commit. Both of its formats are read."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from .cache import Listing
from .caller import calling_frame
from .documents import Node, read_json, write_whole
from .errors import DigestError, RepositoryError
from .local import PathLike, as_path
from .names import COMMIT, Dependency, read_dependency, read_repo_id

LOCK_FILE = "kernels.lock"


@dataclass(frozen=True)
class Lock:
    dependency: Dependency
    commit: str
    # By variant. Only the format of `kernels` 0.16 has them.
    hashes: tuple[tuple[str, str], ...] | None = None


@dataclass(frozen=True)
class LockFile:
    path: Path = field(compare=False)
    locks: tuple[Lock, ...]

    def first_for(self, repo_id: str) -> Lock:
        Dependency(repo_id)
        return self._first((lock for lock in self.locks if lock.dependency.repo_id == repo_id), repo_id)

    def lock_for(self, wanted: Dependency) -> Lock:
        return self._first((lock for lock in self.locks if lock.dependency == wanted), wanted)

    def verify(self, lock: Lock, variant: str, listing: Listing) -> None:
        if lock.hashes is None:
            return
        state = hashlib.sha256()
        for name, content in sorted((name.encode(), content) for name, content in listing.items()):
            state.update(name + bytes.fromhex(content))
        expected, found = dict(lock.hashes).get(variant, "no hash"), f"sha256-{state.hexdigest()}"
        if found != expected:
            raise DigestError(
                f"{self.path} has {expected} for {variant} of {lock.dependency}, whose files have {found}"
            )

    def _first(self, locks: Iterator[Lock], wanted: object) -> Lock:
        lock = next(locks, None)
        if lock is None:
            raise RepositoryError(
                f"{wanted} is not locked in {self.path}; list your kernels under [tool.kernels.dependencies] "
                "in pyproject.toml, and run `polykernel lock`"
            )
        return lock


def read_locks(lockfile: PathLike | None) -> LockFile:
    """With None, the file of the project that the calling code belongs to."""
    path = _callers_lock_file() if lockfile is None else as_path(lockfile, "lockfile")
    path = path / LOCK_FILE if path.is_dir() else path
    if not path.exists():
        raise FileNotFoundError(f"there is no lock file {str(path)!r}; `polykernel lock` writes one")
    root = read_json(path)
    root.required(list)
    locks: dict[Dependency, Lock] = {}
    for entry in root.elements():
        lock = _read_lock(entry)
        if locks.setdefault(lock.dependency, lock) != lock:
            entry.refuse(f"locks {lock.dependency} again, to another commit")
    return LockFile(path, tuple(locks.values()))


def write_locks(path: Path, locks: Iterable[Lock]) -> None:
    entries = [{"dependency": lock.dependency.to_json(), "lock": {"commit": lock.commit}} for lock in locks]
    write_whole(path, json.dumps(entries, indent=2) + "\n")


def _read_lock(entry: Node) -> Lock:
    entry.required(dict)
    if entry["repo_id"].value is None and entry["sha"].value is None:
        return Lock(read_dependency(entry["dependency"]), _read_commit(entry["lock"]["commit"]))
    repo_id, commit = read_repo_id(entry["repo_id"]), _read_commit(entry["sha"])
    entry["variants"].required(dict)
    hashes = tuple(
        (name, variant["hash"].matching("sha256-[0-9a-f]{64}", "'sha256-' and 64 hexadecimal digits"))
        for name, variant in entry["variants"].entries()
    )
    return Lock(Dependency(repo_id, revision=commit), commit, hashes)


def _read_commit(node: Node) -> str:
    return node.matching(f"(?i:{COMMIT})", "a whole commit hash").lower()


def _callers_lock_file() -> Path:
    scope = calling_frame()[0].f_globals
    start = Path(scope["__file__"]).resolve().parent if scope.get("__file__") else Path.cwd()
    for folder in (start, *start.parents):
        if folder.name in ("site-packages", "dist-packages"):
            break
        if (folder / LOCK_FILE).is_file():
            return folder / LOCK_FILE
        if (folder / "pyproject.toml").is_file():
            break
    # With `kernels` installed, setuptools copies the file into a package's metadata.
    for name in metadata.packages_distributions().get(scope.get("__name__", "").partition(".")[0], ()):
        for file in metadata.files(name) or ():
            if file.name == LOCK_FILE and file.parent.suffix in (".dist-info", ".egg-info"):
                return Path(file.locate())
    raise FileNotFoundError(
        f"the project at {start} has no {LOCK_FILE}; run `polykernel lock` there, or pass lockfile"
    )
