"""Autocast's casts, made by the kernel before them.

With fp32 weights, norms and rotations give fp32, and autocast rounds that at once for a GEMM or for SDPA. If
nothing else can see such a result, its kernel writes the rounded one, and backward reads a half gradient.
"""

import ast
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_compiling

from ..._compat.modes import may_autocast
from ..._compat.modules import forward_of, submodules
from ...ops._context import autocast_dtype
from ...recognize.routes import guard_of
from ...runtime import KERNEL_DTYPES
from ..attention.calls import why_not_sdpa
from ..calls import definition_of, replayed
from ..decorators import wrapper_chain
from ..linear.groups import call_of, why_not_inlined
from ..linear.peft import is_watched
from ..linears import linear_parameters
from .attention import is_looked_up
from .effects import between, origin_of, write_nothing
from .fusion import Scope
from .graph import Arm, Node
from .lift import graph_of
from .operations import METADATA

_SIZES = tuple(op for op in METADATA if op != "dtype")
_HARMLESS_DECORATORS = ("transformers.utils.deprecation", "kernels.")
_BIAS, _BIAS_PLACE = "position_bias", 8  # SDPA masks it with the least number of the keys' dtype.


def may_cast() -> bool:
    return not is_compiling() and may_autocast() and is_grad_enabled()


@dataclass(frozen=True)
class LinearReaders:
    """The linear layers that alone read a value, in the module itself or in the child that gets it."""

    layers: tuple[str, ...]
    crossed: tuple[str, ...]
    child: str | None = None
    forward: Any = None  # Of the child's class.
    is_current: Any = field(default=None, compare=False)  # Whether that still has the code that was read.

    @classmethod
    def of(cls, value: Node, scope: Scope) -> "LinearReaders | None":
        users = _readers(value)
        if _outlives_its_turn(value):
            return None
        if len(users) != 1 or scope.linear(users[0]):
            return cls._in_scope(value, scope)
        name = scope.attribute((call := users[0]).callee)
        if not isinstance(child := scope.resolve(call.callee), nn.Module) or name is None:
            return None
        try:
            *decorators, function = wrapper_chain(forward := forward_of(type(child)))
            graph = graph_of(forward)
        except LookupError:
            return None
        if not all(origin_of(each).startswith(_HARMLESS_DECORATORS) for each in decorators):
            return None
        if not function.__code__.co_argcount:  # As in a decorator's `wrapper(*args, **kwargs)`.
            return None
        receiver, *names = function.__code__.co_varnames[: function.__code__.co_argcount]
        given = dict(zip(names, _before_stars(call.args), strict=False)) | call.keywords
        passed = [each for each in graph.with_op("input") if given.get(each.name[0]) is value]
        if len(passed) != 1 or sum(value in each.sources() for each in call.arguments) != 1:
            return None
        inner = replace(scope, module=child, function=function, graph=graph, parameters={receiver: ()})
        found = None if any(between(scope, value.index + 1, call)) else cls._in_scope(passed[0], inner)
        return found and replace(
            found, child=name, forward=forward, is_current=guard_of(definition_of(forward))
        )

    @classmethod
    def _in_scope(cls, value: Node, scope: Scope) -> "LinearReaders | None":
        names: Any = tuple(map(scope.linear, users := _readers(value)))
        if not (names and all(names)):
            return None
        # Unknown code could switch autocast off.
        crossing = between(scope, value.index + 1, max(users, key=lambda each: each.index), users)
        return None if crossing.barriers else cls(names, crossing.layers)

    def dtype(self, module: nn.Module, x: Tensor) -> torch.dtype | None:
        """The one to which they would now round a norm of `x`, if that is fp32."""
        if x.dtype is not torch.float32 or not may_cast() or (dtype := autocast_dtype(x)) is None:
            return None
        return replayed(module, "cast", dtype if self._only_round(module, x, dtype) else None)

    def _only_round(self, module: Any, x: Tensor, dtype: torch.dtype) -> bool:
        if self.child is not None:
            (module,) = submodules(module, (self.child,))
            is_same = forward_of(type(module)) is self.forward and self.is_current(None)
            if not is_same or is_watched(module):
                return False
        if why_not_inlined(x) or None in (layers := submodules(module, self.layers)):
            return False
        # A 4-bit layer's result has its input's dtype.
        fits = (
            bool(linear_parameters(layers, x)) or getattr(call_of(layers, x), "result_dtype", None) is dtype
        )
        return fits and write_nothing(module, self.crossed)


