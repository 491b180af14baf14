"""A language model's head in a forward that takes labels, or the call of a submodule that holds the head.

Deferred logits are right whatever follows. So the pattern only decides where deferring is worth trying.
"""

import ast
import inspect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from types import FunctionType
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from ..._compat.modules import children, forward_of
from ...recognize.bytecode import code_objects
from ..logits import call_head
from ..logits.adapters import innermost
from ..logits.labels import count_labels, loss_function_for
from .fusion import Finding, Fusion, Scope
from .graph import Node
from .head_calls import Way, announcer, call_inner_head, gemm_head
from .lift import graph_of
from .patch import Patch

_LABELS = ("labels", "targets", "target")
_LOSSES = ("cross_entropy", "CrossEntropyLoss")
_SIZES = ("shape", "size")
_HELPER_DEPTH = 3
_WHEN = "in eager calls with labels"


@dataclass(frozen=True)
class Head(Fusion):
    ops = ("call", "linear", "matmul")

    labels: str  # An expression that is None in a call without a loss.
    announced: bool = False  # Whether a model further up tells of its labels.
    way: tuple[Way, str] | None = None  # To a head inside the callee, and the head's name.

    @classmethod
    def match(cls, node: Node, scope: Scope) -> Finding | None:
        if node.op != "call":
            weight = _weight_of(node, scope)
            labels = None if weight is None else _labels_of_loss(node, scope)
            return cls(node, labels)._checked(scope, str(node), weight.shape) if labels else None
        child, callee = scope.attribute(node.callee), scope.resolve(node.callee)
        if child is None or not isinstance(callee, nn.Module):
            return None
        is_unary, labels = node.is_unary_call and not node.keywords, _named_labels(scope)
        if is_unary and callee in scope.announced_heads:
            found = cls(node, labels or "None", announced=True)._checked(scope, child)
            return found if labels else Finding(None, found.fusion)
        if not hasattr(scope.module, "get_output_embeddings"):
            layer = innermost(callee)
            if not (is_unary and isinstance(layer, nn.Linear) and (labels := _labels_of_loss(node, scope))):
                return None
            shape = layer.out_features, layer.in_features
            return _refusal(child, callee) or cls(node, labels)._checked(scope, child, shape)
        if not (is_unary and callee is _declared_head(scope.module)):
            return cls._around_head(node, scope, labels) if labels else None
        labels = labels or _labels_of_loss(node, scope)
        return _refusal(child, callee) or cls(node, labels)._checked(scope, child) if labels else None

    def _checked(self, scope: Scope, name: str, shape: Sequence[int] = ()) -> Finding:
        """`shape` is the weight's, unless the model declares this as its head."""
        later = (node for node in scope.graph.nodes[self.node.index :] if node.op == "attribute")
        owners = (node.args[0] for node in later if node.value == "data")
        if any(owner.op == "attribute" or owner in self.node.args for owner in owners):
            reason = f"after the call of {name}, its forward may change it through .data"
        elif shape and shape[0] <= shape[1]:
            reason = f"{name} is a classifier, whose logits take no more room than its input"
        else:
            return Finding("loss", self, _WHEN)
        return Finding("loss", reason=reason)

    @classmethod
    def _around_head(cls, node: Node, scope: Scope, labels: str) -> Finding | None:
        """For the call of a submodule that is not given the labels, if the model's head is inside it."""
        head, callee = _declared_head(scope.module), scope.resolve(node.callee)
        inside = () if head in (None, callee) else callee.named_modules(prefix=scope.attribute(node.callee))
        path = next((path for path, module in inside if module is head), None)
        if path is None or any(getattr(part, "id", None) == labels for part in ast.walk(node.syntax)):
            return None
        *names, head_name = path.split(".")
        modules = [scope.module.get_submodule(".".join(names[: end + 1])) for end in range(len(names))]
        if not _calls(modules[-1], head_name):
            return Finding("loss", reason=f"no call of {path} can be found in the forward that holds it")
        way = tuple(zip(names, map(type, modules), strict=True)), head_name
        return _refusal(path, head) or Finding("loss", cls(node, labels, way=way), _WHEN, announced_head=head)

    @classmethod
    def suspect(cls, scope: Scope, reason: str) -> Iterator[Finding]:
        if _has_loss(scope):
            yield Finding("loss", reason=reason)

    def rewrite(self, patch: Patch) -> None:
        node, labels = self.node, self.labels
        if self.way is not None:
            announce = patch.name(announcer(*self.way))
            patch.replace_syntax(node.syntax.func, f"{announce}(MODULE, ORIGINAL, {labels})")
        elif node.op == "call":
            call = patch.name(call_inner_head if self.announced else call_head)
            patch.replace(node, f"{call}(MODULE, CALLEE, {labels}, ARG0)")
        else:
            call = f"{patch.name(gemm_head(node.value.guard()))}(MODULE, CALLEE, {labels}"
            if node.op == "linear":
                patch.replace(node, f"{call}, None, {', '.join(f'ARG{i}' for i in range(len(node.args)))})")
            else:  # A view of the weight would share its memory, and so is taken only if it is needed.
                transpose, weight = patch.function_of(node.args[1]), node.args[1].operands[0]
                patch.replace(node, f"{call}, {transpose}, ARG0, WEIGHT)", WEIGHT=weight)


