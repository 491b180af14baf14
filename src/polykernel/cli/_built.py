"""What `build` and `export` share."""

import argparse
import os
from pathlib import Path

from rich.console import Console

from ..repos.build import HUB_RULE, Built
from ._output import heading, new_table

_MOST_SYMBOLS = 5


def add_folder(parser: argparse.ArgumentParser, meaning: str) -> None:
    parser.add_argument("folder", type=lambda s: Path(os.path.expanduser(s)), metavar="DIR", help=meaning)


def show(console: Console, built: Built) -> None:
    heading(console, built.folder)
    table = new_table(["variant", "id", "archs", "needs"])
    lines = []
    for written in built.variants:
        needs = []
        if abi := written.abi:
            needs = [*(f"{library} {version}" for library, version in abi.needs.items()), abi.python]
            symbols = ", ".join(abi.faults[:_MOST_SYMBOLS]) + ", ..." * (len(abi.faults) > _MOST_SYMBOLS)
            verdict = f"breaks the Hub's rule, {HUB_RULE}, with {symbols}" if symbols else f"meets {HUB_RULE}"
            lines.append(f"{written.variant} {verdict}")
        table.add_row(written.variant, written.id, " ".join(written.archs) or "-", ", ".join(needs) or "-")
    console.print(table)
    lines += [f"Skipped {backend}: {reason}" for backend, reason in built.skipped.items()]
    if built.kept:
        lines.append(f"Kept from earlier builds: {', '.join(built.kept)}")
    for line in lines + [f"Note: {note}" for note in built.notes]:
        console.print(line, soft_wrap=True)
