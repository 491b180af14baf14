"""What a rule is, what it may ask about the module whose forward it reads, and what it reports."""

import ast
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from types import FunctionType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from torch import nn

from ..._compat.modules import children, own_parameters
from ...recognize import Formula, Recognizer
from ..linear.groups import is_projection
from ..repository import Kernel
from .graph import Graph, Node
from .lift import global_value

if TYPE_CHECKING:
    from .patch import Patch


class Helper(NamedTuple):
    """A method or function that a forward names at `node`, and that is rewritten with it."""

    node: Node
    function: FunctionType
    graph: Graph
    is_method: bool  # Of the module.
    is_bound: bool  # To the module or to a class.
    holder: nn.Module | None  # That `kernels` has made of the function.
    is_of_object: bool = False  # The `__call__` of what `node` names, such as an attention processor.


@dataclass(frozen=True)
class Fusion(ABC):
    """A subclass is a rule, and an instance is one match of it. Equal layers must give equal instances."""

    ops: ClassVar[tuple[str, ...]]  # Those of the nodes that `match` is shown.
    can_torch_compile: ClassVar[bool] = True

    node: Node
    helpers: tuple[Helper, ...] = field(default=(), kw_only=True)  # The way from the forward to its graph.
    kernel: Kernel | None = field(default=None, kw_only=True)  # A user's, to call in place of the operator.

    @classmethod
    @abstractmethod
    def match(cls, node: Node, scope: "Scope") -> "Finding | None":
        """None if the pattern is not even near."""

    @abstractmethod
    def rewrite(self, patch: "Patch") -> None:
        """What this puts in must check on each call that it still applies."""

    @property
    def claims(self) -> Collection[Node]:
        """The nodes that no later rule may have."""
        return [self.node]

    @classmethod
    def suspect(cls, scope: "Scope", reason: str) -> Iterator["Finding"]:
        """What may have been missed in a forward that has no graph, for `reason`."""
        return iter(())


class Wrapper(NamedTuple):
    """A decorator for a forward. One that `is_inside` goes within its own, and so within any checkpoint."""

    decorate: Callable[[Any], Any]
    is_inside: bool


@dataclass(frozen=True)
class Finding:
    """A fusion, or the reason why there is none."""

    kind: str | None  # The layer name. None for a fusion that only extends another entry of the report.
    fusion: Fusion | None = None
    reason: str = ""
    # The submodule whose work is taken over, and a remark for its entry in the report.
    child: str | None = None
    note: str = ""
    # For a fusion that is made only beside a built-in kernel of one of these kinds, in the same forward.
    # That kernel's entry gets the remark.
    beside: tuple[str, ...] = ()
    # For a fusion with no entry of its own, the built-in kernel in another module without which it is idle.
    serves: str | None = None
    # The function that a user's kernel layer stands in for, unless it is the whole forward.
    function: Callable[..., Any] | None = None
    is_whole_forward: bool = False
    why_not_mapped: str = "the mapped kernel would replace the whole forward, which does more than that"
    # The head, somewhere below the module, that the fusion tells of the labels.
    announced_head: nn.Module | None = None


@dataclass(frozen=True)
class Scope:
    """What the names in one function of a module refer to now. A fusion checks again when it runs."""

    module: nn.Module
    recognizer: Recognizer
    formulas: Mapping[nn.Module, Formula]  # Of the modules that get a built-in layer.
    announced_heads: Collection[nn.Module]  # Of the fusions in the modules above this one.
    function: Any
    graph: Graph
    # For each parameter that is the module or a part of it, the attributes that lead there.
    parameters: Mapping[str, tuple[str, ...]]
    helpers: tuple[Helper, ...] = ()
    claimed: set[Node] = field(default_factory=set)

    def path(self, node: Node | None) -> tuple[str, ...] | None:
        """("a", "b") for `self.a.b`."""
        if node is None or not node.name or node.name[0] not in self.parameters:
            return None
        return *self.parameters[node.name[0]], *node.name[1:]

    def attribute(self, node: Node | None) -> str | None:
        """`a` for `self.a`."""
        return path[0] if (path := self.path(node)) and len(path) == 1 else None

    def resolve(self, node: Node | None) -> Any:
        """The value of a global or of an attribute of the module, without running a property; or None."""
        if node is None or not node.name:
            return None
        if (path := self.path(node)) is None:
            is_local = node.name[0] in self.function.__code__.co_varnames
            return None if is_local else global_value(self.function, node.name)
        value: Any = self.module
        for name in path:
            if not isinstance(value, nn.Module):
                return None
            tables = (table for table in (children(value), own_parameters(value)) if name in table)
            value = next(tables, {name: None})[name] if name not in vars(value) else vars(value)[name]
        return value

    def child_of_kind(self, call: Node, kind: str) -> str | None:
        """The name of the submodule that is called on one tensor there, if it has that built-in layer."""
        is_call = call.op == "call" and call.is_unary_call and not call.keywords
        name = self.attribute(call.callee) if is_call else None
        return name if name and self.has_kind(name, kind) else None

    def linear(self, call: Node) -> str | None:
        """The name of the linear layer that is called on one tensor there, if that is a direct submodule."""
        fits = call.is_unary_call and not call.keywords and self.method(call.callee) is None
        return self.attribute(call.callee) if fits and is_projection(self.resolve(call.callee)) else None

    def may_skip(self, nodes: Collection[Node]) -> bool:
        """Whether they bind no variable, and call through none: their callees can be looked up earlier."""
        code, calls = self.function.__code__, (node.syntax for node in nodes if node.callee)
        variables = {name for name in code.co_varnames + code.co_cellvars if self.parameters.get(name) != ()}
        binds = any(isinstance(part, ast.NamedExpr) for node in nodes for part in ast.walk(node.syntax))
        return not binds and variables.isdisjoint(ast.unparse(call.func).partition(".")[0] for call in calls)

    def has_kind(self, child: str, kind: str) -> bool:
        formula = self.formulas.get(children(self.module).get(child))  # type: ignore[arg-type]
        return formula is not None and formula.kind == kind

    def method(self, node: Node | None) -> Any:
        """What the module's class has for `self.a`, unless the instance hides it."""
        name = self.attribute(node) or ""
        return None if name in vars(self.module) else inspect.getattr_static(type(self.module), name, None)
