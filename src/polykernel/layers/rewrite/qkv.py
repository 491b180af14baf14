"""Attention up to the rotation, as one autograd node. The other rules serve the calls that this does not.

Queries and keys are `linear(x).view(shape).transpose(1, 2)`, perhaps with an RMS norm after the view.
"""

import ast
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from torch import Tensor, is_grad_enabled

from ..._compat.modules import submodules
from ...ops._context import autocast_dtype
from ...ops.normed_rope.operators import WIDEST_HEAD, Options
from ...ops.projection import has_kernel
from ...ops.projection.qkv import Rotation, project_qkv
from ..built_in import is_still
from ..calls import count_call
from ..linears import linear_parameters, may_inline
from .effects import between, has_hooks_inside
from .fusion import Finding, Fusion, Scope
from .graph import Node, Path
from .normed_rope import fusable_norms, norm_operands
from .patch import Patch
from .rope import RopeCall
from .shared import NOTE

_STEPS = (["view", "transpose"], ["view", "norm", "transpose"], ["view", "transpose", "norm"])


@dataclass(frozen=True)
class Qkv(Fusion):
    ops = ("call",)

    rotation: RopeCall
    paths: tuple[Path, Path, Path]  # From each projection. That of the values is only the call.
    layers: tuple[str, ...]  # The projections, and then the norms.
    variables: str  # Those with the input, the shape and both tables.

    @classmethod
    def match(cls, node: Node, scope: Scope) -> Finding | None:
        found = RopeCall.match(node, scope) if node in scope.claimed else None
        if found is None or not isinstance(rotation := found.fusion, RopeCall) or not rotation.is_plain:
            return None
        if len(node.args) < 4:  # The tables come with a star.
            return None
        q, k, (cos, sin) = _path(node, 0, scope), _path(node, 1, scope), node.args[2:4]
        if not q or len(q) != len(k) or q[1].args[1] is not k[1].args[1] or cos.args != sin.args:
            return None
        calls = [user for user in q[0].args[0].users if scope.linear(user) and user.arms == node.arms]
        if calls[:2] != [q[0], k[0]] or len(calls) != 3 or (v := calls[2]).index > node.index:
            return None
        names, own = {value: name for name, value in q[0].variables.items()}, (*q, *k, v)
        given = [names.get(each, "") for each in (*q[0].args, q[1].args[1], *cos.args)]
        is_unpacked = (cos.op, cos.value, sin.op, sin.value) == ("item", 0, "item", 1)
        fits = is_unpacked and all(given) and {*node.operands[:4], *v.operands} <= scope.graph.reads.keys()
        fits = fits and (4, 1) in rotation.rope.layouts and scope.may_skip((*own, node))
        if not fits or any(between(scope, q[0].index, node, own)):
            return None
        layers = [*map(scope.linear, calls), *(scope.child_of_kind(n, "rms_norm") for n in own)]
        fusion = cls(node, rotation, (q, k, (v,)), tuple(filter(None, layers)), ", ".join(given))
        return Finding(None, fusion, note=NOTE, beside=("rope",))

    @property
    def claims(self) -> Collection[Node]:
        return ()

    def rewrite(self, patch: Patch) -> None:
        made, (q, k, (v,)) = patch.variable(), self.paths
        first = f"({made} := {patch.name(self._whole())}(MODULE, ROPE, {self.variables}))"
        outermost = [node for node in q if q[0].syntax in ast.walk(node.syntax)][-1]
        results = {v: f"{made}.pop()", self.node: f"({made}.pop(0), {made}.pop())"}
        for node in (*q, *k, v, self.node):
            template = f"ORIGINAL if {first if node is outermost else made} is None else {results.get(node)}"
            patch.replace(node, template, ROPE=self.node.syntax.func)

    def _whole(self) -> Callable[..., list[Tensor] | None]:
        function, rope, names = self.rotation.function, self.rotation.rope, self.layers
        unnormed: Any = (Options(0.0, 0.0, "", 1, rope.interleaved),)

        def whole(module: Any, callee: Any, x: Any, shape: Any, tables: Any) -> list[Tensor] | None:
            parameters = linear_parameters(submodules(module, names[:3]), x) if may_inline(x) else None
            if parameters is None or not _fit(x, shape, tables, parameters) or not has_kernel(x):
                return None
            if (x.dtype, tables[0].dtype) not in rope.dtypes or not is_still(callee, function, rope):
                return None
            found, norms = unnormed, names[3:] and fusable_norms(submodules(module, names[3:]))
            if names[3:]:  # Second derivatives make the norms' inputs again, from the weights alone.
                fits = norms and parameters[1] is parameters[3] is None
                found = fits and norm_operands(norms, tables[0], x.dtype, 1, rope.interleaved)
            if not found or (is_grad_enabled() and has_hooks_inside(module)):
                return None
            if outputs := project_qkv(x, [*parameters, *found[:-1]], Rotation(shape, tables, found[-1])):
                count_call(module, "rope", fused=[(layer, "rms_norm") for layer, _ in norms or ()])
            return outputs

        return whole


def _fit(x: Tensor, shape: Any, tables: Any, parameters: list[Any]) -> bool:
    """Whether the tables are constants with an entry for each element of a head, and nothing is cast."""
    if not (type(shape) is type(tables) is tuple and [*map(type, tables)] == [Tensor, Tensor]):
        return False
    (cos, sin), (batch, *tokens, _), size = tables, x.shape, tables[0].shape[-1]
    if not x.device == cos.device == sin.device:
        return False
    if cos.requires_grad or sin.requires_grad or cos.dtype != sin.dtype or size % 2 or size > WIDEST_HEAD:
        return False
    if (dtype := autocast_dtype(x)) and any(t is not None and t.dtype != dtype for t in (x, *parameters)):
        return False
    are_alike = len(tokens) == 1 and sin.shape == cos.shape in ((1, *tokens, size), (batch, *tokens, size))
    return are_alike and shape == (batch, *tokens, -1, size)


def _path(call: Node, place: int, scope: Scope) -> Path:
    """From a linear layer to that argument, if only the known steps lie between, and nothing else looks."""
    path = [call.args[place]]
    while not scope.linear(path[0]) and path[0].args and len(path) < 4:
        path.insert(0, path[0].args[0])
    steps = ["norm" if scope.child_of_kind(node, "rms_norm") else node.op for node in path[1:]]
    if not scope.linear(path[0]) or steps not in _STEPS:
        return ()
    axes = [(each.op, each.value) for each in path[steps.index("transpose") + 1].arguments[1:]]
    are_read = [each in scope.graph.reads for each in (*path[0].operands, *path[1].operands[1:])]
    is_private = all(len(node.users) == 1 and node.arms == call.arms for node in path)
    fits = is_private and are_read == [True, True] and axes == [("constant", 1), ("constant", 2)]
    return tuple(path) if fits and len(path[1].args) == 2 else ()