@dataclass(frozen=True)
class LossFunction(Fusion):
    """transformers' `self.loss_function(logits, labels, ...)`."""

    ops = ("call",)

    @classmethod
    def match(cls, node: Node, scope: Scope) -> Finding | None:
        fits = scope.attribute(node.callee) == "loss_function" and _named_labels(scope) == "labels"
        has_head = fits and _declared_head(scope.module) is not None
        return Finding(None, cls(node), serves="loss") if has_head else None

    def rewrite(self, patch: Patch) -> None:
        counted = patch.local("counted", f"{patch.name(count_labels)}(labels)")
        patch.replace_syntax(self.node.syntax.func, f"{patch.name(loss_function_for)}(ORIGINAL, {counted})")


def missed_loss(scope: Scope) -> Iterator[Finding]:
    """For a forward in which no head was found."""
    if not _has_loss(scope):
        return
    head, calls = _declared_head(scope.module), scope.graph.with_op("call")
    if head is None and hasattr(scope.module, "get_output_embeddings"):
        reason = "it has no output embeddings, and so no language model's head"
    elif head is not None and all(scope.resolve(call.callee) is not head for call in calls):
        reason = "its forward does not call the head itself"
    else:
        reason = "its logits do not go from a linear layer of its own to a cross entropy in one function"
    yield Finding("loss", reason=reason)


def _weight_of(node: Node, scope: Scope) -> Any:
    """The module's matrix in `linear(x, weight)` or `x @ weight.T`."""
    is_gemm = node.op in ("linear", "matmul") and len(node.args) > 1
    if not is_gemm or node.keywords or any(each.op == "starred" for each in node.args):
        return None
    weight = node.args[1]
    if node.op == "matmul":
        axes = {each.value if each.op == "constant" else None for each in weight.arguments[1:]}
        is_transposed = weight.op == "t" or (weight.op == "transpose" and axes in ({0, 1}, {-1, -2}))
        if not is_transposed or weight.syntax is not node.operands[1]:
            return None
        weight = weight.args[0]
    found = scope.resolve(weight) if scope.path(weight) else None
    return found if isinstance(found, Tensor) and _rank(found) == 2 else None


def _named_labels(scope: Scope) -> str | None:
    inputs = [node for node in scope.graph.with_op("input") if node.name[0] in _LABELS]
    return min(_parameters(scope, inputs), key=_LABELS.index, default=None) if inputs else None


def _labels_of_loss(head: Node, scope: Scope) -> str | None:
    """The parameter with the labels, if the value may reach a cross entropy before any other GEMM."""
    reached, later = [head], scope.graph.nodes[head.index + 1 :]
    # The last layer's result may get there in a way that the graph does not show, as through an attribute.
    is_last = not any(_is_linear(node, scope) for node in later)
    losses = (node for node in later if is_last and _is_loss(node, scope))
    for user in chain((user for node in reached for user in node.users), losses):
        if _is_loss(user, scope):
            targets = (each for each in user.arguments if each not in reached)
            names = sorted(_parameters(scope, targets), key=_parameters(scope, [head]).__contains__)
            return _named_labels(scope) or next(iter(names), "True")
        if not _has_matrix(scope.resolve(user.callee)) and user.op not in ("linear", "matmul", *_SIZES):
            # A method or a store may also put it into a container.
            owners = user.callee.args if user.callee else user.args[:1] if user.op == "barrier" else []
            reached += [each for each in (user, *owners) if each not in reached and not each.name]
    return None


