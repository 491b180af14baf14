"""Activations that a forward computes by itself, and one whose result is only concatenated."""

import ast
from collections.abc import Callable, Collection
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from ... import ops
from ..._compat.modules import are_linears, children
from ...ops._context import autocast_dtype, widens_under_autocast
from ...ops.activation import cat_activation
from ...recognize import Activation
from ...recognize.routes import is_primitive
from ..built_in import (
    UNCONFIRMED_DTYPE,
    UNCONFIRMED_STRIDES,
    fusable_formula,
    is_row_major,
    is_still,
    is_unchanged,
    why_own_code,
)
from ..calls import count_call, count_fallback, is_dense, replayed
from ..overwritten import saving_copies
from .effects import between, makers, write_nothing
from .expressions import as_function
from .fusion import Finding, Fusion, Scope
from .graph import Node, other_use
from .joins import joined_pair
from .patch import Deferred, Patch, compute

KIND = "activation"
CHANGED = "its activation has changed since kernelize"
_JOINED = "fused with the concatenation of its result"


@dataclass(frozen=True)
class ActivationCall(Fusion):
    """A method of the module, a function of the model's own code, or an expression."""

    ops = ("call", "mul", "pow")

    function: Any  # None for a method.
    activation: Activation
    operand: ast.expr | None  # Of an expression.
    projection: str | None  # The linear layer that is the result's only user.

    @classmethod
    def match(cls, node: Node, scope: Scope) -> Finding | None:
        if node in scope.claimed:
            return None
        function, operand, found = None, None, method_activation(node, scope)
        if extracted := as_function(node.syntax, scope.function):
            function, operand = extracted
            replaced = {*ast.walk(node.syntax)} - {*ast.walk(operand)}
            if any(each.syntax in replaced for each in scope.claimed):
                return None
        elif (
            node.is_unary_call
            and not node.keywords
            and type(callee := scope.resolve(node.callee)) is FunctionType
        ):
            function = None if is_primitive(callee) else callee  # One of torch's is a single kernel already.
        found = found if function is None else scope.recognizer.activation(function, {})
        if not isinstance(found, Activation):
            return None
        return Finding(KIND, cls(node, function, found, operand, _projection(node, scope)))

    def rewrite(self, patch: Patch) -> None:
        activate = patch.name(self._activate())
        if self.operand is None:
            patch.replace(self.node, f"{activate}(MODULE, CALLEE, ARG0)")
        else:
            template = f"{activate}(MODULE, {patch.name(self.function)}, OPERAND)"
            patch.replace_syntax(self.node.syntax, template, OPERAND=self.operand)

    def _activate(self) -> Callable[..., Any]:
        function, activation, projection = self.function, self.activation, self.projection

        def activate(module: Any, callee: Any, x: Any) -> Any:
            reason = why_own_code(activation, x) or _why_unfit(activation, x)
            if reason or not still_computes(module, callee, function, activation):
                count_fallback(module, KIND, reason or CHANGED)
                return callee(x)
            count_call(module, KIND, x, activation.operator)
            # Autocast would widen the result, only to narrow it again for the projection.
            if activation.widens and widens_under_autocast(x) and not _is_narrowed(module, projection, x):
                x = x.float()
            return saving_copies(activation, getattr(ops, activation.operator), (x,))

        return activate


@dataclass(frozen=True)
class JoinedActivation(Fusion):
    """`torch.cat([other, self.act(x)], dim=-1)`, as where attention and an MLP share a projection."""

    ops = ("cat",)

    call: Node
    makers: tuple[str, ...]  # Of its input, which nothing else sees.

    @classmethod
    def match(cls, node: Node, scope: Scope) -> Finding | None:
        if not (pair := joined_pair(node)) or not (child := scope.child_of_kind(call := pair[1], KIND)):
            return None
        input_makers = makers(scope, call.args[0], [call])
        # What is there only for its effect may switch a mode.
        effects = [
            b for b in between(scope, call.index + 1, node).barriers if b.op == "barrier" or not b.users
        ]
        if pair[0] is call or call.arms != node.arms or other_use((call,), node.args[0]):
            return None
        if input_makers is None or effects:
            return None
        return Finding(None, cls(node, call, input_makers), child=child, note=_JOINED)

    @property
    def claims(self) -> Collection[Node]:
        return self.node, self.call

    def rewrite(self, patch: Patch) -> None:
        axis, is_torchs = self.node.arguments[1].value, patch.name(self.node.value.guard())
        patch.replace(self.call, f"{patch.name(_defer)}(MODULE, CALLEE, ARG0, {self.makers!r})")
        patch.replace(self.node, f"{patch.name(_join)}({is_torchs}, CALLEE, ARG0, {axis})")


ACTIVATION_RULES: list[Any] = [JoinedActivation, ActivationCall]


def method_activation(call: Node, scope: Scope) -> Any:
    """What is found of a method of the module that is called on one tensor there. None for any other call."""
    if not call.is_unary_call or call.keywords or not isinstance(scope.method(call.callee), FunctionType):
        return None
    return scope.recognizer.activation_method(scope.module, str(scope.attribute(call.callee)))


def still_computes(module: Any, callee: Any, function: Any, activation: Activation) -> bool:
    """`function` is None for a method, whose facts are the module's and cover the method itself."""
    if function is None:
        return replayed(module, "method", is_unchanged(module, activation))
    return is_still(callee, function, activation)


def _why_unfit(activation: Activation, x: Tensor) -> str:
    if x.dtype not in activation.dtypes:
        return UNCONFIRMED_DTYPE
    return "" if activation.follows_strides or is_row_major(x) else UNCONFIRMED_STRIDES


def _projection(node: Node, scope: Scope) -> str | None:
    match node.uses():
        case [user] if user.arms == node.arms and not any(between(scope, node.index + 1, user)):
            return scope.linear(user)
    return None


def _is_narrowed(module: Any, projection: str | None, x: Tensor) -> bool:
    if projection is None or is_compiling() or x.dtype != autocast_dtype(x):
        return False
    return replayed(module, "narrowed", are_linears([children(module).get(projection)]))


def _defer(module: Any, callee: Any, x: Any, input_makers: tuple[str, ...]) -> Any:
    if is_compiling() or type(x) is not Tensor or not is_dense(x) or not x.dim() or not x.is_contiguous():
        return callee(x)
    found, is_private = fusable_formula(callee, KIND), write_nothing(module, input_makers, True)
    is_private = replayed(module, "private input", is_private) if is_grad_enabled() else is_private
    if (
        type(found) is str
        or not is_private
        or _why_unfit(found, x)
        or (found.widens and widens_under_autocast(x))
    ):
        return callee(x)
    return Deferred(callee, x, found, x)


def _join(is_torchs: Callable[[Any], bool], cat: Any, parts: Any, dim: int) -> Any:
    first, last = parts
    if type(last) is Deferred and is_torchs(cat) and type(first) is Tensor and is_dense(first):
        layer, x, activation, _, _ = last
        are_alike = (first.dtype, first.device, first.dim()) == (x.dtype, x.device, x.dim())
        if are_alike and dim in (-1, x.dim() - 1) and first.shape[:-1] == x.shape[:-1]:
            count_call(layer, KIND, x)
            return cat_activation(first, x, activation.operator)
    return cat([first, compute(last)], dim=dim)
