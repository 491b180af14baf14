"""The function that becomes a module's forward. Layers of a class share one, and so one compiled graph."""

from collections.abc import Callable
from functools import lru_cache, update_wrapper
from types import FunctionType
from typing import Any

from .calls import count_call, definition_of, guarded_method, method_for
from .functions import FunctionKernels
from .repository import Kernel
from .rewrite import Fusion, Wrapper, rewritten_forward

# A kernel layer for the whole forward, kernels for the functions that it calls, or edits to its source.
Recipe = Kernel | FunctionKernels | tuple[Fusion | Wrapper, ...]


def forward_function(original: Callable[..., Any], recipe: Recipe) -> Callable[..., Any]:
    """It has the signature of `original`. Raises LookupError if edits find no source to work on."""
    return _forward_function(original, recipe, tuple(id(lookup[-1]) for lookup in definition_of(original)))


@lru_cache(maxsize=512)
def _forward_function(original: Callable[..., Any], recipe: Recipe, version: object) -> Callable[..., Any]:
    if isinstance(recipe, FunctionKernels):
        function = guarded_method(original, recipe.around(original))
    elif not isinstance(recipe, Kernel):
        function = guarded_method(original, rewritten_forward(original, recipe))
    elif recipe.built_in:  # These make their own checks.
        function = method_for(FunctionType(recipe.layer.forward.__code__, recipe.layer.forward.__globals__))
    else:
        function = guarded_method(original, _counted(recipe.layer.forward))
    for each in (function._polykernel_body, function):  # torch.compile limits its cache by code object.
        each.__code__ = each.__code__.replace()
    update_wrapper(function, original, updated=())
    function.__name__ = "forward"  # The name under which pickle looks a method up.
    return function  # type: ignore[no-any-return]


def _counted(replacement: Callable[..., Any]) -> Callable[..., Any]:
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        count_call(self, self._polykernel.outcomes[0].kind)
        return replacement(self, *args, **kwargs)

    return forward
