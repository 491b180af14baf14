"""The rule that runs a few tokens' experts as `expert_matvec`, with no sort."""

from dataclasses import replace
from typing import Any

import torch

from ....ops.activation.gating import PACKED
from ....ops.expert_matvec import Arguments, expert_matvec
from ....ops.moe.gemm import Operands
from ....ops.moe.layout import SORTED
from ....ops.mx.formats import BLOCK
from ....runtime import KERNEL_DTYPES
from ..program import Memory, Node
from .uses import Uses, is_ours, name_of

_FEW = 2  # Experts for each choice.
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
    sources = up.source, up.destination, down.source, down.destination
    if sources != (k, SORTED, SORTED, k) or up.order != down.order or not uses.is_steady(experts, down.gates):
        return None
    # Once tokens often share an expert, a GEMM is faster. Decoding MXFP4 anew for each choice never pays.
    is_few = experts.numel == k or (not up.scales and _FEW * experts.numel <= count)
    if not (is_few and _fits(up, uses) and _fits(down, uses)):
        return None
    narrow, gate = replace(down.x, memory=Memory()), _GATES.get(name_of(activation), "")
    wide = narrow if gate else replace(activation.args[0], memory=Memory())
    overlaps = all(each.memory.is_fixed for layer in (up, down) for each in layer.weights if each)
    before = Arguments(up.x, up.weight, up.scales, up.bias, experts, gate=gate, overlaps=overlaps)
    after = Arguments(narrow, down.weight, down.scales, down.bias, experts, down.gates, overlaps=overlaps)
    return [
        Node(expert_matvec, before, {}, [wide]),
        *([] if gate else [activation._replace(args=(wide, *activation.args[1:]), results=[narrow])]),
        Node(expert_matvec, after, {}, node.results),
    ]


def _fits(layer: Any, uses: Uses) -> bool:
    is_blocked = not layer.scales or (layer.x.shape[1] % BLOCK == 0 and layer.scales.dtype == torch.uint8)
    return is_blocked and layer.x.dtype in KERNEL_DTYPES and uses.is_steady(*filter(None, layer[:4]))


RULES = (_experts,)
