"""Joining a step's operators. A rule gives the nodes that replace one node, or None."""

from ..program import Node, Program
from . import attention, experts, products
from .uses import Uses


def fused(program: Program) -> Program:
    for rule in (*products.RULES, *experts.RULES, *attention.RULES):
        uses, nodes = Uses(program), list[Node]()
        for node in program.nodes:
            nodes += [node] if (found := rule(node, uses)) is None else found
        program = Program(nodes, program.outputs)
    return program
