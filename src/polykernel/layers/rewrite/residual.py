"""The residual stream around an RMS norm.

`ResidualAdd` moves a norm up to the add that makes its input. Where the input comes from elsewhere,
`ResidualFork` lets backward's kernel add the gradient of the way round the norm.
"""

import ast
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from ... import ops
from ..._compat.modes import in_jit_trace
from ..._compat.modules import children, own_parameters
from ..._compat.unused_outputs import has_gradient_hooks
from ...ops._context import runs_directly
from ...ops.norm.operators import cast_add_rms_norm
from ...ops.norm.residual import rms_norm_and_input
from ...ops.projection import has_kernel
from ...runtime import KERNEL_DTYPES
from ..built_in import SETTINGS_CHANGED, SMALL_INPUT, fusable_formula, is_row_major, is_still, norm_arguments
from ..calls import count_call, count_fallback, is_dense, replayed
from .autocast import LinearReaders
from .effects import between, has_hooks_inside, overwrites, write_nothing
from .fusion import Finding, Fusion, Scope
from .graph import Node
from .norm_call import NormCall
from .operations import ARITHMETIC, METADATA
from .patch import Patch, take

_NOTE = "fused with the residual add before it"
_UNFIT = "the add before its norm function could not be fused"


@dataclass(frozen=True)
class ResidualAdd(Fusion):
    ops = ("call",)

    norm: str | NormCall  # A submodule's name, or the call of a function.
    crossed: tuple[str, ...]
    overwritten: tuple[str, ...]
    readers: LinearReaders | None

    @classmethod
    def match(cls, node: Node, scope: Scope) -> Finding | None:
        layer, path = scope.resolve(node.callee), scope.path(node.callee) or ()
        formula = scope.formulas.get(layer) if path and isinstance(layer, torch.nn.Module) else None
        if not node.is_unary_call or node.keywords:
            return None
        if (add := node.args[0]).op != "add" or any(each.op == "constant" for each in add.args):
            return None
        norm: Any = scope.child_of_kind(node, "rms_norm")
        if formula is None or formula.kind != "rms_norm":
            if not (norm := getattr(NormCall.match(node, scope), "fusion", None)):
                return None
        elif not norm:
            return Finding(None, reason="it is not a direct submodule", child=".".join(path), note=_NOTE)
        crossing, overwritten = between(scope, add.index + 1, node), overwrites(scope, add)
        # Fused, the norm's gradient joins the sum's inside one kernel. Code that holds the sum could tell.
        if not all(user is node or only_reads(user, add) for user in add.uses()):
            reason = "other code can see the sum's gradient"
        elif not add.is_binary:
            reason = f"{add} also scales"
        elif add.arms != node.arms:
            reason = "the add may run without the norm"
        elif overwritten is None:
            reason = f"{add} overwrites a tensor that other code may hold"
        elif not (reason := crossing.reason):
            fusion = cls(node, norm, crossing.layers, overwritten, LinearReaders.of(node, scope))
            return Finding(None, fusion, child=norm, note=_NOTE) if formula else Finding("rms_norm", fusion)
        return Finding(None, reason=reason, child=norm, note=_NOTE) if formula else None

    @classmethod
    def suspect(cls, scope: Scope, reason: str) -> Iterator[Finding]:
        note = "fused with any residual add"
        for child in (name for name in children(scope.module) if scope.has_kind(name, "rms_norm")):
            yield Finding(None, reason=f"in its parent, {reason}", child=child, note=note)

    @property
    def claims(self) -> Collection[Node]:
        return [self.node, self.node.args[0]]

    def rewrite(self, patch: Patch) -> None:
        made, fuse = patch.variable(), patch.name(self._add_and_norm())
        patch.replace(self.node.args[0], f"({made} := {fuse}(MODULE, CALLEE, ARG0, ARG1))[2]")
        patch.replace(self.node, f"{patch.name(take)}(CALLEE, ARG0, {made}, {made} := None)")

    def _add_and_norm(self) -> Callable[..., Any]:
        name, crossed, overwritten, readers = self.norm, self.crossed, self.overwritten, self.readers
        function, formula = (None, None) if isinstance(name, str) else (name.function, name.norm)
        is_torchs, in_place = self.node.args[0].value.guard(), self.node.args[0].in_place

        def add_and_norm(module: Any, add: Any, left: Any, right: Any) -> tuple[Any, Any, Any]:
            """The norm and its result, or None for both if it has to be called; and the sum."""
            layer: Any = function or children(module).get(name)  # type: ignore[arg-type]
            norm = formula or fusable_formula(layer, "rms_norm")
            if formula and not is_still(layer, function, formula):
                norm = SETTINGS_CHANGED
            fits = type(norm) is not str and is_dense(left) and is_dense(right) and left.shape == right.shape
            if crossed or overwritten:
                is_safe = write_nothing(module, crossed) and write_nothing(module, overwritten, True)
                fits = replayed(module, "add", is_safe) and fits
            if fits and is_torchs(add) and is_row_major(left) and is_row_major(right):
                dtype, other = left.dtype, right.dtype
                if other != dtype and dtype in KERNEL_DTYPES and other in KERNEL_DTYPES and not in_place:
                    dtype = other = torch.float32  # What any two of them promote to.
                if other == dtype and not isinstance(found := norm_arguments(layer, norm, left, dtype), str):
                    count_call(module if formula else layer, "rms_norm", left)
                    if readers and (cast := readers.dtype(module, left if left.dtype is dtype else right)):
                        return layer, *cast_add_rms_norm(right, left, *found[:2], norm.offset, found[2], cast)
                    both = ops.add_rms_norm(right, left, *found[:2], offset=norm.offset, casting=found[2])
                    return layer, *both
            if formula:
                count_fallback(module, "rms_norm", norm if type(norm) is str else _UNFIT)
            return None, None, add(left, right)

        return add_and_norm


