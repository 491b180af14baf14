"""The Python half of a variant: the author's package, and the `_ops.py` that names its operators."""

import ast
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from ..digest import METADATA
from ..errors import RepositoryError
from ..names import stays_inside
from .errors import BuildFailed
from .project import Project

Files = dict[str, bytes]
"""Contents by path within a variant."""
Note = Callable[[str], None]
OPS_MODULE = "_ops.py"

_PREFIX = '''

def add_op_namespace_prefix(op_name: str) -> str:
    """The name under which to register an operator with torch.library."""
    return f"{_NAMESPACE}::{op_name}"
'''
_SOURCE_ONLY = r'''"""The operator namespace of this build. Written by `polykernel build`."""

import re

import torch

# A loader gives each build's package a name of its own, so two builds never share operators.
_NAMESPACE = re.sub(r"\W", "_", __name__.rpartition(".")[0])
ops = getattr(torch.ops, _NAMESPACE)
'''
_COMPILED = '''"""The operator namespace of this build. Written by `polykernel build`."""

from pathlib import Path

import torch

_NAMESPACE = {namespace!r}
ops = getattr(torch.ops, _NAMESPACE)

# A second copy of the library, from another folder, would register again and so abort the process.
if "__library__" not in vars(ops):
    _library = str(Path(__file__).with_name({library!r}))
    torch.ops.load_library(_library)
    ops.__library__ = _library
'''


def source_only_ops() -> bytes:
    return (_SOURCE_ONLY + _PREFIX).encode()


def compiled_ops(namespace: str, library: str) -> bytes:
    return (_COMPILED.format(namespace=namespace, library=library) + _PREFIX).encode()


def read_package(project: Project, note: Note) -> Files:
    files, left_out = {}, []
    for path in walk(project.package):
        name, shown = path.relative_to(project.package).as_posix(), path.relative_to(project.folder)
        if path.suffix not in project.suffixes:
            left_out.append(name)
        elif name == OPS_MODULE:
            note(f"{shown} is not used: the build writes its own")
        elif name == METADATA:
            raise RepositoryError(f"{path}: the build writes a file of this name, so rename it")
        elif not stays_inside(name):
            raise RepositoryError(f"{str(path)!r} is not a file name on every system, so rename it")
        else:
            files[name] = path.read_bytes()
            if path.suffix == ".py":
                _check_module(files[name], shown, project.package.name, note)
    if left_out:
        more = f" and {len(left_out) - 3} more" if len(left_out) > 3 else ""
        note(f"left out, as pyext does not list their suffix: {', '.join(left_out[:3])}{more}")
    return files


def walk(root: Path, skip: Callable[[Path], bool] = lambda _: False) -> Iterator[Path]:
    """The files under `root` in a fixed order, through links, without hidden ones and bytecode."""
    yield from _walk(root, skip, ())


def _walk(folder: Path, skip: Callable[[Path], bool], above: tuple[str, ...]) -> Iterator[Path]:
    if (real := os.path.realpath(folder)) in above:
        return
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name == "__pycache__" or skip(path):
            continue
        if path.is_dir():
            yield from _walk(path, skip, (*above, real))
        else:
            yield path


def _check_module(source: bytes, shown: Path, package: str, note: Note) -> None:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError) as error:
        line = getattr(error, "lineno", None) or 1
        raise BuildFailed(f"{shown}:{line}: {getattr(error, 'msg', error)}") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            modules = [node.module or ""]
        else:
            continue
        if any(module.partition(".")[0] == package for module in modules):
            note(f"{shown}:{node.lineno} imports {package} by name, which fails once loaded: use `from .`")
