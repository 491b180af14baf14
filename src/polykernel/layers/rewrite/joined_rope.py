"""The RMS norms of one tensor's heads, put off until its rotation: `rotate(cat([norm(a), norm(b)]), tables)`.

A diffusion transformer joins the tokens of its streams so, if it has two. There may be branches on the way.
"""

import ast
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, strided
from torch.compiler import is_compiling

from ...ops.normed_rope import joined_rms_norm_rope
from ...recognize.rotation import operator_tables
from ..built_in import is_row_major, is_still
from ..calls import count_call, replayed
from ..overwritten import saving_copies
from .effects import between, makers, write_nothing
from .fusion import Finding, Fusion, Scope
from .graph import Node, other_use
from .joins import joined_pair
from .normed_rope import NOTE, fusable_norms, is_for_one, norm_operands
from .patch import Deferred, Patch, compute
from .rope import RopeCall, fitting, forms_of


@dataclass(frozen=True)
class JoinedRope(Fusion):
    ops = ("call",)

    rotation: RopeCall
    norms: tuple[Node, ...]
    joins: tuple[Node, ...]
    crossed: tuple[tuple[str, ...], ...]  # By each norm.
    rotations: tuple[RopeCall, ...]  # Crossed too, and known while their functions stay the same.
    makers: tuple[str, ...] | None  # Of the norms' inputs.

    @classmethod
    def match(cls, node: Node, scope: Scope) -> Finding | None:
        if (rotation := _rotation_at(node, scope)) is None or not is_for_one(rotation):
            return None
        if not (way := _way_to(last := node.arguments[0], scope)):
            return None
        norms, joins = ([each for each in way if each.op == op] for op in ("call", "cat"))
        rotations = _named_rotations(scope, norms, node)
        crossings = [
            between(scope, norm.index + 1, node, [each.node for each in rotations]) for norm in norms
        ]
        others = (user for each in way if each is not last for user in each.users if user not in way)
        other = next((each for each in others if each.op != "phi" or each.uses()), None)
        if other := other or other_use((last,), node):
            reason = f"a norm's result is also needed by {other}"
        elif any(_loops(each) != _loops(node) for each in way):
            reason = "a loop or a block lies between them"
        elif not all(getattr(scope.formulas[scope.resolve(norm.callee)], "weight", None) for norm in norms):
            reason = "they have no weights"
        elif rotation.rope.separates or rotation.rope.trailing:
            reason = "the kernel does not have its rotary layout"
        else:
            reason = next(filter(None, (crossing.reason for crossing in crossings)), "")
        if reason:
            return Finding(None, reason=reason, note=NOTE, beside=("rope",))
        sources: list[Any] = [makers(scope, norm.args[0], norms) for norm in norms]
        layers, all_makers = (
            tuple(each.layers for each in crossings),
            None if None in sources else sum(sources, ()),
        )
        fusion = cls(node, rotation, tuple(norms), tuple(joins), layers, rotations, all_makers)
        return Finding(None, fusion, note=NOTE, beside=("rope",))

    @property
    def claims(self) -> Collection[Node]:
        return *self.norms, *self.joins

    def rewrite(self, patch: Patch) -> None:
        still, defer, join = patch.name(is_still), patch.name(_defer), patch.name(_join)
        callees = {ast.unparse(each.node.syntax.func): (each.function, each.rope) for each in self.rotations}
        tests = " and ".join(f"{still}({name}, *{patch.name(known)})" for name, known in callees.items())
        for norm, crossed in zip(self.norms, self.crossed, strict=True):
            patch.replace(norm, f"{defer}(MODULE, CALLEE, ARG0, {crossed!r}, {tests or True})")
        for each in self.joins:
            is_torchs, axis = patch.name(each.value.guard()), each.arguments[1].value
            patch.replace(each, f"{join}({is_torchs}, CALLEE, ARG0, {axis})")
        patch.carry((self.node.arguments[0],), self.node)
        self.rotation.rewrite(patch, self._rotation())

    def _rotation(self) -> Callable[..., Any]:
        expected, rope, is_nested = self.rotation.function, self.rotation.rope, self.rotation.is_nested
        unfused, forms, input_makers = self.rotation.rotation(), forms_of(rope), self.makers

        def fused(module: Any, heads: Deferred, tables: tuple[Any, ...]) -> Tensor | None:
            parts, along = ([heads], None) if heads.formula else (heads.input, heads.view)
            x, more = parts[0].input, None if along is None else parts[1].input
            shape = _joined_shape(x, more, along)
            if shape is None or (fit := fitting(forms, (x, *tables), shape)) is None:
                return None
            _, axis, (_, cos, sin) = fit
            if not (rope.keeps_dtype or torch.promote_types(x.dtype, cos.dtype) == x.dtype):
                return None
            norms = [(part.callee, part.formula) for part in parts]
            if along is None:  # The result must lie in memory as the norm's would.
                fits = is_row_major(x) or (heads.formula.follows_strides and is_row_major(x.transpose(1, 2)))
            else:
                fits = along % 4 == 3 - axis and norms[0][1].offset == norms[1][1].offset
            found = norm_operands((norms[0], norms[-1]), x, x.dtype, axis, rope.interleaved) if fits else None
            if found is None:
                return None
            count_call(module, "rope", x, fused=[(layer, "rms_norm") for layer, _ in norms])
            operands: Any = (
                *found[:2],
                *operator_tables(rope, cos, sin),
                *found[2],
                rope.tables == "alternating",
            )
            is_private = input_makers is not None and write_nothing(module, input_makers, True)
            if is_grad_enabled() and not replayed(module, "private heads", is_private):
                result = saving_copies(None, _operator, (x, more), *operands)
            else:
                result = _operator(x, more, *operands)
            return result.contiguous() if rope.contiguous else result

        def rotation(module: Any, callee: Any, heads: Any, *tables: Any) -> Any:
            may_fuse = type(heads) is Deferred and is_still(expected if is_nested else callee, expected, rope)
            if may_fuse and (result := fused(module, heads, tables)) is not None:
                return result
            return unfused(module, callee, compute(heads), *tables)

        return rotation


