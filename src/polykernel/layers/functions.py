"""Kernels for the marked functions that a layer calls. They are in force while that layer's forward runs."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from .repository import Kernel


class _InForce(threading.local):  # torch.compile cannot trace a ContextVar.
    def __init__(self) -> None:
        self.forwards: tuple[tuple[nn.Module, Callable[..., Any]], ...] = ()


_IN_FORCE = _InForce()


@dataclass(frozen=True)
class FunctionKernels:
    kernels: tuple[tuple[nn.Module, Kernel], ...]

    def around(self, original: Callable[..., Any]) -> Callable[..., Any]:
        forwards = tuple((function, kernel.layer.forward) for function, kernel in self.kernels)

        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            outer = _IN_FORCE.forwards
            _IN_FORCE.forwards = forwards + outer
            try:
                return original(module, *args, **kwargs)
            finally:
                _IN_FORCE.forwards = outer

        return forward


def kernel_in_force(function: nn.Module) -> Callable[..., Any] | None:
    for candidate, forward in _IN_FORCE.forwards:
        if candidate is function:
            return forward
    return None
