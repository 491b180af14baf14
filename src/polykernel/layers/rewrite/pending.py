"""Operations that wait for the last one of their expression, where a fusion runs them all or each in turn."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.compiler import is_compiling

from ...runtime import KERNEL_DTYPES
from ...runtime.program import PLAIN_TENSORS
from ..built_in import fusable_formula
from .effects import between
from .fusion import Fusion, Scope
from .graph import Node, other_use
from .patch import Patch

_CASTS = ("type_as", "to", "type")


class Pending:
    """`callee(*args)`. `parts` are the arguments in the pattern's order, or a layer's input and formula."""

    __slots__ = ("args", "callee", "parts", "result", "role")

    def __init__(self, role: str, callee: Any, args: tuple[Any, ...], parts: tuple[Any, ...]) -> None:
        self.role, self.callee, self.args, self.parts = role, callee, args, parts
        self.result: Any = None


def force(value: Any) -> Any:
    """What the model's own code makes of it. That runs only once."""
    if type(value) is not Pending:
        return value
    if value.result is None:
        value.result = value.callee(*map(force, value.args))
    return value.result


def parts_of(value: Any, role: str) -> tuple[Any, ...] | None:
    return value.parts if type(value) is Pending and value.role == role else None


def before_cast(last: Any) -> tuple[Any, torch.dtype | None]:
    """What is cast, and the dtype if a kernel can write it. The cast must still run, for the device."""
    if (cast := parts_of(last, "cast")) is None:
        return last, None
    dtype = cast[1].dtype if type(cast[1]) in PLAIN_TENSORS else cast[1]
    return cast[0], dtype if isinstance(dtype, torch.dtype) and dtype in KERNEL_DTYPES else None


class Step(NamedTuple):
    """A node of a pattern. A layer's `role` is its kind. A compiled graph is left to fuse by itself."""

    node: Node
    role: str
    is_swapped: bool = False

    def defer(self, patch: Patch) -> None:
        operands = ", ".join(f"ARG{index}" for index in range(len(self.node.args)))
        deferrer = self._layer() if self.node.op == "call" else self._operation()
        patch.replace(self.node, f"{patch.name(deferrer)}(CALLEE, {operands})")

    def _operation(self) -> Callable[..., Any]:
        role, order, is_torchs = self.role, -1 if self.is_swapped else 1, self.node.value.guard()

        def defer(callee: Any, *args: Any) -> Any:
            if is_compiling() or not is_torchs(callee):
                return callee(*[force(each) for each in args])
            return Pending(role, callee, args, args[::order])

        return defer

    def _layer(self) -> Callable[..., Any]:
        kind = self.role

        def defer(callee: Any, x: Any) -> Any:
            if is_compiling() or type(formula := fusable_formula(callee, kind)) is str:
                return callee(force(x))
            return Pending(kind, callee, (x,), (x, formula))

        return defer


@dataclass(frozen=True)
class Expression(Fusion):
    """`node` is the last of its steps."""

    steps: tuple[Step, ...]

    @property
    def claims(self) -> Collection[Node]:
        return [step.node for step in self.steps]

    def finish(self, patch: Patch, template: str) -> None:
        for step in self.steps:
            step.defer(patch)
        patch.replace(self.node, template)


def may_wait(scope: Scope, node: Node, user: Node, last: Node, own: Collection[Node] = ()) -> bool:
    """Whether only `user` needs the node's value, and nothing up to `last` can change its operands."""
    if node.in_place or node.keywords or node in scope.claimed or node.arms != user.arms:
        return False
    return not other_use((node,), user) and not any(between(scope, node.index + 1, last, own))


def only_user(scope: Scope, node: Node, ops: Collection[str]) -> Node | None:
    match node.uses():
        case [user] if user.op in ops and user in node.users and not (user.in_place or user.keywords):
            return user if user not in scope.claimed and may_wait(scope, node, user, user) else None
    return None


def cast_after(scope: Scope, node: Node) -> list[Step]:
    cast = only_user(scope, node, _CASTS)
    return [Step(cast, "cast")] if cast and cast.is_binary and cast.args[0] is node else []


def widening(scope: Scope, node: Node, user: Node, last: Node, own: Collection[Node] = ()) -> list[Step]:
    is_cast = node.op == "float" and len(node.args) == 1
    return [Step(node, "float")] if is_cast and may_wait(scope, node, user, last, own) else []
