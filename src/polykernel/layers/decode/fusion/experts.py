"""The rule that runs a few tokens' experts as `expert_matvec`, with no sort, and their router as `route`."""

from dataclasses import replace
from typing import Any

import torch

from ....ops.activation.gating import PACKED
from ....ops.expert_matvec import Arguments, expert_matvec
from ....ops.moe.gemm import Operands
from ....ops.moe.layout import SORTED
from ....ops.moe.routing import choose
from ....ops.mx.formats import BLOCK
from ....runtime import KERNEL_DTYPES
from ..program import Memory, Node, Operand
from .uses import Uses, is_ours, name_of

_GATES = {each.operator: name for (name, gate_first), each in PACKED.items() if gate_first}
_BY_ROW = *(each.operator for each in PACKED.values()), "clamped_swiglu"


def _experts(node: Node, uses: Uses) -> list[Node] | None:
    if not is_ours(node, "expert_product"):
        return None
    down: Any = Operands._make(node.args)
    activation = uses.only_for(down.x, *_BY_ROW)
    first = activation and uses.only_for(activation.args[0], "expert_product")
    sort = uses.makers.get(down.gather.memory)
    if not (activation and first and sort and is_ours(sort, "sort_slots")):
        return None
    up: Any = Operands._make(first.args)
    experts, count = sort.args
    k = experts.shape[-1]
    if (up.source, up.destination, up.order, down.source, down.destination) != (
        k,
        SORTED,
        down.order,
        SORTED,
        k,
    ):
        return None
    # With more choices than experts, a GEMM reads each matrix once for several.
    if experts.numel > count or not (
        _fits(up, uses) and _fits(down, uses) and uses.is_steady(experts, down.gates)
    ):
        return None
    router = _router(down.gates, experts, uses)
    gates, experts = router.results if router else (down.gates, experts)
    narrow, gate = replace(down.x, memory=Memory()), _GATES.get(name_of(activation), "")
    wide = narrow if gate else replace(activation.args[0], memory=Memory())
    overlaps = all(each.memory.is_fixed for layer in (up, down) for each in layer.weights if each)
    before = Arguments(up.x, up.weight, up.scales, up.bias, experts, gate=gate, overlaps=overlaps)
    after = Arguments(narrow, down.weight, down.scales, down.bias, experts, gates, overlaps=overlaps)
    return [
        *filter(None, [router]),
        Node(expert_matvec, before, {}, [wide]),
        *([] if gate else [activation._replace(args=(wide, *activation.args[1:]), results=[narrow])]),
        Node(expert_matvec, after, {}, node.results),
    ]


def _fits(layer: Any, uses: Uses) -> bool:
    is_blocked = not layer.scales or (layer.x.shape[1] % BLOCK == 0 and layer.scales.dtype == torch.uint8)
    return is_blocked and layer.x.dtype in KERNEL_DTYPES and uses.is_steady(*filter(None, layer[:4]))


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


RULES = (_experts,)
