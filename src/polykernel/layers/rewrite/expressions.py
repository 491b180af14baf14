"""An expression, such as `F.relu(h).square()`, as a function that recognition can examine."""

import ast
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

from ...recognize.bytecode import code_objects
from .lift import global_value
from .local_functions import function_in

_NONLINEAR = {"relu", "sigmoid", "tanh", "erf"}
_CALLS = {*_NONLINEAR, "square", "pow", "sqrt"}
_ARGUMENT = "_polykernel_x"


def as_function(syntax: Any, outer: FunctionType) -> tuple[FunctionType, ast.expr] | None:
    """With the operand, which is one variable or else occurs once. None unless it could be an activation."""
    if not isinstance(syntax, (ast.BinOp, ast.Call)):
        return None
    extraction = _Extraction(outer)
    body, operands = extraction.of(syntax), extraction.operands
    is_one = len(operands) == 1 or (
        all(isinstance(each, ast.Name) for each in operands) and len({*map(ast.unparse, operands)}) == 1
    )
    if not is_one or len(extraction.steps) < 2 or _NONLINEAR.isdisjoint(extraction.steps):
        return None
    code = _compiled(f"lambda {_ARGUMENT}: {ast.unparse(body)}", outer.__code__.co_filename, syntax.lineno)
    return function_in(outer, code), operands[0]


def as_rotation(syntax: Any, outer: FunctionType) -> tuple[FunctionType, list[ast.expr]] | None:
    """For `x * cos + turn(x) * sin` of three variables and a global, with those variables as operands."""
    if not isinstance(syntax, ast.BinOp) or not isinstance(syntax.op, ast.Add):
        return None
    terms = [each for each in (syntax.left, syntax.right) if isinstance(each, ast.BinOp)]
    factors = [each for term in terms if isinstance(term.op, ast.Mult) for each in (term.left, term.right)]
    variables = {each.id: each for each in factors if isinstance(each, ast.Name)}
    local = _local_names(outer)
    match [each for each in factors if not isinstance(each, ast.Name)]:
        case [ast.Call(ast.Name(turn), [ast.Name(x)], [])] if len(variables) == 3 and x in variables:
            if turn not in local and variables.keys() <= local:
                names = sorted(variables, key=lambda name: name != x)
                text = f"lambda {', '.join(names)}: {ast.unparse(syntax)}"
                code = _compiled(text, outer.__code__.co_filename, syntax.lineno)
                return function_in(outer, code), [variables[name] for name in names]
    return None


def _local_names(function: FunctionType) -> set[str]:
    code = function.__code__
    return {*code.co_varnames, *code.co_cellvars, *code.co_freevars}


@lru_cache(maxsize=512)
def _compiled(text: str, filename: str, line: int) -> CodeType:
    tree = ast.increment_lineno(ast.parse(text), line - 1)
    return [*code_objects(compile(tree, filename, "exec", dont_inherit=True))][1]


class _Extraction:
    def __init__(self, outer: FunctionType) -> None:
        self.operands: list[ast.expr] = []
        self.steps: list[str] = []
        self._outer, self._locals = outer, _local_names(outer)

    def of(self, syntax: ast.expr) -> ast.expr:
        """A copy, with the function's argument in the place of each operand."""
        match syntax:
            case ast.Constant():
                return syntax
            case ast.Attribute() if isinstance(self._global(syntax), float):  # As `math.pi` is.
                return syntax
            case ast.BinOp(left, symbol, right):
                self.steps.append("arithmetic")
                return ast.BinOp(self.of(left), symbol, self.of(right))
            case ast.Call(ast.Attribute(owner, name), args, []) if name in _CALLS:
                is_function = isinstance(self._global(owner), ModuleType)
                if all(
                    type(each) is not ast.Starred if is_function else type(each) is ast.Constant
                    for each in args
                ):
                    self.steps.append(name)
                    inside = self._operand if name == "relu" else self.of  # It may be given any sum.
                    owner = owner if is_function else inside(owner)
                    return ast.Call(ast.Attribute(owner, name), [*map(inside, args)], [])
        return self._operand(syntax)

    def _operand(self, syntax: ast.expr) -> ast.expr:
        self.operands.append(syntax)
        return ast.Name(_ARGUMENT)

    def _global(self, syntax: ast.expr) -> Any:
        name: tuple[str, ...] = ()
        while isinstance(syntax, ast.Attribute):
            name, syntax = (syntax.attr, *name), syntax.value
        is_global = isinstance(syntax, ast.Name) and syntax.id not in self._locals
        return global_value(self._outer, (syntax.id, *name)) if is_global else None  # type: ignore[attr-defined]
