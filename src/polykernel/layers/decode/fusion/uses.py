"""Which node makes each operand of a program, and which read it."""

from collections import defaultdict
from typing import Any

from ....ops._op import Operator
from ..program import Memory, Node, Operand, Program


class Uses:
    def __init__(self, program: Program) -> None:
        self.makers = {each.memory: node for node in program.nodes for each in node.results if each}
        self.constants: dict[int, Memory] = {}  # That a rule has added, by their storage.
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

    def is_whole(self, x: Any) -> bool:
        """Whether it is all of a node's result, in the same order."""
        if type(x) is not Operand or not x.is_contiguous or (node := self.makers.get(x.memory)) is None:
            return False
        result = next(each for each in node.results if each and each.memory is x.memory)
        return (x.offset, x.numel, x.dtype) == (0, result.numel, result.dtype) and result.is_contiguous

    def maker(self, x: Any, *names: str) -> Node | None:
        """The node that makes all of `x`, if it has such a name."""
        node = self.makers.get(x.memory) if type(x) is Operand else None
        return node if node and name_of(node) in names and self.is_steady(x) and self.is_whole(x) else None

    def only_for(self, x: Any, *names: str) -> Node | None:
        """Its `maker`, if nothing else reads any of that result."""
        return node if (node := self.maker(x, *names)) and len(self.readers[x.memory]) == 1 else None

    def before_cast(self, x: Operand) -> Operand | None:
        """In the shape of `x`."""
        node = self.maker(x, "_to_copy")
        is_alike = node and self.is_steady(source := node.args[0]) and source.dtype.is_floating_point
        return source.viewed(*x.shape) if is_alike and source.shape else None


def name_of(node: Node) -> str:
    packet = getattr(node.function, "overloadpacket", None)
    return node.function.name if isinstance(node.function, Operator) else packet.__name__ if packet else ""


def is_ours(node: Node, *names: str) -> bool:
    return name_of(node) in names and getattr(node.function, "namespace", None) not in ("aten", "prims")
