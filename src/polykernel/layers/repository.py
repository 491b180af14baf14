"""Repositories, and the kernel layers that they load."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

from torch import nn

from .device import Target
from .published import PublishedLayer

_FLAGS = {"has_backward", "can_torch_compile"}


class Repository(Protocol):
    """Any hashable object that can produce a kernel layer."""

    def __hash__(self) -> int: ...

    def load(self) -> type: ...


@dataclass(frozen=True)
class BuiltIn:
    """The repository of one of polykernel's own layers, or of a rule that rewrites part of a forward."""

    layer: type

    def load(self) -> type:
        return self.layer


@dataclass(frozen=True)
class Kernel:
    repository: Repository
    layer: Any
    target: Target | None = None  # Where the layer depends on it.

    @property
    def built_in(self) -> bool:
        return isinstance(self.repository, BuiltIn)

    def __str__(self) -> str:
        described = type(self.repository).__str__ is not object.__str__
        return str(self.repository) if described else f"kernel layer {self.layer.__name__}"

    def require_signature(self, host: Callable[..., Any], *, method: bool) -> None:
        """`host` is the forward (a `method`) or the plain function that the layer is to stand in for."""
        ours, theirs = _parameter_kinds(self.layer.forward)[1:], _parameter_kinds(host)[method:]
        if ours != theirs:
            difference = "number" if len(ours) != len(theirs) else "kind"
            raise TypeError(
                f"the forward signature of {self} does not match {host.__qualname__}: "
                f"different {difference} of arguments"
            )


def load_kernel(repository: Repository, target: Target | None = None) -> Kernel:
    if not isinstance(repository, PublishedLayer):
        return _load_once(repository)
    # Asked anew each time, as it may have been rebuilt. The same build gives the same layer.
    kernel = Kernel(repository, repository.load(target), target)
    _require_stateless(kernel)
    return kernel


@cache
def _load_once(repository: Repository) -> Kernel:
    kernel = Kernel(repository, repository.load())
    if not kernel.built_in:
        _require_stateless(kernel)
    return kernel


def _require_stateless(kernel: Kernel) -> None:
    """Only `forward` is taken from a kernel layer, so anything else in it would be lost."""
    layer = kernel.layer
    if not isinstance(layer, type) or not issubclass(layer, nn.Module):
        raise TypeError(f"{kernel.repository!r} must load a subclass of nn.Module; got {layer!r}")
    if layer.__init__ is not nn.Module.__init__:
        raise TypeError(f"{kernel} must not override nn.Module's constructor")
    allowed = {*dir(nn.Module), *_FLAGS}
    if extra := [name for name in dir(layer) if name not in allowed and not name.startswith("__")]:
        raise TypeError(f"{kernel} must not contain additional members; it has {', '.join(extra)}")


def _parameter_kinds(function: Callable[..., Any]) -> list[Any]:
    # The innermost function, since a decorator may advertise parameters that only it takes.
    return [parameter.kind for parameter in inspect.signature(inspect.unwrap(function)).parameters.values()]
