"""Running a router's softmax, top k and casts as `route`."""

from dataclasses import replace
from typing import Any

import torch

from ....ops.moe.gemm import Operands
from ....ops.moe.routing import choose
from ..program import Memory, Node, Operand, Program
from .renaming import Names, renaming
from .uses import Uses, is_ours


def with_routers(program: Program) -> Program:
    uses, routers = Uses(program), dict[Memory, tuple[Node, tuple[Any, Any]]]()
    for node in program.nodes:
        layer: Any = is_ours(node, "expert_product") and Operands._make(node.args)
        sort = layer and layer.gates and uses.makers.get(layer.gather.memory)
        if sort and is_ours(sort, "sort_slots") and (router := _router(layer.gates, sort.args[0], uses)):
            routers[sort.args[0].memory] = router, (layer.gates, sort.args[0])

    def after_top_k(node: Node, _: Uses, names: Names) -> list[Node]:
        """The old nodes go unless something else reads them, such as the values before their division."""
        if not (found := node.results and node.results[-1] and routers.get(node.results[-1].memory)):
            return [node]
        names |= {old.memory: new.memory for old, new in zip(found[1], found[0].results, strict=True) if new}
        return [node, found[0]]

    return renaming(program, after_top_k) if routers else program


def _router(gates: Operand, experts: Operand, uses: Uses) -> Node | None:
    """A softmax before or after the top k, whose values may then be divided by their sum."""
    values, over_all = uses.before_cast(gates) or gates, True
    if after := _along_rows(values, "_softmax", uses):
        values, over_all = after.args[0], False
    elif (division := uses.maker(values, "div")) and not division.kwargs:
        values, over_all = division.args[0], False
        total = _along_rows(division.args[1], "sum", uses)
        if not total or total.args[0] != values or division.args[1].shape != (values.shape[0], 1):
            return None
    top = _along_rows(values, "topk", uses)
    if not top or [*top.results] != [values, experts] or not top.named_arguments()["largest"]:
        return None
    before = None if after else _along_rows(top.args[0], "_softmax", uses)
    if not (source := top if after else before):
        return None
    logits = source.args[0]
    if logits.dtype == torch.float32 != gates.dtype:
        logits = uses.before_cast(logits) or logits
    if logits.dtype != gates.dtype or not uses.is_steady(logits) or gates.shape != experts.shape:
        return None
    results = [replace(each, memory=Memory()) for each in (gates, experts)]
    return Node(choose, (logits, None, None, experts.shape[1], over_all), {}, results)


def _along_rows(x: Any, name: str, uses: Uses) -> Node | None:
    node = uses.maker(x, name)
    is_matrix = node and len(node.args[0].shape) == 2 and x in node.results
    return node if node and is_matrix and node.named_arguments().get("dim") in (1, -1, [1], [-1]) else None
