"""Rules that join to a `matvec` the gate or residual after it, its siblings, and the norm before it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ....ops.activation.gating import PACKED, SPLIT
from ....ops.matvec import MOST_WEIGHTS, Arguments, Norm, matvec
from ....ops.nf4 import GROUP
from ....runtime import KERNEL_DTYPES
from ..program import Node, Operand
from .products import is_bare, node_of, product_of
from .uses import Uses, is_ours, name_of

_GATES = {(each.operator, *each.options): (name, None) for name, each in SPLIT.items()}
_GATES |= {(each.operator,): key for key, each in PACKED.items()}  # type: ignore[misc]
_GATE_OPERATORS = {name for name, *_ in _GATES}


def _kind(call: Arguments) -> object:
    """What the layers of one launch have in common, but for their adapters' dtype."""
    biases = [each.dtype for each in call.biases]
    packing = call.table, len(call.scales), call.block
    return call.x, call.weights[0].dtype, call.dtype, call.result_dtype, biases, packing, call.overlaps


def _joined(calls: Sequence[Arguments]) -> Arguments | None:
    if (
        any(_kind(each) != _kind(calls[0]) for each in calls)
        or len({x.dtype for each in calls for x in each.downs}) > 1
    ):
        return None
    if any(each.downs for each in calls):
        calls = [
            each if each.downs else each._replace(downs=[None], ups=[None], scalings=[0.0]) for each in calls
        ]
    lists = "weights", "biases", "downs", "ups", "scalings", "scales"
    return calls[0]._replace(**{name: [x for each in calls for x in getattr(each, name)] for name in lists})  # type: ignore[arg-type]


def _halves(call: Arguments) -> list[Arguments] | None:
    """Of a layer's outputs. Nested scales must part between two groups."""
    if len(call.scales) > 1 and call.scales[0].numel % (2 * GROUP):
        return None

    def half(x: Operand, which: int) -> Operand:
        first = x.viewed(x.shape[0] // 2, *x.shape[1:])
        return replace(first, offset=first.offset + which * first.numel)

    return [
        call._replace(
            **{name: [half(x, which) for x in getattr(call, name)] for name in ("weights", "biases", "ups")},  # type: ignore[arg-type]
            scales=[x if index % 2 else half(x, which) for index, x in enumerate(call.scales)],
        )
        for which in range(2)
    ]


def _gate(node: Node, uses: Uses) -> list[Node] | None:
    if not is_ours(node, *_GATE_OPERATORS) or not uses.is_steady(*node.results):
        return None
    key = name_of(node), *(each for each in node.args if type(each) is not Operand)
    products: Any = [product_of(x, uses) for x in node.operands]
    if key not in _GATES or not all(products):
        return None
    if any(x.shape[-1] != each.weights[0].shape[0] for x, each in zip(node.operands, products, strict=True)):
        return None
    function, gate_first = _GATES[key]
    if gate_first is not None:
        products = (_halves(products[0]) or [])[:: 1 if gate_first else -1]
    call = products and _joined(products)
    if not call or call.weights[0].shape != call.weights[1].shape:
        return None
    return [node_of(call._replace(gate=function), *node.results)]


def _split_add_and_norm(node: Node, uses: Uses) -> list[Node] | None:
    """The sum can then join the layer before it, and the norm the one after."""
    if not is_ours(node, "add_rms_norm"):
        return None
    normed, total = node.results
    if not any(product_of(x, uses) or _sum_of_experts(x, uses) for x in node.args[:2]):
        return None
    if not uses.is_steady(*node.args[:2], normed, total):
        return None
    norm = getattr(torch.ops, node.function.namespace).rms_norm.default  # type: ignore[attr-defined]
    return [
        Node(torch.ops.aten.add.Tensor, node.args[:2], {}, [total]),
        Node(norm, (total, *node.args[2:]), {}, [normed]),
    ]


def _sum_of_experts(x: Operand, uses: Uses) -> Any:
    node: Any = uses.only_for(x, "expert_matvec")
    return node if node and node.args.gates and not node.args.residual else None


def _residual(node: Node, uses: Uses) -> list[Node] | None:
    if (
        node.function is not torch.ops.aten.add.Tensor
        or node.kwargs
        or not uses.is_steady(*node.args, *node.results)
    ):
        return None
    total: Any = node.results[0]
    for x, other in (node.args, node.args[::-1]):
        if x.shape != other.shape or other.dtype != total.dtype or total.dtype not in KERNEL_DTYPES:
            continue
        if call := product_of(x, uses):
            return [
                node_of(
                    call._replace(residual=other.viewed(call.x.shape[0], call.weights[0].shape[0])), total
                )
            ]
        if x.dtype == total.dtype and (experts := _sum_of_experts(x, uses)):
            shape = experts.results[0].shape
            return [
                experts._replace(
                    args=experts.args._replace(residual=other.viewed(*shape)), results=[total.viewed(*shape)]
                )
            ]
    return None


def _siblings(node: Node, uses: Uses) -> list[Node] | None:
    """The first of the layers that read one input stands for them all."""
    call: Any = node.args
    if not is_bare(node) or not call.overlaps:  # Its other operands might not be there yet.
        return None
    readers: list[Any] = [each for each in uses.readers[call.x.memory] if each and is_bare(each)]
    alike = [each for each in readers if _kind(each.args) == _kind(call)]
    place = [*map(id, alike)].index(id(node))
    group = alike[place - place % MOST_WEIGHTS :][:MOST_WEIGHTS]
    if len(group) == 1 or not (joined := _joined([each.args for each in group])):
        return None
    return [] if place % MOST_WEIGHTS else [node_of(joined, *(each.results[0] for each in group))]


def _norm(node: Node, uses: Uses) -> list[Node] | None:
    call: Any = node.args
    if (
        node.function is not matvec
        or not (norm := uses.only_for(call.x, "rms_norm"))
        or not is_ours(norm, "rms_norm")
    ):
        return None
    x, weight, *_ = norm.args
    if (
        not uses.is_steady(x, weight)
        or not x.dtype == weight.dtype == call.x.dtype
        or x.shape[-1] != call.x.shape[1]
    ):
        return None
    return [node_of(call._replace(x=x.viewed(*call.x.shape), norm=Norm._make(norm.args[1:])), *node.results)]


RULES = _gate, _split_add_and_norm, _residual, _siblings, _norm
