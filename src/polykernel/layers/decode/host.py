"""What the CPU has for a graph: its C++ kernels' calls with all their addresses worked out beforehand.

Each step sends all the weights through the caches, so Python between two kernels runs several times slower
than it otherwise would.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...ops._gemm import mm
from ...ops._plans import bind, mapped
from ...ops.decode_attention import decode_attention
from ...ops.matvec import matvec
from ...runtime import backends, cpu
from . import cuda
from .program import Memory, Node, Operand, Program, leaves, plainly, view_of

_COPY = torch.ops.aten.copy_.default
_GEMMS: dict[Any, Any] = {torch.ops.aten.mm.default: mm}


def replays_on(device: torch.device) -> bool:
    has_kernels = device.type == "cpu" and backends.forced in (None, "cpu") and not cpu.missing()
    return has_kernels and not cuda.has_graphs(device)


class Graph:
    """As `cuda.Graph`."""

    def capture(self, program: Program, inputs: Mapping[object, Tensor]) -> list[Tensor]:
        self._source, self._inputs = program, dict(inputs)
        self._outputs = [torch.empty(x.shape, dtype=x.dtype, device="cpu") for x in program.outputs]
        self._bind()
        return self._outputs

    def replay(self) -> None:
        with plainly():
            if self._addresses != self._addresses_now():  # As after `share_memory_`.
                self._bind()
            for output, result in zip(self._outputs, self._program.run(self._inputs), strict=True):
                output.copy_(result)

    def _bind(self) -> None:
        self._program = _Binder(self._inputs).program(self._source)
        self._addresses = self._addresses_now()

    def _addresses_now(self) -> list[int]:
        return [each.data_ptr() for each in self._source.storages()]


class _Binder:
    """It joins adjacent kernels into one node. Their results keep their place, as constants do."""

    def __init__(self, inputs: Mapping[object, Tensor]) -> None:
        self._inputs, self._nodes = inputs, list[Node]()
        self._placed: dict[Memory, Memory] = {}
        self._copied: dict[Operand, Tensor] = {}

    def program(self, source: Program) -> Program:
        for node in source.nodes:
            if node.written and node.function is not decode_attention:
                self._copied.clear()
            node = node._replace(
                args=mapped(self._moved, Operand, node.args),
                kwargs={name: mapped(self._moved, Operand, x) for name, x in node.kwargs.items()},
            )
            if node.function not in (matvec, decode_attention) or not self._add_kernel(node):
                self._nodes.append(node._replace(function=_GEMMS.get(node.function, node.function)))
        return Program(self._nodes, [*map(self._moved, source.outputs)])

    def _moved(self, x: Operand) -> Operand:
        return replace(x, memory=self._placed.get(x.memory, x.memory))

    def _add_kernel(self, node: Node) -> bool:
        """False if it must be called as an operator."""
        operator: Any = node.function
        copies = dict[Operand, Tensor]()
        args = mapped(partial(self._tensor, copies), Operand, node.args)
        if operator.backend(*args) != "cpu" or not all(x and x.is_contiguous for x in node.results):
            return False
        operator.validate(*args)
        if (bound := bind(operator.function, args)) is None:
            return False
        results, calls, scratch = bound
        for x, result in zip(filter(None, node.results), leaves(results), strict=True):
            self._placed[x.memory] = Memory(constant=result.untyped_storage())
        self._nodes += map(_copying, copies, copies.values())
        self._copied |= copies
        if not self._nodes or self._nodes[-1].function is not _call_all:
            self._nodes.append(Node(_call_all, (_Kernels(),), {}, [None], [Memory()]))
        kernels = self._nodes[-1].args[0]
        kernels.calls += calls
        kernels.held += scratch, results, [x.memory.constant for x in node.operands]
        return True

    def _tensor(self, copies: dict[Operand, Tensor], x: Operand) -> Tensor:
        """One that keeps its address. What an operator of torch's makes is copied there."""
        if (memory := x.memory).input is not None:
            given = self._inputs[
                memory.input
            ]  # The whole of it may have another size than when it was traced.
            return given if x == memory.whole else view_of(given.untyped_storage(), x)
        if memory.weight or (memory.constant is not None and x.is_contiguous):
            return view_of(memory.weight() if memory.weight else memory.constant, x)
        if x in self._copied:
            return self._copied[x]
        return copies.setdefault(x, torch.empty(x.shape, dtype=x.dtype, device="cpu"))


def _copying(x: Operand, place: Tensor) -> Node:
    memory = Memory(constant=place.untyped_storage())
    return Node(_COPY, (Operand(memory, x.dtype, 0, x.shape, place.stride()), x), {}, [None], [memory])


class _Kernels:
    def __init__(self) -> None:
        self.calls: list[Callable[[], object]] = []
        self.held: list[Any] = []  # The memory at their addresses, but for the weights and the inputs.


def _call_all(kernels: _Kernels) -> None:
    for call in kernels.calls:
        call()
