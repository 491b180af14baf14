"""A group norm and the SiLU that alone reads it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from inspect import isbuiltin, isfunction
from typing import Any

from torch import nn

from ...ops.grouped_norm.reference import is_channels_last
from ...recognize import Activation
from ..built_in import fusable_formula, is_still, run_group_norm
from ..calls import count_call, is_dense
from .effects import between
from .fusion import Finding, Fusion, Scope
from .graph import Node, Path, other_use, paths_to
from .operations import METADATA
from .patch import Patch
from .pending import Step, force, parts_of

KIND = "group_norm"
_NOTE = "fused with the SiLU after it"


@dataclass(frozen=True)
class GroupNormSilu(Fusion):
    ops = ("call", "silu")

    norms: tuple[Node, ...]  # One in each branch that ends with a norm.
    function: tuple[Callable[..., Any], Activation] | None  # Unless the activation is a submodule.
    readers: tuple[str, ...] | None  # The submodules that get the result. None if other code does.

    @classmethod
    def match(cls, node: Node, scope: Scope) -> Finding | None:
        if not node.is_unary_call or node.keywords:
            return None
        paths = [path for path in paths_to(node.args[0]) if scope.child_of_kind(path[0], KIND)]
        callee: Any = scope.resolve(node.callee) if paths else None
        is_function = isfunction(callee) or isbuiltin(callee)
        found: Any = scope.recognizer.activation(callee, {}) if is_function else None
        found = scope.formulas[callee] if paths and scope.child_of_kind(node, "activation") else found
        if not isinstance(found, Activation) or found.operator != "silu":
            return None
        norms = tuple(dict.fromkeys(path[0] for path in paths if not _obstacle(scope, path, node)))
        child = scope.attribute((norms or paths[0])[0].callee)
        if not norms:
            return Finding(None, reason=_obstacle(scope, paths[0], node), child=child, note=_NOTE)
        fusion = cls(node, norms, (callee, found) if is_function else None, _readers(scope, node))
        return Finding(None, fusion, child=child, note=_NOTE)

    @property
    def claims(self) -> Collection[Node]:
        return [self.node, *self.norms]

    def rewrite(self, patch: Patch) -> None:
        (function, formula), readers = self.function or (None, None), self.readers

        def activate(module: Any, callee: Any, value: Any) -> Any:
            if parts := parts_of(value, KIND):
                (x, norm), found = parts, formula or fusable_formula(callee, "activation")
                is_silu = is_still(callee, function, formula) if formula else type(found) is not str
                if is_silu and found.operator == "silu" and is_dense(x) and x.dtype in found.dtypes:
                    is_free = is_channels_last(x) and _convert_anyway(module, readers)
                    output = run_group_norm(value.callee, norm, (x,), None, "silu", is_free)
                    if not isinstance(output, str):
                        if not formula:
                            count_call(callee, "activation", x)
                        return output
            return callee(force(value))

        for norm in self.norms:
            Step(norm, KIND).defer(patch)
        patch.replace(self.node, f"{patch.name(activate)}(MODULE, CALLEE, ARG0)")


def _obstacle(scope: Scope, path: Path, node: Node) -> str:
    norm = path[0]
    if other := other_use(path, node):
        return "the SiLU may not run" if other is node else f"its result is also needed by {other}"
    if path[-1].arms != node.arms:
        return "the SiLU may not run"
    taken = {arm.syntax: arm for arm in norm.arms}
    elsewhere = [
        each for each in scope.graph.nodes if any(taken.get(a.syntax, a) is not a for a in each.arms)
    ]
    crossing = between(scope, norm.index + 1, node, elsewhere)
    return crossing.reason or (f"self.{crossing.layers[0]} comes in between" if crossing.layers else "")


def _readers(scope: Scope, node: Node) -> tuple[str, ...] | None:
    names, values = [], [node]
    for user in (user for value in values for user in value.uses()):
        if user.op in METADATA or (user.op == "contiguous" and len(user.arguments) == 1):
            continue
        if not (user.is_unary_call and (name := scope.attribute(user.callee))):
            return None
        names.append(name)
        if isinstance(scope.resolve(user.callee), nn.Dropout) and user not in values:
            values.append(user)
    return tuple(names)


def _convert_anyway(module: Any, readers: tuple[str, ...] | None) -> bool:
    """Whether only convolutions with channels-last weights read the result. They would convert it."""
    layer: Any
    for layer in (getattr(module, name, None) for name in readers or ()):
        is_idle = layer is None or (type(layer) is nn.Dropout and not (layer.training and layer.p))
        if not is_idle and not (type(layer) in (nn.Conv2d, nn.Conv3d) and is_channels_last(layer.weight)):
            return False
    return readers is not None
