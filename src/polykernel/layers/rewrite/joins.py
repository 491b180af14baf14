"""A concatenation of two tensors, as rules match it."""

import ast

from .graph import Node


def joined_pair(node: Node) -> tuple[Node, Node, int] | None:
    """The parts and the axis of `torch.cat([a, b], dim=constant)`."""
    if node.op != "cat" or node.callee is None or len(node.arguments) != 2 or node.keywords.keys() - {"dim"}:
        return None
    parts, axis = node.arguments
    is_written_there = parts.syntax is node.operands[0] and isinstance(parts.syntax, (ast.List, ast.Tuple))
    if not is_written_there or len(parts.args) != 2 or any(each.op == "starred" for each in parts.args):
        return None
    return (
        (parts.args[0], parts.args[1], axis.value)
        if axis.op == "constant" and type(axis.value) is int
        else None
    )
