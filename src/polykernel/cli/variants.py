"""Show which of a kernel repository's build variants fit a system, and why the others do not."""

import argparse

from rich.console import Console

from ..repos.survey import Survey, survey
from ..repos.system import described_system
from ._options import add_output_options
from ._output import emit, heading, new_table, reading, working


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("repository", metavar="REPO", help="a repository on the Hub, or a folder")
    pin = parser.add_mutually_exclusive_group()
    pin.add_argument(
        "--version", type=int, metavar="N", help="the kernel's version (default: the branch main)"
    )
    pin.add_argument("--revision", help="a branch, tag or commit")
    parser.add_argument(
        "--system",
        nargs="+",
        action="extend",
        default=[],
        metavar="FACT",
        help="how the system differs from this one, such as xpu, or cuda=12.8 torch=2.9 machine=aarch64",
    )
    add_output_options(parser)


def run(options: argparse.Namespace) -> int:
    with working(), reading():
        found = survey(
            options.repository, options.version, options.revision, described_system(options.system)
        )
    emit(found, options, _show)
    return 0 if found.chosen else 1


def _show(console: Console, found: Survey) -> None:
    heading(console, f"{found.repository} on {found.system}")
    table = new_table(["variant", "verdict"])
    for each in found.variants:
        table.add_row(each.variant, each.reason or ("chosen" if each.variant == found.chosen else "fits"))
    console.print(table)
    if not found.chosen:
        console.print("No variant fits.")
