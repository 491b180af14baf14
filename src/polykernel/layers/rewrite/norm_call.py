"""A call of a function that is an RMS norm with no weight: `norm(x)`."""

from collections.abc import Callable
from dataclasses import dataclass
from inspect import isfunction
from typing import Any

from ...recognize import Norm, Unrecognized
from ..built_in import is_still, run_rms_norm, why_own_code
from ..calls import count_fallback
from .fusion import Finding, Fusion, Scope
from .graph import Node
from .patch import Patch

KIND = "rms_norm"
# A function that names none of these is not traced.
_SIGNS = frozenset({"rms_norm", "rsqrt", "sqrt", "mean"})


@dataclass(frozen=True)
class NormCall(Fusion):
    ops = ("call",)

    function: Callable[..., Any]
    norm: Norm

    @classmethod
    def match(cls, node: Node, scope: Scope) -> Finding | None:
        function = scope.resolve(node.callee) if node.is_unary_call else None
        if not isfunction(function) or _SIGNS.isdisjoint(function.__code__.co_names):
            return None
        found = scope.recognizer.norm(function, _options(node))
        if not isinstance(found, Unrecognized):
            return Finding(KIND, cls(node, function, found))
        name = function.__name__  # It only decides whether to report a refusal.
        return Finding(KIND, reason=f"{name}: {found.reason}") if "rms" in name.lower() else None

    def rewrite(self, patch: Patch) -> None:
        function, norm, options = self.function, self.norm, _options(self.node)

        def normalise(module: Any, callee: Any, x: Any) -> Any:
            output: Any = why_own_code(norm, x)
            if not output and not is_still(callee, function, norm):
                output = "its norm function has changed since kernelize"
            if not isinstance(output := output or run_rms_norm(module, norm, (x,), None), str):
                return output
            count_fallback(module, KIND, output)
            return callee(x, **options)

        patch.replace(self.node, f"{patch.name(normalise)}(MODULE, CALLEE, ARG0)")


def _options(call: Node) -> dict[str, Any]:
    return {name: each.value for name, each in call.keywords.items()}
