"""The export's XPU variant that has the SYCL activations."""

from pathlib import Path

from ...ops.activation.sycl import SOURCE
from ..build.abi import NO_CHECKER, has_checker
from ..build.errors import BuildFailed, Unbuildable
from ..build.package import Files, Note
from ..build.sycl import OLDEST_TORCH, OneApi, compile_kernels
from ..build.variant import Written
from ..errors import RepositoryError
from ..metadata import Metadata


def write_with_sycl(scratch: Path, files: Files, metadata: Metadata, note: Note) -> Written:
    """The module and the launcher go where the runtime looks before it compiles anything."""
    try:
        oneapi = OneApi(note)
        files = {**files, "ops/activation/kernels.spv": compile_kernels(SOURCE.path, scratch)}
    except (Unbuildable, BuildFailed) as error:
        raise RepositoryError(f"cannot build the SYCL kernels: {error}") from None
    if not has_checker():
        note(NO_CHECKER)
    return oneapi.write(scratch, files, metadata, "runtime/spirv", OLDEST_TORCH)