def _parameters(scope: Scope, values: Iterable[Node]) -> list[str]:
    """Those from which the values are computed, the nearest first, but for any that the function deletes."""
    reached = list(values)
    for node in reached:
        reached += [each for each in (node.callee, *node.arguments) if each and each not in reached]
    deletions = (node.syntax for node in scope.graph.nodes if isinstance(node.syntax, ast.Delete))
    absent = {*scope.parameters, *(ast.unparse(name) for each in deletions for name in each.targets)}
    return [node.name[0] for node in reached if node.op == "input" and node.name[0] not in absent]


def _is_loss(call: Node, scope: Scope) -> bool:
    for source in call.callee.sources() if call.callee else ():
        named = source.callee if source.op == "call" and source.callee else source  # As in `Loss()(x, y)`.
        if named.name and named.name[-1] in (*_LOSSES, "loss_function"):
            return True
    if (callee := scope.resolve(call.callee)) is None:  # A compiled module has no truth value.
        callee = scope.method(call.callee)
    names = callee.__code__.co_names if isinstance(callee, FunctionType) else ()
    has_head = any(_has_matrix(children(scope.module).get(name)) for name in names)
    return not has_head and _makes_loss(scope.module, callee)


def _is_linear(node: Node, scope: Scope) -> bool:
    return isinstance(innermost(scope.resolve(node.callee)), nn.Linear) or _weight_of(node, scope) is not None


def _has_matrix(layer: object) -> bool:
    return isinstance(layer, nn.Module) and any(_rank(each) > 1 for each in layer.parameters())


def _rank(weight: Tensor) -> int:
    return 0 if nn.parameter.is_lazy(weight) else weight.dim()


def _makes_loss(owner: nn.Module, callee: Any, depth: int = _HELPER_DEPTH) -> bool:
    """Whether it is a cross entropy, or a function or a module without weights that names one."""
    if isinstance(callee, nn.CrossEntropyLoss) or callee is functional.cross_entropy:
        return True
    if isinstance(callee, nn.Module) and next(callee.parameters(), None) is None:
        owner, callee = callee, forward_of(type(callee))
    function = inspect.unwrap(callee) if isinstance(callee, (FunctionType, staticmethod)) else None
    if not isinstance(function, FunctionType):
        return False
    names = {name for code in code_objects(function.__code__) for name in code.co_names} if depth else set()
    if function.__name__ in _LOSSES or names & {*_LOSSES}:
        return True
    for name in names:
        own = children(owner).get(name, vars(owner).get(name))
        inner = getattr(type(owner), name, function.__globals__.get(name)) if own is None else own
        if _makes_loss(owner, inner, depth - 1):
            return True
    return False


def _has_loss(scope: Scope) -> bool:
    """Whether it is a model that makes a loss. A wrapper leaves the entry to the model inside."""
    module = scope.module
    has_layers = children(module) and next(module.parameters(), None) is not None
    if has_layers and _makes_loss(module, scope.function):
        return True
    if not _takes_labels(scope.function) or (head := _declared_head(module)) is None:
        return False
    inside = (each for each in module.modules() if each is not module)
    return not any(_takes_labels(forward_of(type(each))) and _declared_head(each) is head for each in inside)


def _declared_head(model: Any) -> Any:
    try:
        head = model.get_output_embeddings()
    except (AttributeError, NotImplementedError):
        return None
    return head if isinstance(head, nn.Module) else None


def _takes_labels(forward: Any) -> bool:
    code = getattr(inspect.unwrap(forward), "__code__", None)
    return code is not None and any(name in code.co_varnames for name in _LABELS)


def _calls(owner: nn.Module, child: str) -> bool:
    try:
        calls = graph_of(forward_of(type(owner))).with_op("call")
    except LookupError:
        return False
    return any(call.is_unary_call and call.callee and call.callee.name[1:] == (child,) for call in calls)


def _refusal(name: str, head: nn.Module) -> Finding | None:
    if issubclass(cls := type(innermost(head)), nn.Linear) and forward_of(cls) is nn.Linear.forward:
        return None
    return Finding("loss", reason=f"{name} is a {cls.__module__}.{cls.__name__}, not a plain linear layer")