@dataclass(frozen=True)
class AttentionReader:
    """The call of an attention function that alone reads a rotation's results, while `unset` are None."""

    lookup: ast.expr  # Of the function. It has no effect, and so can be made early too.
    unset: tuple[str, ...]  # Variables, such as the cache.
    keywords: tuple[str, ...]  # The variables that it gets as `**kwargs`.

    @classmethod
    def of(cls, rotation: Node, scope: Scope) -> "AttentionReader | None":
        results = rotation.uses()
        in_loop = any(isinstance(arm.syntax, (ast.For, ast.While)) for arm in rotation.arms)
        if in_loop or [(each.op, each.value) for each in results] != [("item", 0), ("item", 1)]:
            return None
        conditions = {arm: _tested(arm, rotation) for node in scope.graph.nodes for arm in node.arms}
        later = scope.graph.nodes[rotation.index + 1 :]
        skipped = {node for node in later if any(map(conditions.get, node.arms))}
        users = {user for each in results for user in _readers(each)}
        call, *others = users - skipped or [rotation]
        if others or (lookup := call.callee) is None or not is_looked_up(lookup, scope):
            return None
        places = [place for place, each in enumerate(call.arguments) if {*results} & {*each.sources()}]
        given = len(_before_stars(call.args))
        if places != [1, 2] or not 3 <= given <= _BIAS_PLACE or _BIAS in call.keywords:
            return None
        stars = [each.syntax for each in call.args[given:]]
        if not all(
            isinstance(each, ast.Name) and _reads_alike(each, rotation, call, scope) for each in stars
        ):
            return None
        if lookup.op != "call" or not all(_is_fixed(each, scope) for each in lookup.arguments):
            return None
        follows = lookup.index > rotation.index and {*lookup.arms} <= {*rotation.arms}
        if not (follows and _reads_alike(lookup.syntax, rotation, lookup, scope)):
            return None
        reads = (node for node in scope.graph.with_op("call") if scope.resolve(node.callee) is getattr)
        if any(between(scope, rotation.index + 1, call, {*skipped, lookup, *reads})):
            return None
        needed = (node for node in skipped if node.index < call.index or node in users)
        names = {name for node in needed for arm in node.arms if (name := conditions[arm])}
        return cls(lookup.syntax, tuple(sorted(names)), tuple(each.id for each in stars))

    @property
    def tests(self) -> list[str]:
        """What must hold at the rotation."""
        unset = (f"{name} is None" for name in self.unset)
        return [*unset, *(f"{_BIAS!r} not in {name}" for name in self.keywords)]


def sdpa_dtype(module: nn.Module, function: Any, x: Tensor, table: Tensor) -> torch.dtype | None:
    """The one to which that attention function would now round the rotations of `x`, if they are fp32."""
    if table.dtype is not torch.float32 or x.dtype not in KERNEL_DTYPES:
        return None
    is_sdpa = not (why_not_inlined(x) or why_not_sdpa(function, torch.bool, {}))
    return replayed(module, "rope's cast", autocast_dtype(x) if is_sdpa else None)


def _readers(value: Node) -> list[Node]:
    return [user for user in value.uses() if user.op not in _SIZES]


def _outlives_its_turn(value: Node) -> bool:
    """Whether it may be read in a loop's later turn, or after the loop."""
    found = [value]
    for node in found:
        found += [user for user in node.users if user.op == "phi" and user not in found]
    return any(isinstance(phi.syntax, (ast.For, ast.While)) and phi.uses() for phi in found[1:])


def _reads_alike(syntax: ast.expr, early: Node, late: Node, scope: Scope) -> bool:
    """Whether its variables already have at `early` the values that they have at `late`."""
    code = scope.function.__code__
    names = {each.id for each in ast.walk(syntax) if isinstance(each, ast.Name)}
    local = names & {*code.co_varnames, *code.co_cellvars}
    return all(
        name in early.variables and early.variables[name] is late.variables.get(name) for name in local
    )


def _before_stars(args: Sequence[Node]) -> Sequence[Node]:
    return args[: next((place for place, each in enumerate(args) if each.op == "starred"), len(args))]


def _is_fixed(node: Node, scope: Scope) -> bool:
    return node.op in ("global", "constant") or scope.path(node) is not None


def _tested(arm: Arm, start: Node) -> str | None:
    """`name`, for the body of an `if name is not None` after `start`, where it has the same value."""
    match arm.syntax:
        case ast.If(test=ast.Compare(ast.Name(id=name), [ast.IsNot()], [ast.Constant(value=None)])):
            value = start.variables.get(name)
            is_same = value is not None and value.op == "input" and value is arm.variables.get(name)
            return name if is_same and arm.side == 0 else None
    return None
