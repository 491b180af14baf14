"""Dropping nodes that repeat an earlier one or change nothing, and undoing arithmetic in place."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..program import Memory, Node, Operand, Program, leaves
from .renaming import Names, renaming
from .uses import Uses, name_of

_ATEN = torch.ops.aten
_IN_PLACE = {getattr(_ATEN, f"{name}_").Tensor: getattr(_ATEN, name).Tensor for name in ("add", "mul", "div")}


def simplified(program: Program) -> Program:
    return renaming(renaming(program, _out_of_place), partial(_without_repeats, {}))


def _out_of_place(node: Node, uses: Uses, names: Names) -> list[Node]:
    if node.function not in _IN_PLACE or not (x := node.args[0]).dtype.is_floating_point:
        return [node]
    first = next((old for old, new in names.items() if new is x.memory), x.memory)
    if not uses.is_whole(replace(x, memory=first)) or any(each.dtype != x.dtype for each in node.operands):
        return [node]
    names[first] = Memory()
    return [Node(_IN_PLACE[node.function], node.args, node.kwargs, [replace(x, memory=names[first])])]


def _without_repeats(seen: dict[object, Node], node: Node, uses: Uses, names: Names) -> list[Node]:
    results = [*filter(None, node.results)]
    is_pure = not any(each.memory in uses.written for each in (*node.operands, *results))
    if not is_pure or getattr(node.function, "namespace", "") != "aten" or "empty" in name_of(node):
        return [node]
    x: Any
    x, *others = node.args or [None]
    is_copy = name_of(node) == "clone" or (node.function is _ATEN.mul.Tensor and others == [1])
    if is_copy and uses.is_whole(x) and (results[0].dtype, results[0].is_contiguous) == (x.dtype, True):
        names[results[0].memory] = x.memory
        return []
    arguments: Any = [
        each if type(each) is Operand else repr(each) for each in leaves([node.args, *node.kwargs.items()])
    ]
    if (earlier := seen.setdefault((node.function, *arguments), node)) is node:
        return [node]
    names |= {x.memory: old.memory for x, old in zip(node.results, earlier.results, strict=True) if x and old}
    return []
