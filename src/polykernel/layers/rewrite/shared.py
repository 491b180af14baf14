"""Linear layers that are called on one tensor, as one autograd node. The later calls move up to the first."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from ..._compat.modules import children
from ...ops.projection import may_fuse, project_shared
from ..built_in import is_still
from ..calls import is_dense
from ..linear.calls import project_adapted
from ..linear.groups import is_adapted
from ..linears import linear_parameters
from .effects import between, write_nothing
from .fusion import Finding, Fusion, Scope
from .graph import Node
from .patch import Patch, take
from .rope import RopeCall

NOTE = "its projections share their backward"
_MISSED = "fused with its projections"
_BESIDE = ("gated_mlp", "rope")


@dataclass(frozen=True)
class SharedInput(Fusion):
    ops = ("call",)

    calls: tuple[Node, ...]
    layers: tuple[str, ...]
    crossed: tuple[str, ...]
    rotations: tuple[RopeCall, ...]  # Crossed too, and known while their functions stay the same.

    @classmethod
    def match(cls, node: Node, scope: Scope) -> Finding | None:
        layers: dict[str, Node] = {}
        for user in node.args[0].users if len(node.args) == 1 and node not in scope.claimed else ():
            is_alike = user.args == node.args and user.arms == node.arms and user.index >= node.index
            if is_alike and user not in scope.claimed and (name := scope.linear(user)):
                layers.setdefault(name, user)
        calls = list(layers.values())
        if len(calls) < 2 or calls[0] is not node or node.operands[0] not in scope.graph.reads:
            return None
        crossed = (call for call in scope.claimed if node.index < call.index < calls[-1].index)
        found = (RopeCall.match(call, scope) for call in sorted(crossed, key=lambda call: call.index))
        rotations = [each.fusion for each in found if each and isinstance(each.fusion, RopeCall)]
        rotations = [each for each in rotations if each.node.callee and each.node.callee.name]
        rotations = [each for each in rotations if scope.path(each.node.callee) is None]
        own = [*calls, *(each.node for each in rotations)]
        while (crossing := between(scope, node.index, calls[-1], own)).barriers:
            if len(calls := calls[:-1]) < 2:
                return Finding(None, reason=crossing.reason, note=_MISSED, beside=_BESIDE)
        fusion = cls(node, tuple(calls), tuple(layers)[: len(calls)], crossing.layers, tuple(rotations))
        return Finding(None, fusion, note=NOTE, beside=_BESIDE)

    @property
    def claims(self) -> Collection[Node]:
        return self.calls

    def rewrite(self, patch: Patch) -> None:
        # Without gradients, as in decoding, it is not worth even looking the layers up.
        made, tests = patch.variable(), [f"{patch.name(is_grad_enabled)}()"]
        for each in self.rotations:
            callee = ".".join(each.node.callee.name if each.node.callee else ())
            tests.append(f"{patch.name(is_still)}({callee}, *{patch.name((each.function, each.rope))})")
        projection = f"{patch.name(_project)}(MODULE, {self.layers!r}, {self.crossed!r}, ARG0)"
        first = f"({made} := {projection} if {' and '.join(tests)} else None)"
        taken = f"{patch.name(take)}(CALLEE, ARG0, {made}.pop())"
        for call in self.calls:
            patch.replace(call, f"ORIGINAL if {first if call is self.node else made} is None else {taken}")


def _project(module: Any, names: tuple[str, ...], crossed: tuple[str, ...], x: Any) -> list[Any] | None:
    """Each layer with its output, the first one last. None if the layers have to be called."""
    if is_compiling():
        return None
    outputs: Any = None
    if any(map(is_adapted, layers := [*map(children(module).get, names)])):
        keeps_order = partial(write_nothing, module, crossed) if crossed else None
        outputs = None if None in layers else project_adapted(module, layers, x, keeps_order)
    elif type(x) is Tensor and x.requires_grad and may_fuse() and is_dense(x) and x.dim() > 1:
        parameters = linear_parameters(layers, x)
        if parameters is not None and (not crossed or write_nothing(module, crossed)):
            outputs = project_shared(x, parameters)
    return None if outputs is None else list(zip(layers, outputs, strict=True))[::-1]
