"""A call of one of the functions through which transformers' hybrid models convolve and scan."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..._compat.modules import has_hooks
from ...recognize.formulas import Refusal
from ...recognize.routes import guard_of
from ..calls import as_attribute, count_call, count_fallback, definition_of, is_dense, replayed
from ..marks import function_behind
from ..recurrent import (
    CONV,
    CURRENT,
    HOOKS,
    LINEAR_ATTENTION,
    Unseparated,
    is_other_recurrence,
    why_not_confirmed,
)
from .fusion import Finding, Fusion, Scope
from .graph import Node
from .patch import Patch

_CHANGED = "its function has been patched since kernelize, or has a hook"
_INPUT = "its input was not a plain, dense tensor"


@dataclass(frozen=True)
class RecurrenceCall(Fusion):
    ops = ("call",)

    callee: Any

    @classmethod
    def match(cls, node: Node, scope: Scope) -> Finding | None:
        function = function_behind(callee := scope.resolve(node.callee))
        if is_other_recurrence(function):
            kind = CONV if "conv" in function.__name__ else LINEAR_ATTENTION
            return Finding(kind, reason=f"there is no kernel for {function.__name__}")
        if not inspect.isfunction(function) or (hook := HOOKS.get(function.__name__)) is None:
            return None
        reason = why_not_confirmed(function, hook)
        return Finding(hook.kind, reason=reason) if reason else Finding(hook.kind, cls(node, callee))

    def rewrite(self, patch: Patch) -> None:
        patch.replace_syntax(self.node.syntax.func, f"{patch.name(_switch(self.callee))}(MODULE, ORIGINAL)")


def calls_a_hook(function: Any) -> bool:
    """Whether it is one of the helpers round them, which `kernels` may have made a module of."""
    return inspect.isfunction(function) and not HOOKS.keys().isdisjoint(function.__code__.co_names)


def is_unwatched(callee: Any) -> bool:
    """Whether calling a function, or the module that stands for one, would only run that function."""
    return not isinstance(callee, nn.Module) or not (has_hooks(callee) or "forward" in callee.__dict__)


def _switch(known: Any) -> Callable[..., Any]:
    function = function_behind(known)
    (kind, stand_in, _), definition = (
        HOOKS[function.__name__],
        as_attribute(guard_of(definition_of(function))),
    )

    def run(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        documents = CURRENT.of_mixer
        try:
            if not all(is_dense(each) for each in (*args, *kwargs.values()) if isinstance(each, Tensor)):
                raise Refusal(_INPUT)
            result = stand_in(*args, **kwargs)
        except Refusal as refusal:
            count_fallback(module, kind, "compiled" if is_dynamo_compiling() else str(refusal))
            if documents is not None:
                raise Unseparated from None
            return known(*args, **kwargs)
        if documents is not None:
            documents.kinds.add(kind)
        count_call(module, kind)
        return result

    def switch(module: nn.Module, callee: Any) -> Any:
        """What to call in place of `callee`."""
        if replayed(module, kind, callee is known and is_unwatched(callee) and definition.holds):
            return partial(run, module)
        count_fallback(module, kind, _CHANGED)
        return callee

    return switch
