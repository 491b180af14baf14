"""The state of autograd."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch

from . import private, probe
from .modes import in_compiled_autograd

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_UNKNOWN_HOOKS = (lambda tensor: tensor, lambda tensor: tensor)


def _hooks_if_any(ignore_is_tracing: bool) -> Any:
    if torch.compiler.is_compiling():
        return None
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("in use"):
            return None
    except RuntimeError:
        return _UNKNOWN_HOOKS


# `(ignore_is_tracing) -> (pack, unpack)` of the innermost `saved_tensors_hooks`, or None.
# The public way tells that there are hooks, but not whose.
saved_tensors_hooks: Callable[[bool], Any] = private(
    "torch._C._autograd:_top_saved_tensors_default_hooks", _hooks_if_any
)


def not_compiled(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """For a part of backward that keeps state or differentiates, and so must escape compiled autograd.

    The outputs of a compiled graph do not depend on each other, so `autograd.grad` would find no gradient.
    Unlike `disable_dynamo`, it does not make an eager backward import the compiler.
    """

    @wraps(function)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        chosen = torch.compiler.disable(function) if in_compiled_autograd() else function
        return chosen(*args, **kwargs)

    return call


def fast_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its support for torch.func, for a caller who has ruled that out."""
    direct: Any = super(torch.autograd.Function, function)
    return direct.apply if probe("torch._C:_FunctionBase.apply", lambda: direct.apply) else function.apply  # type: ignore[no-any-return]


def _accepts_hooks() -> bool:
    try:
        with torch.autograd.graph.saved_tensors_hooks(*_UNKNOWN_HOOKS):
            return True
    except RuntimeError:
        return False


may_hook_saved_tensors = private("torch._C._autograd:_saved_tensors_hooks_is_enabled", _accepts_hooks)
