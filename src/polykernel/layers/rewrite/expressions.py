"""An expression of one tensor, such as `F.relu(h).square()`, as a function that recognition can examine."""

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
    code = _compiled(ast.unparse(body), outer.__code__.co_filename, syntax.lineno)
    return function_in(outer, code), operands[0]


@lru_cache(maxsize=512)
def _compiled(body: str, filename: str, line: int) -> CodeType:
    tree = ast.increment_lineno(ast.parse(f"lambda {_ARGUMENT}: {body}"), line - 1)
    return [*code_objects(compile(tree, filename, "exec", dont_inherit=True))][1]


class _Extraction:
    def __init__(self, outer: FunctionType) -> None:
        self.operands: list[ast.expr] = []
        self.steps: list[str] = []
        self._outer, code = outer, outer.__code__
        self._locals = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}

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
