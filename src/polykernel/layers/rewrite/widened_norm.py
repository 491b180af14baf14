"""A layer norm between two casts, `norm(x.float()).type_as(x)`. The kernel computes in fp32 by itself."""

from dataclasses import dataclass
from typing import Any

import torch

from ...ops.norm.operators import layer_norm
from ..built_in import is_like, is_row_major, norm_arguments
from ..calls import count_call, is_dense
from ..overwritten import saving_copies
from .fusion import Finding, Scope
from .graph import Node
from .patch import Patch
from .pending import Expression, Step, before_cast, cast_after, force, parts_of, widening

KIND = "layer_norm"


@dataclass(frozen=True)
class WidenedNorm(Expression):
    ops = ("call",)

    @classmethod
    def match(cls, node: Node, scope: Scope) -> Finding | None:
        if not (child := scope.child_of_kind(node, KIND)) or not (cast := cast_after(scope, node)):
            return None
        if not (widened := widening(scope, node.args[0], node, cast[0].node, [node])):
            return None
        fusion = cls(cast[0].node, (*widened, Step(node, KIND), *cast))
        return Finding(None, fusion, child=child, note="fused with the casts around it")

    def rewrite(self, patch: Patch) -> None:
        self.finish(patch, f"{patch.name(_normalise)}(ORIGINAL)")


def _normalise(last: Any) -> Any:
    normed, dtype = before_cast(last)
    source, norm = parts_of(normed, KIND) or (None, None)
    (x,) = parts_of(source, "float") or (None,)
    if norm and not norm.offset and is_dense(x) and x.dtype == dtype != torch.float32 and is_row_major(x):
        layer = normed.callee
        found, bias = norm_arguments(layer, norm, x, torch.float32), norm.bias and getattr(layer, norm.bias)
        if not isinstance(found, str) and (not norm.bias or is_like(bias, found[0], x)):
            count_call(layer, KIND, x)
            normed.result = saving_copies(None, layer_norm, (x,), found[0], bias, found[1])
    return force(last)
