"""The functions of Hugging Face's `kernels` that load a kernel."""

import os
from pathlib import Path
from types import ModuleType

from .digest import verify_digest
from .importer import import_build
from .metadata import read_metadata
from .resolution import VariantAccepted, VariantRejected, decide, nothing_fits
from .system import this_system


def get_local_kernel(repo_path: str | os.PathLike[str], backend: str | None = None) -> ModuleType:
    """Import the kernel in a repository's folder, in its `build` folder, or in one variant's."""
    root, system = Path(repo_path).expanduser().absolute(), this_system(backend)
    folder = root / "build" if (root / "build").is_dir() else root
    if not (folder / "metadata.json").is_file():
        decisions = decide((entry.name for entry in folder.iterdir() if entry.is_dir()), system)
        if not decisions or not isinstance(decisions[0], VariantAccepted):
            raise nothing_fits(
                root, system, (each for each in decisions if isinstance(each, VariantRejected))
            )
        folder /= str(decisions[0].variant)
    metadata = read_metadata(folder)
    if metadata.digest:
        verify_digest(folder, metadata.digest)
    return import_build(folder, metadata, None, {})
