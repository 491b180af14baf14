"""Joining a step's operators. A rule gives the nodes that replace one node, or None."""

from ..program import Node, Program
from . import attention, experts, products, surroundings
from .routers import with_routers
from .simplifying import simplified
from .uses import Uses


def fused(program: Program, *, is_on_host: bool = False) -> Program:
    program = with_routers(simplified(program))
    # C++ has no such kernels for experts or 4-bit weights, and their references would be slower.
    first = products.DENSE_RULES if is_on_host else (*experts.RULES, *products.RULES)
    for rule in (*first, *surroundings.RULES, *attention.RULES):
        uses, nodes = Uses(program), list[Node]()
        found = [rule(node, uses) for node in program.nodes]
        for node, each in zip(program.nodes, found, strict=True):
            nodes += [node] if each is None else each
        program = Program(nodes, program.outputs) if any(each is not None for each in found) else program
    return program
