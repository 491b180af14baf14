"""Edits to a function's syntax tree, collected from all fusions and then applied to a copy of it."""

import ast
import copy
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from .graph import Node, Path

MODULE = "_polykernel_module"


class Deferred(NamedTuple):
    """Stands for `callee(input)` on the way to its only user, which may fuse the call or `compute` it."""

    callee: Any
    input: Any
    formula: Any
    view: Any  # Of the input, taken as the result's would have been.
    steps: tuple[Callable[[Any], Any], ...] = ()  # Those that take it.


def compute(value: Any) -> Any:
    """The result that `value` stands for, if it is deferred."""
    if type(value) is not Deferred:
        return value
    result = value.callee(value.input)
    for step in value.steps:
        result = step(result)
    return result


def _then(value: Any, step: Callable[[Any], Any]) -> Any:
    if type(value) is not Deferred:
        return step(value)
    return Deferred(value[0], value[1], value[2], step(value[3]), (*value[4], step))


def take(callee: Any, input: Any, made: Any, _: None = None) -> Any:
    """`callee(input)`, for a call that was moved up. `made` is None, or starts with a callee and its result.

    The last argument is a place to clear the variable that held `made`.
    """
    return made[1] if made is not None and made[0] is callee else callee(input)


class Patch:
    """A template is an expression that may name MODULE, and of the node that it replaces: ORIGINAL, CALLEE,
    ARG0, ARG1 and so on. An operation's CALLEE is a function of its operands, whatever its spelling.
    """

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self._variables, self._locals = 0, dict[str, str]()
        self._changes: dict[ast.AST, list[Callable[[Any], Any]]] = defaultdict(list)
        self._copies: dict[ast.AST, Any] = {}

    def variable(self) -> str:
        """A name that the function does not use."""
        self._variables += 1
        return f"_polykernel_{self._variables}"

    def name(self, value: Any) -> str:
        """The name under which the rewritten function sees `value`."""
        self.values[name := self.variable()] = value
        return name

    def local(self, name: str, value: str) -> str:
        """A variable that all who ask for `name` share. It is set to `value` as each call begins."""
        self._locals[name := f"_polykernel_{name}"] = value
        return name

    def replace(self, node: Node, template: str, **more: ast.expr) -> None:
        parts = {f"ARG{index}": operand for index, operand in enumerate(node.operands)} | more
        if node.callee is not None:
            parts["CALLEE"] = node.syntax.func
        elif "CALLEE" in template:
            function = ast.Name(self.name(node.value.function), ast.Load())
            parts["CALLEE"] = ast.copy_location(function, node.syntax)
        self.replace_syntax(node.syntax, template, **parts)

    def replace_original(self, node: Node, template: str) -> None:
        """What the other templates for that node get as ORIGINAL."""
        self.replace(node, template)
        changes = self._changes[node.syntax]
        changes.insert(0, changes.pop())

    def replace_syntax(self, syntax: ast.AST, template: str, **parts: ast.expr) -> None:
        def change(current: Any) -> Any:
            filling = {name: self.apply(part) for name, part in parts.items()} | {"ORIGINAL": current}
            result = _Fill(filling, syntax).visit(ast.parse(template, mode="eval").body)
            if isinstance(syntax, ast.AugAssign):
                return ast.copy_location(ast.Assign([syntax.target], result), syntax)
            return result

        self._changes[syntax].append(change)

    def carry(self, path: Path, user: Node) -> None:
        """For a call that is moved down: let a `Deferred` go along the path, and only to `user`."""
        for view in (node for node in path[1:] if node.op != "phi"):
            self.replace(view, f"{self.name(_then)}(ARG0, {self.function_of(view)})")
        for arm in user.arms[len(path[-1].arms) :]:
            other_arm = ("orelse", "body")[arm.side]
            for name in (name for name, value in arm.variables.items() if value is path[-1]):
                self._insert(arm.syntax, other_arm, f"{name} = {self.name(compute)}({name})")

    def function_of(self, view: Node) -> str:
        """A lambda that takes the same view of its argument. The view's other arguments are constants."""
        if isinstance(view.syntax, ast.Attribute):
            return f"lambda x: x.{view.syntax.attr}"
        constants = [repr(each.value) for each in view.args[1:]]
        constants += (f"{name}={each.value!r}" for name, each in view.keywords.items())
        if view.callee is None:
            return f"lambda x: x.{view.value.method}({', '.join(constants)})"
        return f"lambda x: {'.'.join(view.callee.name)}(x, {', '.join(constants)})"

    def finish(self, tree: ast.FunctionDef, is_method: bool) -> ast.FunctionDef:
        """The edited copy. A function that is no method gets the module as a new first parameter."""
        for name, value in self._locals.items():
            self._insert(tree, "body", f"{name} = {value}")
        if is_method:
            self._insert(tree, "body", f"{MODULE} = {[*tree.args.posonlyargs, *tree.args.args][0].arg}")
        result: ast.FunctionDef = self.apply(tree)
        if not is_method:
            result.args.posonlyargs.insert(0, ast.copy_location(ast.arg(MODULE), tree))
        return result

    def apply(self, syntax: Any) -> Any:
        if isinstance(syntax, list):
            return [self.apply(each) for each in syntax]
        if isinstance(syntax, ast.AST) and syntax not in self._copies:
            result = copy.copy(syntax)
            for field, value in ast.iter_fields(syntax):
                setattr(result, field, self.apply(value))
            for change in self._changes.get(syntax, ()):
                result = change(result)
            self._copies[syntax] = result
        return self._copies[syntax] if isinstance(syntax, ast.AST) else syntax

    def _insert(self, statement: ast.AST, block: str, text: str) -> None:
        def change(current: Any) -> Any:
            getattr(current, block).insert(0, _Fill({}, statement).visit(ast.parse(text).body[0]))
            return current

        self._changes[statement].append(change)


class _Fill(ast.NodeTransformer):
    """Substitutes placeholders, and gives the rest the position of the code it replaces, for tracebacks."""

    def __init__(self, filling: dict[str, ast.expr], origin: ast.AST) -> None:
        self._filling = filling
        self._origin = origin

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Name):
            if node.id in self._filling:
                return self._filling[node.id]
            node.id = MODULE if node.id == "MODULE" else node.id
        return ast.copy_location(self.generic_visit(node), self._origin)
