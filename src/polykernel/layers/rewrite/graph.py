"""The def-use graph of a function. Variables are gone from it: each node is a value, linked to its users."""

import ast
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from .source import Source


@dataclass(eq=False)
class Arm:
    """Code that may be skipped or repeated, such as one side of an `if`."""

    syntax: ast.AST
    side: int  # 1 for the `else`.
    variables: dict[str, "Node"]  # On entry.


@dataclass(eq=False, repr=False)
class Node:
    """`op` is the name of one of torch's operations, however it is spelled, or else one of these:

    input, global, constant   have no arguments
    attribute, item           `args[0].<value>`, and element number `value` of an unpacked `args[0]`
    call                      of any other `callee`
    phi                       one of `args`, where branches join or a loop starts again
    barrier                   a statement with an effect, such as a store into an object or a return
    undefined                 a variable that may be unbound, or that a statement such as `try` has bound
    starred, python           an argument with stars, and any other expression
    """

    op: str
    syntax: Any
    index: int  # In the order of evaluation.
    arms: tuple[Arm, ...]  # Those around it, from the outside in.
    args: list["Node"] = field(default_factory=list)
    keywords: dict[str, "Node"] = field(default_factory=dict)
    operands: list[ast.expr] = field(default_factory=list)  # The syntax of the arguments and then keywords.
    callee: "Node | None" = None
    name: tuple[str, ...] = ()  # Of an input or a global, and of the attributes that lead on from it.
    value: Any = None
    in_place: bool = False  # Whether the operation overwrites `args[0]`.
    users: list["Node"] = field(default_factory=list)
    variables: dict[str, "Node"] = field(default_factory=dict)  # At a call or an operation.

    def __str__(self) -> str:
        text = ast.unparse(self.syntax).partition("\n")[0]
        return f"`{text if len(text) <= 60 else text[:57] + '...'}`"

    @property
    def arguments(self) -> list["Node"]:
        return [*self.args, *self.keywords.values()]

    @property
    def is_unary_call(self) -> bool:
        """Whether it is a call with one argument, besides constant keywords."""
        constant = all(each.op == "constant" for each in self.keywords.values())
        return self.callee is not None and len(self.args) == 1 and self.args[0].op != "starred" and constant

    @property
    def is_binary(self) -> bool:
        """Whether it has just two operands, and both may be tensors."""
        tensors = all(each.op not in ("constant", "starred") for each in self.args)
        return len(self.args) == 2 and tensors and not self.keywords

    def uses(self) -> list["Node"]:
        """Its users, with those of a phi in place of the phi. So a value that is only assigned has none."""
        return _past_phis(self.users, "users")

    def sources(self) -> list["Node"]:
        """The nodes that it may be, if it is a phi."""
        return _past_phis([self], "args")


@dataclass(eq=False)
class Graph:
    source: Source
    nodes: list[Node]
    reads: dict[ast.AST, int]  # For each read of a variable, the index of the next node.

    def with_op(self, *ops: str) -> list[Node]:
        return [node for node in self.nodes if node.op in ops]


# A node, and then the views and phis through which its value goes.
Path = tuple[Node, ...]


def paths_to(value: Node, through: Collection[str] = ()) -> Iterator[Path]:
    """Each way in which `value` may have been made, looking back through branches and the ops `through`."""
    is_join = value.op == "phi" and isinstance(value.syntax, (ast.If, ast.IfExp))
    if is_join and all(each.op != "undefined" for each in value.sources()):
        yield from ((*path, value) for each in value.args for path in paths_to(each, through))
    elif value.op in through:
        yield from ((*path, value) for path in paths_to(value.args[0], through))
    else:
        yield (value,)


def other_use(path: Path, user: Node) -> Node | None:
    """A node besides `user` that needs the path's value, in a run that reaches `user`."""
    last = path[-1]
    entered = user.arms[len(last.arms) :]
    if user.arms[: len(last.arms)] != last.arms or not all(type(arm.syntax) is ast.If for arm in entered):
        return user
    if any(list(arm.variables.values()).count(last) > 1 for arm in entered):
        return user
    for node, following in zip(path, (*path[1:], user), strict=True):
        if following.op != "phi" and following is not user and following.arms != node.arms:
            return following
        others = node.users.copy()
        others.remove(following)
        for other in others:
            is_dead = other.op == "phi" and not other.uses()
            if not is_dead and not (node is last and any(_avoids(arm, other, node) for arm in entered)):
                return next(iter(other.uses())) if other.op == "phi" else other
    return None


def _avoids(arm: Arm, user: Node, value: Node) -> bool:
    """Whether `user` gets `value` only if the arm does not run."""
    if user.op == "phi" and user.syntax is arm.syntax:
        return user.args[arm.side] is not value
    return any(each.syntax is arm.syntax and each is not arm for each in user.arms)


def _past_phis(start: list[Node], edges: str) -> list[Node]:
    found = list(dict.fromkeys(start))
    for node in found:
        if node.op == "phi":
            found += [each for each in dict.fromkeys(getattr(node, edges)) if each not in found]
    return [node for node in found if node.op != "phi"]
