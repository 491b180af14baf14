"""A step as a list of operators on blocks of memory. Views are no operators, but ways to read a block."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compat.modes import arguments_by_name
from ...ops._plans import mapped
from ...ops.decode_attention import decode_attention
from ...runtime.plan import contiguous_strides, is_row_major


@dataclass(eq=False)
class Memory:
    """With none of these, an operator makes it."""

    input: object = None  # Its name.
    is_resizable: bool = False
    weight: Callable[[], Any] | None = None  # A weak reference to a storage that outlasts the step.
    constant: Any = None  # A storage that was computed from no input.
    whole: "Operand | None" = field(default=None, repr=False)  # An input's own layout.

    @property
    def is_fixed(self) -> bool:
        return self.weight is not None or self.constant is not None


@dataclass(frozen=True)
class Operand:
    memory: Memory
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        return is_row_major(self.shape, self.strides)

    def viewed(self, *shape: int) -> "Operand":
        """Of a contiguous one."""
        return Operand(self.memory, self.dtype, self.offset, shape, contiguous_strides(shape))


class Node(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    results: Sequence[Operand | None]  # None for one that is no new tensor.
    written: Sequence[Memory] = ()

    @property
    def operands(self) -> Iterator[Operand]:
        return (each for each in leaves((*self.args, *self.kwargs.values())) if type(each) is Operand)

    def named_arguments(self) -> dict[str, Any]:
        """Of a torch operator, with its defaults."""
        return arguments_by_name(self.function, self.args, self.kwargs)


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, (list, tuple)):
        for each in value:
            yield from leaves(each)
    else:
        yield value


class Program:
    def __init__(self, nodes: Sequence[Node], outputs: Sequence[Operand]) -> None:
        """It leaves out the nodes that nothing needs."""
        self.outputs, self.nodes, self._last_uses = outputs, list[Node](), list[set[Memory]]()
        needed = {each.memory for each in outputs}
        for node in reversed(nodes):
            made = {each.memory for each in node.results if each}
            if node.written or made & needed:
                used = made | {each.memory for each in node.operands}
                self.nodes.insert(0, node)
                self._last_uses.insert(0, used - needed)
                needed |= used
        self._weights = [each.weight for each in needed if each.weight]

    def storages(self) -> list[Any]:
        """Of its weights, to be held while it runs. None stands for one that has gone."""
        return [each() for each in self._weights]

    def outline(self) -> object:
        """All but the shapes of what follows from the inputs."""

        def described(x: Operand) -> object:
            return (x.offset, x.shape, x.strides) if x.memory.is_fixed else None

        return [
            (node.function, mapped(described, Operand, (*node.args, *node.kwargs.values())), _offsets(node))
            for node in self.nodes
            if "empty" not in str(node.function)
        ]

    def is_bound_to_shapes(self) -> bool:
        """Whether any operator but our attention reads an input that can be resized."""
        return any(
            each.memory.is_resizable and (each != each.memory.whole or node.function is not decode_attention)
            for node in self.nodes
            for each in node.operands
        )

    def run(self, inputs: Mapping[object, Tensor]) -> list[Tensor]:
        made: dict[Memory, tuple[Operand, Tensor]] = {}

        def tensor(x: Operand) -> Tensor:
            if (memory := x.memory).input is not None:
                known = memory.whole, inputs[memory.input]
            elif memory.is_fixed:
                return view_of(memory.weight() if memory.weight else memory.constant, x)
            else:
                known = made[memory]
            return known[1] if x == known[0] else view_of(known[1].untyped_storage(), x)

        with torch.autocast(next(iter(inputs.values())).device.type, enabled=False):  # Its casts are nodes.
            for node, last_uses in zip(self.nodes, self._last_uses, strict=True):
                kwargs = {name: mapped(tensor, Operand, each) for name, each in node.kwargs.items()}
                results = leaves(node.function(*mapped(tensor, Operand, node.args), **kwargs))
                made |= {x.memory: (x, result) for x, result in zip(node.results, results, strict=True) if x}
                for memory in last_uses:
                    made.pop(memory, None)
        return [*map(tensor, self.outputs)]


@contextmanager
def plainly() -> Iterator[None]:
    """For a program's tensors: made under `inference_mode`, they could not be written in a later call."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def _offsets(node: Node) -> list[int]:
    return [each.offset for each in node.operands if each.memory.is_resizable and len(each.shape) > 1]


def view_of(storage: Any, x: Operand) -> Tensor:
    return torch.empty(0, dtype=x.dtype, device=storage.device).set_(storage, x.offset, x.shape, x.strides)
