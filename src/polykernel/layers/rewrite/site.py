"""What a rule is: a kind of place in a forward, which it can find, examine and rewrite."""

import ast
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar

from torch import nn

from ...recognize import Formula, Recognizer
from ..repository import Kernel
from .patch import Patch


@dataclass(frozen=True)
class Edit:
    """The rewriting of the site with this number among all the sites of a forward. It can be pickled."""

    site: int
    detail: Hashable
    kernel: Kernel | None = None  # A user's kernel layer, to call in place of the operator.


@dataclass(frozen=True)
class Finding:
    """An edit, or the reason why there is none."""

    kind: str | None  # The layer name. None for a fusion that only extends what `child` already is.
    edit: Edit | None = None
    reason: str = ""
    # The submodule whose work is taken over, and a remark for its entry in the report.
    child: str | None = None
    note: str = ""
    # For a fusion that is made only beside a built-in kernel of one of these kinds, in the same forward.
    # That kernel's entry gets the remark.
    beside: tuple[str, ...] = ()
    # The function that a user's kernel layer stands in for, unless it is the whole forward.
    function: Callable[..., Any] | None = None
    is_whole_forward: bool = False
    why_not_mapped: str = "the mapped kernel would replace the whole forward, which does more than that"
    # The head, somewhere below the module, that the edit tells of the labels.
    announced_head: nn.Module | None = None


@dataclass(frozen=True)
class Scope:
    """What the names in one module's forward refer to."""

    module: nn.Module
    recognizer: Recognizer
    formulas: Mapping[nn.Module, Formula]  # Of the modules that get a built-in layer.
    announced_heads: Collection[nn.Module]  # Of the edits to the modules above this one.

    @property
    def function(self) -> Any:
        return inspect.unwrap(type(self.module).forward)

    def attribute(self, name: tuple[str, ...]) -> str | None:
        """`a` for `self.a`."""
        code = self.function.__code__
        return name[1] if len(name) == 2 and code.co_argcount and name[0] == code.co_varnames[0] else None

    def resolve(self, name: tuple[str, ...]) -> Any:
        """The value of `self.a`, of a global, or of a name in an imported module. Otherwise None."""
        if attribute := self.attribute(name):
            return self.module._modules.get(attribute) or vars(self.module).get(attribute)
        code = self.function.__code__
        if not name or name[0] in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            return None
        value = self.function.__globals__.get(name[0])
        for part in name[1:]:
            value = vars(value).get(part) if isinstance(value, ModuleType) else None
        return value

    def children_of_kind(self, kind: str) -> list[str]:
        children = self.module.named_children()
        return [
            name for name, child in children if child in self.formulas and self.formulas[child].kind == kind
        ]


class Site(ABC):
    """One place in a forward. What `rewrite` puts there must check on each call that it still applies."""

    can_torch_compile: ClassVar[bool] = True
    node: ast.expr

    @property
    def nodes(self) -> list[ast.expr]:
        """The expressions that are replaced. Only one site gets each."""
        return [self.node]

    @classmethod
    @abstractmethod
    def find(cls, function: ast.FunctionDef) -> Iterator["Site"]:
        """The places that have the right syntax."""

    @classmethod
    @abstractmethod
    def suspect(cls, scope: Scope, reason: str) -> Iterator[Finding]:
        """What may have been missed in a forward that cannot be rewritten for `reason`."""

    @abstractmethod
    def examine(self, scope: Scope, number: int) -> Finding | None:
        """What the names at this place compute, for one module. None if it is no candidate at all."""

    @abstractmethod
    def rewrite(self, patch: Patch, edit: Edit, receiver: str) -> None:
        """`receiver` is the forward's name for `self`."""
