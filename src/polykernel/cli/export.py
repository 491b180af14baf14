"""Write polykernel's own kernels as a kernel repository, for users of Hugging Face's `kernels`."""

import argparse

from ..repos.export import export
from ._built import add_folder, show
from ._options import add_output_options
from ._output import emit, reading


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_folder(parser, "where to write it")
    add_output_options(parser)


def run(options: argparse.Namespace) -> int:
    with reading():
        built = export(options.folder)
    emit(built, options, show)
    return 0
