"""The module that does a tensor's work. `cpu` and `triton` have the same functions."""

from functools import cache
from importlib import import_module
from typing import Any

from torch import Tensor

from ...runtime import backends


def backend_of(tensor: Tensor) -> Any:
    return _module(backends.kernel_backend(tensor.device))


@cache
def _module(backend: str) -> Any:
    return import_module(f".{backend}", __package__)
