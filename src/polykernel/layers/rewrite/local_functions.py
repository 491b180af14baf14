"""Functions that a forward defines or imports by itself, and so calls through a variable."""

import ast
import sys
from contextlib import suppress
from functools import lru_cache
from importlib.util import resolve_name
from types import CodeType, FunctionType
from typing import Any

from .fusion import Scope
from .graph import Node


def nested_function(call: Node, scope: Scope) -> FunctionType | None:
    """A function like the callee, if that can only be a `def` that sees just its arguments and globals."""
    if (callee := call.callee) is None or not _is_bound_by(call, ast.FunctionDef):
        return None
    definition = callee.syntax
    has_defaults = definition.args.defaults or any(definition.args.kw_defaults)
    if definition.name != call.syntax.func.id or definition.decorator_list or has_defaults:
        return None
    if any(user.callee is not callee or callee in user.arguments for user in callee.uses()):
        return None
    for code in (each for each in scope.function.__code__.co_consts if isinstance(each, CodeType)):
        if (code.co_name, code.co_firstlineno) == (
            definition.name,
            definition.lineno,
        ) and not code.co_freevars:
            return function_in(scope.function, code)
    return None


def imported_function(call: Node, scope: Scope) -> Any:
    """What a `from ... import` in the forward would give the callee now. Nothing is imported for it."""
    if call.callee is None or not _is_bound_by(call, ast.ImportFrom):
        return None
    statement = call.callee.syntax
    names = {each.asname or each.name: each.name for each in statement.names}
    with suppress(ImportError, KeyError):
        home = "." * statement.level + (statement.module or "")
        home = resolve_name(home, scope.function.__globals__.get("__package__"))
        return vars(sys.modules[home])[names[call.syntax.func.id]]
    return None


@lru_cache(maxsize=512)  # Equal layers must get the same function.
def function_in(outer: FunctionType, code: CodeType) -> FunctionType:
    return FunctionType(code, outer.__globals__)


def _is_bound_by(call: Node, statement: type) -> bool:
    is_unknown = call.callee is not None and call.callee.op == "undefined"
    return is_unknown and isinstance(call.callee.syntax, statement) and isinstance(call.syntax.func, ast.Name)  # type: ignore[union-attr]
