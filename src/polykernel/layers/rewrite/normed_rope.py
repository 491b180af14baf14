"""The RMS norms of query and key heads, put off until the rotary call that is their only user."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, float32, is_grad_enabled, strided
from torch.compiler import is_compiling

from ..._compat.modules import children
from ...ops.normed_rope import Options, rms_norm_rope
from ...ops.normed_rope.operators import Operands, cast_rms_norm_rope
from ...recognize import Rope, rotate
from ..built_in import fusable_formula, is_still, norm_arguments
from ..calls import count_call, replayed
from ..overwritten import saving_copies
from .autocast import sdpa_dtype
from .effects import between, has_hooks_inside, makers, write_nothing
from .fusion import Finding, Fusion, Scope
from .graph import Node, Path, other_use, paths_to
from .operations import TRANSPOSES, VIEWS
from .patch import Deferred, Patch, compute
from .rope import RopeCall, heads_axis_of

NOTE = "fused with the norms of its queries and keys"


@dataclass(frozen=True)
class NormedRope(Fusion):
    ops = ("call",)

    rotation: RopeCall
    paths: tuple[Path, ...]  # From the norm of each tensor that it rotates, the earlier first.
    norms: tuple[str, ...]
    crossed: tuple[str, ...]
    makers: tuple[str, ...] | None  # Of the norms' inputs.

    @classmethod
    def match(cls, node: Node, scope: Scope) -> Finding | None:
        found = RopeCall.match(node, scope) if node in scope.claimed else None
        if found is None or not isinstance(rotation := found.fusion, RopeCall):
            return None
        if is_for_one(rotation):
            return None
        heads = node.arguments[: rotation.rope.rotated]
        normed = [[p for p in paths_to(x, VIEWS) if scope.child_of_kind(p[0], "rms_norm")] for x in heads]
        if not all(normed):
            return None
        paths = sorted((max(each, key=_keeps_rows) for each in normed), key=lambda path: path[0].index)
        calls = [path[0] for path in paths]
        crossing = between(scope, calls[0].index + 1, node, own=calls)
        norms = [scope.formulas[scope.resolve(call.callee)] for call in calls]
        rope = rotation.rope
        if not all(map(_keeps_rows, paths)):
            reason = "they are reshaped or cut after the norms"
        elif other := next(filter(None, (other_use(path, node) for path in paths)), None):
            reason = f"a norm's result is also needed by {other}"
        elif calls[-1].arms[: len(calls[0].arms)] != calls[0].arms:
            reason = "one norm may run without the other"
        elif not all(getattr(norm, "weight", None) for norm in norms):
            reason = "they have no weights"
        elif rope.separates or rope.trailing or rope.table_forms or _has_other_tables(rope):
            reason = "the kernel does not have its rotary layout"
        else:
            reason = crossing.reason
        if reason:
            return Finding(None, reason=reason, note=NOTE, beside=("rope",))
        sources: list[Any] = [makers(scope, call.args[0], calls) for call in calls]
        names = tuple(str(scope.attribute(call.callee)) for call in calls)
        all_makers = None if None in sources else sum(sources, ())
        fusion = cls(node, rotation, tuple(paths), names, crossing.layers, all_makers)
        return Finding(None, fusion, note=NOTE, beside=("rope",))

    @property
    def claims(self) -> Collection[Node]:
        return [path[0] for path in self.paths]

    def rewrite(self, patch: Patch) -> None:
        norms, defer = patch.variable(), patch.name(_defer)
        guard = f"({norms} := {patch.name(_guard)}(MODULE, {self.norms!r}, {self.crossed!r}))"
        for index, path in enumerate(self.paths):
            patch.replace(path[0], f"{defer}(CALLEE, ARG0, {norms if index else guard}, {index})")
            patch.carry(path, self.node)
        self.rotation.rewrite(patch, self._rotation())

    def _rotation(self) -> Callable[..., Any]:
        expected, rope, is_plain = self.rotation.function, self.rotation.rope, self.rotation.is_plain
        unfused, input_makers = self.rotation.rotation(), self.makers

        def fused(module: Any, q: Deferred, k: Deferred, cos: Any, sin: Any, attention: Any) -> Any:
            x, y, norms = q.view, k.view, [(q.callee, q.formula), (k.callee, k.formula)]
            axis = heads_axis_of(rope, x, y, cos, sin) if x.dim() == 4 else None
            if axis is None or not x.stride(-1) == y.stride(-1) == 1:
                return None
            widens = is_plain and (float32, cos.dtype) in rope.dtypes
            found, is_safe = norm_operands(norms, x, x.dtype, axis, rope.interleaved, widens), True
            if is_grad_enabled():
                is_safe = input_makers is not None and write_nothing(module, input_makers, True)
                is_safe = replayed(module, "private heads", is_safe)
            if found is None or (k is q and not x.shape[axis]):
                return None
            count_call(module, "rope", x, fused=[(layer, "rms_norm") for layer, _ in norms[k is q :]])
            q_weight, k_weight, options = found
            if is_plain and is_safe:
                if attention and (cast := sdpa_dtype(module, attention, x, cos)):
                    return cast_rms_norm_rope(Operands(x, y, q_weight, k_weight, cos, sin), options, cast)
                return rms_norm_rope(x, y, q_weight, k_weight, cos, sin, *options)
            k_weight = k_weight.detach() if k is q else k_weight
            operator = partial(_operator, is_safe, q_weight, k_weight, options)
            return rotate(operator, rope, axis, (x, cos, sin) if k is q else (x, y, cos, sin))

        def rotation(module: Any, callee: Any, *tensors: Any, attention: Any = None) -> Any:
            q, k = tensors[0], tensors[rope.rotated - 1]
            may_fuse = len(tensors) == rope.rotated + 2 and type(q) is type(k) is Deferred
            may_fuse = may_fuse and is_still(callee, expected, rope)
            if may_fuse and (result := fused(module, q, k, tensors[-2], tensors[-1], attention)) is not None:
                return result
            return unfused(module, callee, *[compute(each) for each in tensors], attention=attention)

        return rotation


def is_for_one(rotation: RopeCall) -> bool:
    """Whether the call is `JoinedRope`'s."""
    return rotation.rope.rotated == 1 and bool(rotation.rope.table_forms or _has_other_tables(rotation.rope))


