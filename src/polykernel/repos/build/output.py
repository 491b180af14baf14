"""Putting finished variants into `build/`: all of them, or none."""

import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path


def install(variants: Sequence[Path], build: Path) -> None:
    """Move the folders `variants` into `build`, in place of those of the same names."""
    build.mkdir(parents=True, exist_ok=True)
    # Only within one file system is a rename sure, so everything slow comes before the first one.
    staging = Path(tempfile.mkdtemp(prefix=".staging-", dir=build))
    moves: list[tuple[Path, Path]] = []
    try:
        for variant in variants:
            shutil.copytree(variant, staging / variant.name)
        for variant in variants:
            place = build / variant.name
            for move in (place, staging / f"{variant.name}.old"), (staging / variant.name, place):
                if os.path.lexists(move[0]):
                    moves.append(move)
                    os.rename(*move)
    except BaseException:
        for source, destination in reversed(moves):
            if not os.path.lexists(source):
                os.rename(destination, source)
        # Not in a `finally`: if the way back fails too, the staging folder holds the previous build.
        shutil.rmtree(staging, ignore_errors=True)
        raise
    shutil.rmtree(staging, ignore_errors=True)
