"""Printing: results on stdout as tables or JSON, everything else on stderr."""

import argparse
import io
import json
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import fields
from pathlib import Path
from time import perf_counter
from typing import Any, TypeVar

from rich import box
from rich.console import Console
from rich.table import Table

from ..measure.errors import MeasureError
from ..measure.system import System
from ..measure.timing import Progress
from ..repos.errors import RepositoryError

Found = TypeVar("Found")
PIPE_WIDTH = 160
INCOMPLETE = 3  # The exit status when nothing failed, but something was not checked.


@contextmanager
def working() -> Iterator[Progress]:
    """Progress goes to stderr, and so does whatever a library prints meanwhile.

    The lines are plain because an animation would need a thread, which would disturb the timing.
    """
    start = perf_counter()
    with redirect_stdout(sys.stderr):
        yield lambda message: print(f"[{perf_counter() - start:4.0f}s] {message}", flush=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MeasureError(f"cannot write {str(path)!r}: {error.strerror}") from None


@contextmanager
def reading() -> Iterator[None]:
    """For work on a kernel repository, whose errors each name their cause."""
    try:
        yield
    except (RepositoryError, OSError, ImportError) as error:
        raise MeasureError(str(error)) from None


def emit(found: Found, options: argparse.Namespace, show: Callable[[Console, Found], None]) -> None:
    text = _as_json(found)
    if options.json:
        print(text)
    else:
        # Names and reasons come from users: nothing in them is markup, and any character may turn up.
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        width = None if sys.stdout.isatty() else PIPE_WIDTH
        show(Console(markup=False, emoji=False, highlight=False, width=width), found)
    if options.output:
        with writing(options.output):
            options.output.write_text(text + "\n", encoding="utf-8")


def new_table(left: Sequence[str], right: Sequence[str] = ()) -> Table:
    """Columns of text, then columns of numbers. A narrow terminal folds cells and never cuts them."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for header in left:
        table.add_column(header, overflow="fold")
    for header in right:
        table.add_column(header, overflow="fold", justify="right")
    return table


def heading(console: Console, text: str) -> None:
    console.print()
    console.print(text, style="bold")


def describe(system: System) -> str:
    details = [f"{system.device_name} ({system.device})"]
    if system.device == "cpu":
        details += [f"threads: {system.threads}", system.instruction_set or "no C++ kernels"]
    return ", ".join([*details, f"torch {system.versions['torch']}"])


def figure(value: float | None) -> str:
    """At least three significant digits, with no exponent."""
    if value is None:
        return "-"
    return f"{value:.{max(0, 2 - math.floor(math.log10(value))) if value > 0 else 0}f}"


def kibibytes(count: int | None) -> str:
    return "-" if count is None else f"{count / 2**10:.4g}"


def mebibytes(count: int | None) -> str:
    return figure(None if count is None else count / 2**20)


def _as_json(found: Any) -> str:
    """JSON has no NaN or infinity, so those become null."""
    lax = json.dumps(found, default=lambda value: {f.name: getattr(value, f.name) for f in fields(value)})
    return json.dumps(json.loads(lax, parse_constant=lambda _: None), indent=2)
