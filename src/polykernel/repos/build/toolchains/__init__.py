"""The compilers of each backend. To add one, subclass `Toolchain` in a file here and list it below."""

from .cpu import Toolchain, run
from .cuda import Cuda

TOOLCHAINS: dict[str, type[Toolchain]] = {"cpu": Toolchain, "cuda": Cuda}
