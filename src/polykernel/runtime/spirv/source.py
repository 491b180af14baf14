"""SYCL kernels that are compiled when they are first wanted."""

from functools import cached_property
from pathlib import Path

from .errors import SpirvError, ToolchainError
from .library import library
from .module import Kernel, Module
from .toolchain import spirv_for


class SyclSource:
    def __init__(self, path: Path) -> None:
        self.path = path

    def missing(self) -> str | None:
        """Why its kernels cannot be launched, with the remedy; None if they can."""
        return self._built if isinstance(self._built, str) else None

    def kernel(self, name: str) -> Kernel:
        if isinstance(self._built, str):
            raise ToolchainError(self._built)
        return self._built.kernel(name)

    @cached_property
    def _built(self) -> Module | str:
        """The module, or all that is wrong, so that one round of installing mends it."""
        problems = []
        try:
            module = Module(spirv_for(self.path))
        except (ToolchainError, SpirvError) as error:
            problems.append(str(error))
        try:
            library()
        except ToolchainError as error:
            problems.append(str(error))
        return f"the SYCL kernels are not built: {'. And '.join(problems)}" if problems else module
