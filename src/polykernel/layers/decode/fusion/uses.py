"""Which node makes each operand of a program, and which read it."""

from collections import defaultdict
from typing import Any

from ....ops._op import Operator
from ..program import Memory, Node, Operand, Program


class Uses:
    def __init__(self, program: Program) -> None:
        self.makers = {each.memory: node for node in program.nodes for each in node.results if each}
        self.written = {each for node in program.nodes for each in node.written}
        self.readers: dict[Memory, list[Node | None]] = defaultdict(
            list, {each.memory: [None] for each in program.outputs}
        )
        for node in program.nodes:
            for each in node.operands:
                self.readers[each.memory].append(node)

    def is_steady(self, *operands: Any) -> bool:
        """Whether they are contiguous, and read the same wherever a node moves to."""
        return all(type(x) is Operand and x.is_contiguous and x.memory not in self.written for x in operands)

    def only_for(self, x: Any, *names: str) -> Node | None:
        """The node that makes `x`, if it has such a name and nothing else reads any of that result."""
        if not self.is_steady(x) or (node := self.makers.get(x.memory)) is None or name_of(node) not in names:
            return None
        result = next(each for each in node.results if each and each.memory is x.memory)
        is_whole = (x.offset, x.numel, x.dtype) == (0, result.numel, result.dtype) and result.is_contiguous
        return node if is_whole and len(self.readers[x.memory]) == 1 else None


def name_of(node: Node) -> str:
    packet = getattr(node.function, "overloadpacket", None)
    return node.function.name if isinstance(node.function, Operator) else packet.__name__ if packet else ""


def is_ours(node: Node, *names: str) -> bool:
    return name_of(node) in names and getattr(node.function, "namespace", None) not in ("aten", "prims")
