"""The function that becomes a module's forward. Layers of a class share one, and so one compiled graph."""

from collections.abc import Callable
from functools import lru_cache, update_wrapper
from types import FunctionType
from typing import Any

from torch import nn

from .functions import FunctionKernels
from .repository import Kernel
from .rewrite import Edit, rewritten_forward

# A kernel layer for the whole forward, kernels for the functions that it calls, or edits to its source.
Recipe = Kernel | FunctionKernels | tuple[Edit, ...]


@lru_cache(maxsize=512)
def forward_function(original: Callable[..., Any], recipe: Recipe) -> Callable[..., Any]:
    """It has the signature of `original`. Raises LookupError if edits find no source to work on."""
    if isinstance(recipe, FunctionKernels):
        function = _guarded(original, recipe.around(original))
    elif not isinstance(recipe, Kernel):
        function = _guarded(original, rewritten_forward(original, recipe))
    elif recipe.built_in:  # These make their own checks, and save a call.
        function = FunctionType(recipe.layer.forward.__code__, recipe.layer.forward.__globals__)
    else:
        function = _guarded(original, recipe.layer.forward)
    # torch.compile limits its cache by code object, so each function gets its own.
    function.__code__ = function.__code__.replace()
    update_wrapper(function, original, updated=())
    function.__name__ = "forward"  # The name under which pickle looks a method up.
    return function


def _guarded(original: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # Somebody's wrapper may hold on to this function after `restore`. And the class may have been
        # patched, or swapped for a subclass with wrappers of its own, as FSDP does.
        record = getattr(self, "_polykernel", None)
        if record is not None and record.function is forward and type(self).forward is original:
            return replacement(self, *args, **kwargs)
        return type(self).forward(self, *args, **kwargs)

    return forward
