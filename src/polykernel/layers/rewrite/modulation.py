"""Diffusion transformers' `norm(x) * (1 + scale) + shift` and `residual + gate * x`, with casts around them.

A sum that the norm reads moves down to the modulation, and both become one operator.
"""

import ast
from collections.abc import Collection
from dataclasses import dataclass

from ...recognize import Norm
from .effects import between
from .fusion import Finding, Scope
from .graph import Node
from .modulating import KIND, gated_add, modulate
from .operations import VIEWS
from .patch import Patch
from .pending import Expression, Step, cast_after, force, may_wait, only_user, widening
from .residual import only_reads

_FIXED = ("attribute", "global", "constant")


@dataclass(frozen=True)
class Modulation(Expression):
    ops = ("mul",)

    holders: tuple[str, ...]  # The variables that have the sum which has moved down.

    @classmethod
    def match(cls, node: Node, scope: Scope) -> Finding | None:
        if not node.is_binary or node.in_place or not any(map(_is_one_plus, node.args)):
            return None
        is_swapped = not _is_one_plus(node.args[1])
        x, factor = node.args[:: -1 if is_swapped else 1]
        layer = scope.resolve(x.callee) if x.op == "call" else None
        formula = scope.formulas.get(layer) if scope.path(x.callee) and callable(layer) else None
        steps = [Step(node, "scale", is_swapped)]
        if (add := only_user(scope, node, ("add",))) and add.is_binary:
            steps.append(Step(add, "shift", add.args[1] is node))
        # A group norm's channels are not last.
        if not isinstance(formula, Norm) and (formula is not None or len(steps) == 1):
            return None
        steps += cast_after(scope, steps[-1].node)
        last = steps[-1].node
        if factor.op == "add" and may_wait(scope, factor, node, last):
            steps.append(Step(factor, "offset", factor.args[1].op == "constant"))
        is_plain = isinstance(formula, Norm) and not (formula.weight or formula.bias)
        child = scope.child_of_kind(x, formula.kind) if formula and is_plain else None
        own = [x, node]
        if not (
            child and formula and formula.kind != "composed_norm" and may_wait(scope, x, node, last, own)
        ):
            return Finding(KIND, cls(last, (*steps, *widening(scope, x, node, last)), ()))
        steps += [Step(x, formula.kind), *widening(scope, x.args[0], x, last, own)]
        holders = _holders(scope, x, last, own)
        gated = _gated_sum(scope, x.args[0], last, own) if holders is not None else []
        fusion = cls(last, (*steps, *gated), holders if gated and holders else ())
        note = "fused with its modulation" + " and the gated add before it" * bool(gated)
        return Finding(KIND, fusion, child=child, note=note)

    def rewrite(self, patch: Patch) -> None:
        template = f"{patch.name(modulate)}(MODULE, ORIGINAL)"
        if self.holders:
            sums = ", ".join(f"({name} := {patch.name(force)}({name}))" for name in self.holders)
            template = f"({template}, {sums})[0]"
        self.finish(patch, template)


@dataclass(frozen=True)
class GatedAdd(Expression):
    ops = ("add",)

    @classmethod
    def match(cls, node: Node, scope: Scope) -> Finding | None:
        cast = cast_after(scope, node)
        last = cast[0].node if cast else node
        if not (steps := _gated_sum(scope, node, last)):
            return None
        add, mul = (step.node for step in steps)
        for user in (add, mul):
            steps += (step for operand in user.args for step in widening(scope, operand, user, last))
        return Finding(KIND, cls(last, (*steps, *cast)))

    def rewrite(self, patch: Patch) -> None:
        self.finish(patch, f"{patch.name(gated_add)}(MODULE, ORIGINAL)")


def _gated_sum(scope: Scope, add: Node, last: Node, own: Collection[Node] = ()) -> list[Step]:
    """Few such sums are meant: one factor must be a layer's result, and the other look like a gate."""
    if add.op != "add" or not add.is_binary or add.in_place or add in scope.claimed:
        return []
    for mul in (each for each in add.args if each.op == "mul" and each.is_binary):
        pairs = zip(mul.args, mul.args[::-1], strict=True)
        is_gated = any(_is_gate(gate) and _is_branch(scope, branch) for gate, branch in pairs)
        if is_gated and may_wait(scope, mul, add, last, own):
            return [Step(add, "add", add.args[0] is mul), Step(mul, "gate")]
    return []


def _holders(scope: Scope, norm: Node, last: Node, own: Collection[Node]) -> tuple[str, ...] | None:
    """The variables that hold the norm's input at `last`. None if other code could get at it before that."""
    total, graph = norm.args[0], scope.graph
    others = [user for user in total.users if user is not norm]
    # Fused, the norm's gradient joins the sum's inside one kernel. Code that holds the sum could tell.
    if not all(only_reads(user, total) for user in total.uses() if user is not norm):
        return None
    if any(isinstance(user.syntax, ast.With) for user in others):  # It may swallow the modulation's error.
        return None
    if total.arms != last.arms or any(user.index <= last.index for user in others):
        return None
    if any(between(scope, total.index + 1, last, own)):
        return None
    names = {name for node in (norm, last) for name, value in node.variables.items() if value is total}
    operands = {operand for node in graph.nodes[norm.index : last.index + 1] for operand in node.operands}
    # A value that is read early may wait on the stack for its user.
    for read, index in graph.reads.items():
        if getattr(read, "id", None) in names and total.index < index <= last.index and read not in operands:
            return None
    if any(
        isinstance(each, ast.NamedExpr) and each.value is total.syntax for each in ast.walk(graph.source.tree)
    ):
        return None
    return tuple(name for name, value in last.variables.items() if value is total)


def _origins(node: Node) -> list[Node]:
    """It, and all that it may be a view of."""
    found = node.sources()
    for each in found:
        if each.op in (*VIEWS, "tanh"):
            found += [source for source in each.args[0].sources() if source not in found]
    return found


def _is_one_plus(node: Node) -> bool:
    """Whether it is `1 + scale` or a view of that, for a scale that is no parameter."""
    while node.op in ("getitem", "unsqueeze"):
        node = node.args[0]
    if node.op != "add" or len(node.args) != 2 or node.keywords or node.in_place:
        return False
    one, scale = sorted(node.args, key=lambda each: each.op != "constant")
    is_one = one.op == "constant" and type(one.value) in (int, float) and one.value == 1
    origins = {each.op for each in _origins(scale)}
    return (
        is_one and origins.isdisjoint(_FIXED) and not origins.isdisjoint(("item", "getitem", "input", "call"))
    )


def _is_gate(node: Node) -> bool:
    origins = _origins(node)
    gains_axis = any(each.op == "getitem" and "None" in ast.unparse(each.syntax.slice) for each in origins)
    is_part = gains_axis or any(each.op in ("item", "unsqueeze") for each in origins)
    return is_part and not any(each.op in _FIXED for each in origins)


def _is_branch(scope: Scope, node: Node) -> bool:
    """One that gains an axis is part of an outer product."""
    origins = _origins(node)
    is_result = any(each.op == "call" and scope.path(each.callee) for each in origins)
    return is_result and all(each.op != "unsqueeze" for each in origins)