def _rotation_at(node: Node, scope: Scope) -> RopeCall | None:
    found = RopeCall.match(node, scope) if node in scope.claimed and node.op == "call" else None
    return found.fusion if found and isinstance(found.fusion, RopeCall) else None


def _named_rotations(scope: Scope, norms: list[Node], end: Node) -> tuple[RopeCall, ...]:
    """Those on the way whose functions can be looked up at each norm."""
    found = []
    for node in scope.graph.nodes[min(norm.index for norm in norms) : end.index]:
        if (rotation := _rotation_at(node, scope)) and (callee := node.callee) and not rotation.is_nested:
            name = ast.unparse(node.syntax.func)
            is_global = callee.name and scope.path(callee) is None
            found += (
                [rotation] if is_global or all(each.variables.get(name) is callee for each in norms) else []
            )
    return tuple(found)


def _way_to(value: Node, scope: Scope, may_join: bool = True) -> list[Node]:
    """The norms whose results `value` may be, alone or joined, and all nodes from them to it."""
    if scope.child_of_kind(value, "rms_norm"):
        return [value]
    before: list[Node] = []
    if value.op == "phi" and isinstance(value.syntax, (ast.If, ast.IfExp)):
        if all(each.op != "undefined" for each in value.sources()):
            before = [node for each in value.args for node in _way_to(each, scope, may_join)]
    elif may_join and (pair := joined_pair(value)):
        first, second = (_way_to(each, scope, False) for each in pair[:2])
        is_whole = all(way or _cannot_run(each, scope) for way, each in ((first, pair[0]), (second, pair[1])))
        before = [*first, *second, value.args[0]] if is_whole and (first or second) else []
    return [*dict.fromkeys(before), value] if before else []


def _cannot_run(call: Node, scope: Scope) -> bool:
    """As in the branch for a second stream, in a module that has only one."""
    return (name := scope.attribute(call.callee)) is not None and getattr(scope.module, name, None) is None


def _loops(node: Node) -> list[Any]:
    return [arm for arm in node.arms if not isinstance(arm.syntax, (ast.If, ast.IfExp))]


def _defer(module: Any, callee: Any, x: Any, crossed: tuple[str, ...], may_cross: bool) -> Any:
    if is_compiling() or not may_cross or type(x) is not Tensor or x.layout is not strided or x.is_nested:
        return callee(x)
    # A layer that the module lacks is in a branch that does not run.
    may_wait = write_nothing(module, tuple(name for name in crossed if hasattr(module, name)))
    norms = fusable_norms([callee]) if replayed(module, "crossed", may_wait) else None
    return callee(x) if norms is None else Deferred(callee, x, norms[0][1], x)


def _join(is_torchs: Callable[[Any], bool], cat: Any, parts: Any, dim: int) -> Any:
    """A deferred concatenation has no formula, and its axis in place of a view."""
    if type(parts[0]) is type(parts[1]) is Deferred and is_torchs(cat):
        return Deferred(partial(_concatenate, cat, dim), parts, None, dim)
    return _concatenate(cat, dim, parts)


def _concatenate(cat: Any, dim: int, parts: Any) -> Any:
    return cat([compute(each) for each in parts], dim=dim)


def _joined_shape(x: Tensor, more: Tensor | None, along: Any) -> tuple[int, ...] | None:
    if x.dim() != 4 or more is None:
        return tuple(x.shape) if x.dim() == 4 else None
    if (more.dim(), more.dtype, more.device) != (4, x.dtype, x.device) or not -4 <= along < 4:
        return None
    shape, other = [*x.shape], [*more.shape]
    shape[along] = other[along] = shape[along] + other[along]
    return tuple(shape) if shape == other else None


def _operator(x: Tensor, more: Tensor | None, weight: Tensor, more_weight: Tensor, *rest: Any) -> Tensor:
    return joined_rms_norm_rope(x, weight, more, None if more is None else more_weight, *rest)
