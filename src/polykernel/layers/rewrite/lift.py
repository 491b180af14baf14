"""From a function's syntax tree to its def-use graph."""

import ast
import builtins
import inspect
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from ..decorators import wrapper_chain
from .graph import Arm, Graph, Node
from .operations import BUILTINS, FRESH, FUNCTIONS, METADATA, METHODS, SYMBOLS, VIEWS, Spelling
from .source import source_of

Variables = dict[str, Node]

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.GeneratorExp)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp)  # These run at once.
_OPS = {ast.Subscript: "getitem", ast.Starred: "starred", ast.Yield: "barrier", ast.YieldFrom: "barrier"}
# The keywords of torch's operations that can stand in each position.
_LEADING = {0: ("input",), 1: ("other", "weight"), 2: ("bias",)}
_GRAPHS: WeakKeyDictionary[FunctionType, tuple[tuple[CodeType, bool], Graph]] = WeakKeyDictionary()


def graph_of(decorated: Any, is_method: bool = True) -> Graph:
    """Raises LookupError if the function cannot be rewritten."""
    function = wrapper_chain(decorated)[-1]
    key = function.__code__, is_method
    if function not in _GRAPHS or _GRAPHS[function][0] != key:
        source = source_of(function)
        names = _mentioned(source.tree)
        if {"locals", "eval", "exec"} & names or ("vars" in names and "vars()" in ast.unparse(source.tree)):
            raise LookupError("its forward uses locals(), eval or exec")
        lifter = _Lifter(function, source.tree, is_method)
        _GRAPHS[function] = key, Graph(source, lifter.nodes, lifter.reads)
    return _GRAPHS[function][1]


def global_value(function: FunctionType, name: tuple[str, ...]) -> Any:
    """What a global or a closure's variable is now, or an attribute of a module or class there; or None."""
    value = function.__globals__.get(name[0], vars(builtins).get(name[0]))
    for free, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # An empty cell.
            value = cell.cell_contents if free == name[0] else value
    for part in name[1:]:
        value = inspect.getattr_static(value, part, None) if isinstance(value, (ModuleType, type)) else None
    return value