def _has_other_tables(rope: Rope) -> bool:
    return rope.packing != "apart" or rope.tables == "alternating"


def fusable_norms(layers: Iterable[Any]) -> list[tuple[Any, Any]] | None:
    """Each layer with its formula, if the operator can stand in for all."""
    norms = []
    for layer in layers:
        norm = fusable_formula(layer, "rms_norm")
        if type(norm) is str or not norm.weight or norm.highest_rank < 4 or children(layer):
            return None  # A parametrized weight must be made only once.
        norms.append((layer, norm))
    return norms if norms[0][1].offset == norms[-1][1].offset else None


def norm_operands(
    norms: Any, x: Tensor, dtype: Any, axis: int, interleaved: bool, widens: bool = False
) -> tuple[Any, ...] | None:
    """The two weights and the options, for heads as wide as `x`. None unless the norms are alike."""
    (q_layer, q_norm), (k_layer, k_norm) = norms
    q: Any = norm_arguments(q_layer, q_norm, x, dtype)
    k: Any = norm_arguments(k_layer, k_norm, x, dtype)
    # The rotation must be confirmed for the norms' outputs. It is for `dtype`, and for fp32 if it `widens`.
    fits = type(q) is type(k) is tuple and q[1:] == k[1:]
    fits = fits and (q[2] == "gemma" or q[0].dtype == k[0].dtype in (dtype, float32 if widens else dtype))
    fits = replayed(q_layer, "alike", fits)
    return (q[0], k[0], Options(q[1], q_norm.offset, q[2], axis, interleaved)) if fits else None


def _operator(is_safe: bool, q_weight: Any, k_weight: Any, options: Any, *tensors: Any, **_: Any) -> Any:
    """Stands in for `ops.rope` between the steps of another rotary layout."""
    heads, rest = tensors[:2], (q_weight, k_weight, *tensors[2:], *options)
    return rms_norm_rope(*heads, *rest) if is_safe else saving_copies(None, rms_norm_rope, heads, *rest)


def _keeps_rows(path: Path) -> bool:
    """Whether it only reorders the dimensions before the last."""
    for view in (node for node in path[1:] if node.op != "phi"):
        axes = view.arguments[1:]
        if view.op not in TRANSPOSES or not axes or any(axis.op != "constant" for axis in axes):
            return False
        if any(axis.value in (-1, 3) for axis in (axes[:-1] if view.op == "permute" else axes)):
            return False
    return True


def _guard(module: Any, names: tuple[str, ...], crossed: tuple[str, ...]) -> list[tuple[Any, Any]] | None:
    """Each norm and its formula, if none need be called. Compiled, the parts cost no launches."""
    if is_compiling():
        return None
    may_wait = write_nothing(module, crossed)
    if is_grad_enabled():
        may_wait = replayed(module, "crossed", may_wait and not has_hooks_inside(module))
    return fusable_norms(map(children(module).get, names)) if may_wait else None


def _defer(callee: Any, x: Any, norms: Any, index: int) -> Any:
    if norms is None or callee is not norms[index][0] or type(x) is not Tensor or x.layout is not strided:
        return callee(x)
    return Deferred(callee, x, norms[index][1], x)
