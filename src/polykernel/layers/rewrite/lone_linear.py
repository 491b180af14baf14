"""A call of a linear layer that no fusion has served. On the CPU, its GEMMs may have a faster way."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from ..._compat.modules import own_parameters
from ..linears import call_layer
from .fusion import Finding, Fusion, Scope
from .graph import Node
from .patch import Patch

_BESIDE = ("gated_mlp", "rope", "attention", "activation")


@dataclass(frozen=True)
class LoneLinear(Fusion):
    ops = ("call",)

    @classmethod
    def match(cls, node: Node, scope: Scope) -> Finding | None:
        if not scope.linear(node) or node.args[0].op == "starred":
            return None
        weight: Any = own_parameters(scope.resolve(node.callee)).get("weight")
        return Finding(None, cls(node), beside=_BESIDE) if weight is not None and weight.is_cpu else None

    @property
    def claims(self) -> Collection[Node]:
        return ()

    def rewrite(self, patch: Patch) -> None:
        patch.replace_original(self.node, f"{patch.name(call_layer)}(CALLEE, ARG0)")
