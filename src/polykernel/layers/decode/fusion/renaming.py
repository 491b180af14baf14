"""A pass through a program in which later nodes may be made to read one memory in the place of another."""

from collections.abc import Callable
from dataclasses import replace

from ....ops._plans import mapped
from ..program import Memory, Node, Operand, Program
from .uses import Uses

Names = dict[Memory, Memory]


def renaming(program: Program, change: Callable[[Node, Uses, Names], list[Node]]) -> Program:
    """`change` gives the nodes that replace one, and may add to the names."""
    uses, names, nodes = Uses(program), Names(), list[Node]()

    def renamed(x: Operand) -> Operand:
        return replace(x, memory=names[x.memory]) if x.memory in names else x

    for node in program.nodes:
        if any(each.memory in names for each in node.operands):
            kwargs = {name: mapped(renamed, Operand, each) for name, each in node.kwargs.items()}
            written = [names.get(each, each) for each in node.written]
            node = Node(node.function, mapped(renamed, Operand, node.args), kwargs, node.results, written)
        nodes += change(node, uses, names)
    return Program(nodes, [*map(renamed, program.outputs)])