class _Lifter:
    def __init__(self, function: FunctionType, tree: ast.FunctionDef, is_method: bool) -> None:
        self.nodes: list[Node] = []
        self.reads: dict[ast.AST, int] = {}
        self._function, self._is_method, self._variables = function, is_method, Variables()
        self._arms: tuple[Arm, ...] = ()
        self._loops: list[Variables] = []  # The phis of each.
        self._globals: set[Node] = set()
        self._bound: list[tuple[str, Node]] = []
        # Code that is not in the graph may read the first kind of variable, and assign the second as well.
        self._shared, self._volatile = _shared_variables(tree)
        for parameter in (each for each in ast.iter_child_nodes(tree.args) if isinstance(each, ast.arg)):
            self._bind(parameter.arg, self._add("input", parameter, name=(parameter.arg,)))
        self._block(tree.body)
        for node in (node for node in self.nodes if isinstance(node.syntax, ast.Call) and not node.callee):
            # Another object's method may share a tensor's name, and do anything to the tensors that it gets.
            if node.args and not _is_tensor(node.args[0]) and any(map(_is_tensor, node.arguments[1:])):
                node.op, node.in_place = "call", False

    def _add(self, op: str, syntax: ast.AST, args: Iterable[Node] = (), **fields: Any) -> Node:
        node = Node(op, syntax, len(self.nodes), self._arms, list(args), **fields)
        for used in filter(None, (node.callee, *node.arguments)):
            used.users.append(node)
        self.nodes.append(node)
        return node

    def _bind(self, name: str, value: Node) -> None:
        self._variables[name] = value
        self._bound.append((name, value))
        if name in self._shared:
            self._add("python", ast.Name(name), [value])

    def _visible(self) -> Variables:
        return {name: node for name, node in self._variables.items() if name not in self._shared}

    def _block(self, statements: Sequence[ast.stmt]) -> bool:
        """Whether its end can be reached."""
        return all(self._statement(statement) for statement in statements)

    def _statement(self, statement: ast.stmt) -> bool:
        match statement:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(parts)) if _pair_up(targets, parts):
                for target, value in zip(targets, [self._value(part) for part in parts], strict=True):
                    self._store(target, value)
            case ast.Assign(targets=targets, value=part):
                value = self._value(part)
                for target in targets:
                    self._store(target, value)
            case ast.AnnAssign(target=target, value=ast.expr() as part):
                self._store(target, self._value(part))
            case ast.AugAssign(target=ast.Name(id=name), op=symbol) if (type(symbol), True) in SYMBOLS:
                operands = [ast.copy_location(ast.Name(name, ast.Load()), statement), statement.value]
                self._bind(name, self._operation(statement, SYMBOLS[type(symbol), True], operands))
            case ast.Expr(value=part):
                node = self._value(part)
                if node.syntax is part and isinstance(part, ast.Call) and not node.in_place:
                    node.op = "call"  # Whatever its name, it is there for an effect.
            case ast.If(test=test, body=body, orelse=orelse):
                self._value(test)
                return self._branch(statement, partial(self._block, body), partial(self._block, orelse))
            case ast.For() | ast.While():
                self._loop(statement)
            case ast.With(items=items, body=body):
                for item in items:
                    entered = self._add("barrier", statement, [self._value(item.context_expr)])
                    if item.optional_vars:
                        self._store(item.optional_vars, entered)
                start = len(self._bound)
                self._branch(statement, lambda: self._block(body) or True)
                # It may swallow an exception, which leaves the variables as they then are. Torch's do not.
                is_torchs = all(ast.unparse(item).startswith("torch.") for item in items)
                for name, value in () if is_torchs else self._bound[start:]:
                    self._variables.setdefault(name, value)
                    self._variables[name] = self._add("phi", statement, [self._variables[name], value])
                self._add("barrier", statement)
            case ast.Return() | ast.Raise() | ast.Break() | ast.Continue():
                self._add("barrier", statement, self._values(statement))
                if isinstance(statement, (ast.Break, ast.Continue)):
                    self._repeat()
                return False
            case ast.Delete(targets=targets) if all(isinstance(each, ast.Name) for each in targets):
                self._forget(statement)
            case ast.Pass() | ast.AnnAssign():
                pass
            case _:
                self._opaque(statement)
        return True

    def _opaque(self, statement: ast.stmt) -> None:
        """A statement whose flow is not followed, such as a `try`. Its blocks are still lifted."""
        self._branch(statement, lambda: bool(self._add("barrier", statement, self._values(statement))))
        self._forget(statement)
        parts = [statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
        for part in () if isinstance(statement, SCOPES) else parts:
            for field in ("body", "orelse", "finalbody"):
                self._branch(statement, partial(self._block, getattr(part, field, ())))
                self._forget(statement)

    def _forget(self, statement: ast.stmt) -> None:
        self._variables |= {name: self._add("undefined", statement) for name in _assigned(statement)}

    def _store(self, target: ast.expr, value: Node) -> None:
        if isinstance(target, ast.Name):
            self._bind(target.id, value)
        elif isinstance(target, (ast.Tuple, ast.List)):
            for index, each in enumerate(target.elts):
                self._store(each, self._add("item", target, [value], value=index))
        elif isinstance(target, ast.Starred):
            self._store(target.value, self._add("python", target, [value]))
        else:
            self._add("barrier", target, [*self._values(target), value])

    def _branch(
        self, syntax: ast.AST, body: Callable[[], bool], orelse: Callable[[], bool] = lambda: True
    ) -> bool:
        """Lift two arms, each of which tells whether its end can be reached, and join their variables."""
        before, outer, ends = self._variables, self._arms, []
        for side, lift in enumerate((body, orelse)):
            self._variables = dict(before)
            self._arms = (*outer, Arm(syntax, side, self._visible()))
            ends += [self._variables] if lift() else []
        self._arms, self._variables = outer, {}
        for name in dict.fromkeys(name for end in ends for name in end):
            values = [end.get(name) or self._add("undefined", syntax) for end in ends]
            self._variables[name] = values[0] if values[0] is values[-1] else self._add("phi", syntax, values)
        return bool(ends)

    def _loop(self, loop: ast.For | ast.While) -> None:
        items = [self._value(loop.iter)] if isinstance(loop, ast.For) else []
        step, unset = self._add("barrier", loop, items), self._add("undefined", loop)
        phis = {name: self._add("phi", loop, [self._variables.get(name, unset)]) for name in _assigned(loop)}
        self._variables |= phis

        def body() -> bool:
            self._store(loop.target, step) if isinstance(loop, ast.For) else self._value(loop.test)
            self._repeat()
            if self._block(loop.body):
                self._repeat()
            return False

        self._loops.append(phis)
        self._branch(loop, body)
        self._loops.pop()
        self._branch(loop, partial(self._block, loop.orelse))

    def _repeat(self) -> None:
        """The loop may start again here, or end. Its phis stand for the variables in both cases."""
        for name, phi in self._loops[-1].items():
            if (value := self._variables[name]) is not phi:
                phi.args.append(value)
                value.users.append(phi)

    def _values(self, syntax: ast.AST) -> list[Node]:
        parts: Iterable[ast.AST | None] = ast.iter_child_nodes(syntax)
        if isinstance(syntax, ast.Dict):
            parts = (part for pair in zip(syntax.keys, syntax.values, strict=True) for part in pair)
        return [self._value(part) for part in parts if isinstance(part, ast.expr)]

    def _value(self, syntax: ast.expr) -> Node:
        match syntax:
            case ast.Name(id=name):
                self.reads[syntax] = len(self.nodes)
                if name in self._volatile:
                    return self._add("python", syntax)
                if name not in self._variables:
                    self._globals.add(node := self._add("global", syntax, name=(name,)))
                    return node
                return self._variables[name]
            case ast.Constant() | ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float())):
                return self._add("constant", syntax, value=ast.literal_eval(syntax))
            case ast.NamedExpr(target=target, value=part):
                self._store(target, value := self._value(part))
                return value
            case ast.Attribute(value=part):
                return self._attribute(syntax, self._value(part))
            case ast.Subscript(value=ast.Attribute() as part, slice=ast.Constant(value=int() | str() as key)):
                owner = self._value(part)
                return self._add("getitem", syntax, [owner], name=owner.name and (*owner.name, str(key)))
            case ast.BinOp(left=left, op=symbol, right=right) if (type(symbol), False) in SYMBOLS:
                return self._operation(syntax, SYMBOLS[type(symbol), False], [left, right])
            case ast.Call():
                return self._call(syntax)
            case ast.IfExp(test=test, body=body, orelse=orelse):
                self._value(test)
                return self._add("phi", syntax, self._either(syntax, body, orelse))
            case ast.BoolOp(values=[first, *rest]) | ast.Compare(left=first, comparators=[_, _, *_] as rest):
                values = [self._value(first), *(self._either(syntax, part)[0] for part in rest)]
                return self._add("python", syntax, values)
        if isinstance(syntax, (*SCOPES, *COMPREHENSIONS)):
            used = [self._variables[name] for name in sorted(_mentioned(syntax) & self._variables.keys())]
            return self._add("barrier", syntax, used)
        return self._add(_OPS.get(type(syntax), "python"), syntax, self._values(syntax))

    def _either(self, syntax: ast.expr, *parts: ast.expr) -> list[Node]:
        values: list[Node] = []

        def lift(part: ast.expr) -> bool:
            values.append(self._value(part))
            return True

        self._branch(syntax, *(partial(lift, part) for part in parts))
        return values

    def _attribute(self, syntax: ast.Attribute, owner: Node) -> Node:
        op = syntax.attr if syntax.attr in METADATA else "t" if syntax.attr in ("T", "mT") else "attribute"
        name = (*owner.name, syntax.attr) if owner.name else ()
        node = self._add(op, syntax, [owner], operands=[syntax.value], name=name, value=syntax.attr)
        if owner in self._globals:
            self._globals.add(node)
        return node

    def _operation(self, syntax: ast.AST, spelling: Spelling, operands: list[ast.expr]) -> Node:
        args = [self._value(operand) for operand in operands]
        fields = {"operands": operands, "in_place": spelling.in_place, "variables": self._visible()}
        return self._add(spelling.op, syntax, args, value=spelling, **fields)

    def _call(self, call: ast.Call) -> Node:
        callee, spelling, operands = None, None, list(call.args)
        match call.func:
            case ast.Attribute(owner, method) if method in METHODS and not self._is_namespace(owner):
                spelling, operands = METHODS[method], [owner, *operands]
            case _:
                callee = self._value(call.func)
        function = global_value(self._function, callee.name) if callee in self._globals and callee else None
        spelling = spelling or FUNCTIONS.get(id(function))
        args, keywords = [self._value(operand) for operand in operands], Variables()
        for keyword in call.keywords:
            value = self._value(keyword.value)
            operands.append(keyword.value)
            if keyword.arg is None:
                args.append(self._add("starred", keyword.value, [value]))
                spelling = None
            elif spelling and not keywords and keyword.arg in _LEADING.get(len(args), ()):
                args.append(value)
            else:
                keywords[keyword.arg] = value
        op = spelling.op if spelling and args else "call"
        flags = [keywords[name] for name in ("out", "inplace") if name in keywords]
        flags += args[1:] if op == "silu" else []  # Its second parameter is `inplace`.
        # An attribute may be any object, whose methods only share a tensor's names.
        is_foreign = callee is None and args[0].op == "attribute" and op not in ("t", "transpose")
        if is_foreign or any(flag.op != "constant" or flag.value for flag in flags):
            op = "call"
        elif any(function is each for each in BUILTINS):
            op = "python"
        fields = {"keywords": keywords, "operands": operands, "callee": callee, "variables": self._visible()}
        in_place = spelling is not None and op != "call" and spelling.in_place
        return self._add(op, call, args, value=spelling, in_place=in_place, **fields)

    def _is_namespace(self, syntax: ast.expr) -> bool:
        """Whether its attributes are other than a tensor's methods, as those of `torch` or `self` are."""
        if isinstance(syntax, ast.Name) and syntax.id in self._variables:
            return self._is_method and self._variables[syntax.id] is self.nodes[0]
        while isinstance(syntax, ast.Attribute):
            syntax = syntax.value
        return isinstance(syntax, ast.Name) and syntax.id not in self._variables


