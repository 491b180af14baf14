"""Reading JSON and TOML files, with errors that name the file and the key."""

import json
import os
import re
import reprlib
import sys
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from .errors import RepositoryError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

LARGEST_DOCUMENT = 4 * 2**20
_KINDS = {dict: "a table", list: "a list", str: "a string", int: "a whole number"}
_SHORT = reprlib.Repr()
_SHORT.maxstring = 100

Value = TypeVar("Value")


@dataclass(frozen=True)
class Node:
    """A value in a document, and where it is. An absent key's value is None."""

    value: Any
    file: str
    key: str = ""

    def __getitem__(self, name: str) -> "Node":
        table = self.optional(dict) or {}
        shown = name if re.fullmatch(r"[\w-]{1,100}", name) else _SHORT.repr(name)
        return Node(table.get(name), self.file, f"{self.key}.{shown}".lstrip("."))

    def entries(self) -> Iterator[tuple[str, "Node"]]:
        return ((name, self[name]) for name in self.optional(dict) or ())

    def elements(self) -> Iterator["Node"]:
        values = enumerate(self.optional(list) or ())
        return (Node(value, self.file, f"{self.key}[{index}]") for index, value in values)

    def required(self, kind: type[Value]) -> Value:
        if type(self.value) is not kind:
            self.expected(_KINDS[kind])
        return self.value

    def optional(self, kind: type[Value]) -> Value | None:
        return None if self.value is None else self.required(kind)

    def matching(self, pattern: str, description: str) -> str:
        if not isinstance(self.value, str) or not re.fullmatch(pattern, self.value, re.ASCII):
            self.expected(description)
        return self.value

    def expected(self, description: str) -> NoReturn:
        if self.value is None:
            self.refuse(f"is missing; it must be {description}")
        self.refuse(f"must be {description}; got {_SHORT.repr(self.value)}")

    def refuse(self, problem: str) -> NoReturn:
        raise RepositoryError(f"{self.file}: {self.key or 'its content'} {problem}")


def read_json(path: Path) -> Node:
    return _read(path, "JSON", json.loads)  # It finds the encoding itself, with or without a BOM.


def read_toml(path: Path) -> Node:
    return _read(path, "TOML", lambda data: tomllib.loads(data.decode("utf-8-sig")))


def require_small(name: object, size: int) -> None:
    if size > LARGEST_DOCUMENT:
        raise RepositoryError(f"{name}: larger than the limit of {LARGEST_DOCUMENT // 2**20} MiB")


def write_whole(path: Path, text: str) -> None:
    """A reader sees the old content or the new, even if this process is killed."""
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        draft.write_text(text, encoding="utf-8", newline="\n")
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _read(path: Path, language: str, parse: Callable[[bytes], Any]) -> Node:
    with path.open("rb") as file:
        data = file.read(LARGEST_DOCUMENT + 1)
    require_small(path, len(data))
    try:
        return Node(parse(data), str(path))
    except UnicodeDecodeError as error:
        raise RepositoryError(f"{path}: byte {error.start} is not UTF-8; save the file as UTF-8") from None
    except RecursionError:
        raise RepositoryError(f"{path}: nested too deeply") from None
    except ValueError as error:
        raise RepositoryError(f"{path}: not valid {language}: {error}") from None