@dataclass(frozen=True)
class ResidualFork(Fusion):
    ops = ("call",)

    norm: str
    is_single_call: bool  # Of torch's, which is the cheapest for a small input.
    read: ast.expr  # The first read of the input that the norm or a later user gets. The norm moves there.
    readers: LinearReaders | None

    @classmethod
    def match(cls, node: Node, scope: Scope) -> Finding | None:
        if not (norm := scope.child_of_kind(node, "rms_norm")) or node in scope.claimed:
            return None
        x, reads = node.args[0], scope.graph.reads
        later = [user for user in x.uses() if user.index > node.index and user.op not in METADATA]
        in_loop = any(isinstance(arm.syntax, (ast.For, ast.While)) for arm in {*node.arms} - {*x.arms})
        if not later or in_loop or not all(only_reads(user, x) for user in later):
            return None
        if node.operands[0] not in reads or x not in node.variables.values():
            return None
        users = (user for user in (node, *later) if user.arms == node.arms)
        pairs = (zip(user.operands, user.args, strict=False) for user in users)
        operands = (syntax for each in pairs for syntax, arg in each if arg is x and syntax in reads)
        early = (each for each in operands if not any(between(scope, reads[each], node)))
        read = min(early, key=lambda each: (reads[each], each is node.operands[0]), default=node.operands[0])
        is_single_call = scope.formulas[scope.resolve(node.callee)].single_call is not None
        fusion = cls(node, norm, is_single_call, read, LinearReaders.of(node, scope))
        return Finding(None, fusion, child=norm, note="fused with the residual's gradient")

    def rewrite(self, patch: Patch) -> None:
        made, node = patch.variable(), self.node
        fork = f"{patch.name(_fork)}(MODULE, {self.norm!r}, ORIGINAL, {patch.name(self.readers)})"
        if self.is_single_call:
            fork += f" if {patch.name(is_grad_enabled)}() else None"
        stream = f"{made}[2]"
        for name in (name for name, value in node.variables.items() if value is node.args[0]):
            stream = f"({name} := {stream})"
        patch.replace_syntax(self.read, f"ORIGINAL if ({made} := {fork}) is None else {stream}")
        patch.replace(node, f"{patch.name(take)}(CALLEE, ARG0, {made}, {made} := None)")


def only_reads(user: Node, value: Node) -> bool:
    writes = user.in_place and not {*value.sources()}.isdisjoint(user.args[0].sources())
    return user.op in (*ARITHMETIC, *METADATA) and not writes


def _fork(module: Any, name: str, x: Any, readers: LinearReaders | None) -> tuple[Any, Tensor, Tensor] | None:
    """The norm, its result, and what to use in place of `x` from here on."""
    if is_compiling() or type(x) is not Tensor or ((trains := is_grad_enabled()) and not x.requires_grad):
        return None
    norm = fusable_formula(layer := children(module).get(name), "rms_norm")
    if type(norm) is str or x.layout is not torch.strided or x.is_nested or not x.is_contiguous():
        return None
    if norm.single_call and x.numel() < SMALL_INPUT and not x.is_cpu:
        return None
    found: Any
    if not trains:  # There is nothing to fuse, but the module's call takes as long as the launch.
        if in_jit_trace() or type(found := norm_arguments(layer, norm, x, x.dtype)) is str:
            return None  # A trace must be the same with gradients and without.
        count_call(layer, "rms_norm", x)
        return layer, ops.rms_norm(x, found[0], found[1], offset=norm.offset, casting=found[2]), x
    # A parametrized weight is not among these, and is made only once, by the module.
    weight = own_parameters(layer).get(norm.weight)  # type: ignore[arg-type]
    fits = (not norm.weight if weight is None else weight.device == x.device) and has_kernel(x)
    # A hook inside may give the input other memory through `.data`, which a view would not follow.
    is_hooked = has_gradient_hooks([weight]) or has_hooks_inside(module)
    fits = replayed(layer, "fork", fits and not is_hooked and runs_directly((x, weight)))
    if not fits or isinstance(found := norm_arguments(layer, norm, x, x.dtype), str):
        return None
    count_call(layer, "rms_norm")
    cast = readers.dtype(module, x) if readers else None
    return layer, *rms_norm_and_input(x, found[0], (found[1], norm.offset, found[2]), cast)