def _is_tensor(value: Node) -> bool:
    """Whether it, or what it is a view of, is the operand or result of an operation or a layer."""
    found = value.sources()
    for node in found:
        # A call of one of its own methods shows nothing.
        near = [node, *(user for user in node.uses() if user.callee or not isinstance(user.syntax, ast.Call))]
        layers = (each.callee for each in near if each.is_unary_call)
        if any(each.op in FRESH for each in near) or any(each and len(each.name) > 1 for each in layers):
            return True
        found += [each for each in node.args[0].sources() if each not in found] if node.op in VIEWS else []
    return False


def _pair_up(targets: list[ast.expr], parts: list[ast.expr]) -> bool:
    return len(targets) == len(parts) and not any(type(each) is ast.Starred for each in (*targets, *parts))


def _mentioned(syntax: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(syntax) if isinstance(node, ast.Name)}


def _assigned(syntax: ast.AST) -> list[str]:
    """The variables that may be assigned or deleted in it."""
    names: list[Any] = []
    for node in ast.walk(syntax):
        if isinstance(node, ast.Name):
            names += [] if isinstance(node.ctx, ast.Load) else [node.id]
        else:  # Definitions, imports, handlers and patterns.
            names += (getattr(node, field, None) for field in ("name", "asname", "rest"))
    return list(dict.fromkeys(name.partition(".")[0] for name in names if isinstance(name, str)))


def _shared_variables(tree: ast.FunctionDef) -> tuple[set[str], set[str]]:
    shared: set[str] = set()
    volatile: set[str] = set()
    for node in (node for statement in tree.body for node in ast.walk(statement)):
        if isinstance(node, (ast.Global, ast.Nonlocal)):
            volatile.update(node.names)
        elif isinstance(node, (*SCOPES, *COMPREHENSIONS)):
            shared |= {*_mentioned(node), *_assigned(node)} if isinstance(node, SCOPES) else set()
            volatile.update(each.target.id for each in ast.walk(node) if isinstance(each, ast.NamedExpr))
        elif hasattr(node, "handlers") or isinstance(node, ast.Match):
            shared |= _mentioned(node)
    return shared | volatile, volatile
