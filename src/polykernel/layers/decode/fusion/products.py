"""Rules that join a step's linear layers, and what surrounds them, into `matvec`."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ....ops.activation.gating import PACKED, SPLIT
from ....ops.matvec import MOST_ROWS, MOST_WEIGHTS, matvec
from ....runtime import KERNEL_DTYPES
from ..program import Node, Operand
from .uses import Uses, is_ours, name_of

_GATES = {(each.operator, *each.options): (name, None) for name, each in SPLIT.items()}
_GATES |= {(each.operator,): key for key, each in PACKED.items()}  # type: ignore[misc]


class _Matvec(NamedTuple):
    """The operator's arguments."""

    x: Operand
    weights: list[Operand]
    biases: list[Operand]
    residual: Operand | None = None
    norm_weight: Operand | None = None
    eps: float = 0.0
    offset: float = 0.0
    casting: str = "llama"
    gate: str = ""
    overlaps: bool = True

    def node(self, *results: Any) -> Node:
        rows, early = self.x.shape[0], filter(None, (*self.biases, self.norm_weight))
        return Node(
            matvec,
            self._replace(overlaps=all(each.memory.is_fixed for each in early)),
            {},
            [each.viewed(rows, each.numel // rows) for each in results],
        )


def _product_of(x: Any, uses: Uses) -> _Matvec | None:
    """The one linear layer that makes `x` for this reader alone."""
    node = uses.only_for(x, "matvec")
    return node.args if node and _is_bare(node) and len(node.results) == 1 else None  # type: ignore[return-value]


def _is_bare(node: Node) -> bool:
    call: Any = node.args
    return node.function is matvec and not (call.gate or call.residual or call.norm_weight)


def _product(node: Node, uses: Uses) -> list[Node] | None:
    if (
        name_of(node) not in ("mm", "addmm")
        or node.kwargs
        or len(node.args) != 2 + (name_of(node) == "addmm")
    ):
        return None
    *biases, x, transposed = node.args
    weight = replace(transposed, shape=transposed.shape[::-1], strides=transposed.strides[::-1])
    # Autocast's copy of a weight is made in the kernel.
    if (cast := uses.only_for(weight, "_to_copy")) and cast.args[0].shape == weight.shape:
        weight = cast.args[0]
    is_weight = weight.memory.weight is not None and {weight.dtype, x.dtype} <= {*KERNEL_DTYPES}
    fits = 0 < x.shape[0] <= MOST_ROWS and all(each.shape == weight.shape[:1] for each in biases)
    is_steady = uses.is_steady(x, weight, *biases) and node.results[0] and node.results[0].is_contiguous
    return (
        [_Matvec(x.viewed(*x.shape), [weight], biases).node(*node.results)]
        if is_weight and fits and is_steady
        else None
    )


def _gate(node: Node, uses: Uses) -> list[Node] | None:
    key = name_of(node), *(each for each in node.args if type(each) is not Operand)
    if (
        not is_ours(node, *(name for name, *_ in _GATES))
        or key not in _GATES
        or not uses.is_steady(*node.results)
    ):
        return None
    (function, gate_first), products = _GATES[key], [_product_of(x, uses) for x in node.operands]
    first, last = products[0], products[-1]
    if first is None or last is None or next(node.operands).shape[-1] != first.weights[0].shape[0]:
        return None
    if gate_first is not None:
        weights, biases = (
            [half for x in each for half in _halves(x)[:: 1 if gate_first else -1]] for each in first[1:3]
        )
    elif (
        first.x == last.x
        and len(first.biases) == len(last.biases)
        and first.weights[0].shape == last.weights[0].shape
    ):
        weights, biases = first.weights + last.weights, first.biases + last.biases
    else:
        return None
    return [_Matvec(first.x, weights, biases, gate=function).node(*node.results)]


def _halves(x: Operand) -> list[Operand]:
    half = x.viewed(x.shape[0] // 2, *x.shape[1:])
    return [half, replace(half, offset=half.offset + half.numel)]


def _split_add_and_norm(node: Node, uses: Uses) -> list[Node] | None:
    """The sum can then join the layer before it, and the norm the one after."""
    if not is_ours(node, "add_rms_norm") or not any(_product_of(x, uses) for x in node.args[:2]):
        return None
    normed, total = node.results
    if not uses.is_steady(*node.args[:2], normed, total):
        return None
    norm = getattr(torch.ops, node.function.namespace).rms_norm.default  # type: ignore[attr-defined]
    return [
        Node(torch.ops.aten.add.Tensor, node.args[:2], {}, [total]),
        Node(norm, (total, *node.args[2:]), {}, [normed]),
    ]


def _residual(node: Node, uses: Uses) -> list[Node] | None:
    if (
        node.function is not torch.ops.aten.add.Tensor
        or node.kwargs
        or not uses.is_steady(*node.args, *node.results)
    ):
        return None
    for x, other in (node.args, node.args[::-1]):
        if (call := _product_of(x, uses)) and (x.shape, x.dtype) == (other.shape, other.dtype):
            return [
                call._replace(residual=other.viewed(call.x.shape[0], call.weights[0].shape[0])).node(
                    *node.results
                )
            ]
    return None


def _siblings(node: Node, uses: Uses) -> list[Node] | None:
    """The first of the layers that read one input stands for them all."""
    if not _is_bare(node):
        return None

    def key(each: Any) -> object:
        call = each.args
        return (
            call.x,
            call.weights[0].dtype,
            len(call.biases),
            all(x.memory.is_fixed for x in call.biases) or id(each),
        )

    alike = [
        each
        for each in uses.readers[node.args[0].memory]
        if each and _is_bare(each) and key(each) == key(node)
    ]
    if (place := [*map(id, alike)].index(id(node))) % MOST_WEIGHTS:
        return []
    group = alike[place : place + MOST_WEIGHTS]
    weights, biases = ([x for each in group for x in each.args[field]] for field in (1, 2))
    return [_Matvec(node.args[0], weights, biases).node(*(each.results[0] for each in group))]


def _norm(node: Node, uses: Uses) -> list[Node] | None:
    call: Any = node.args
    if (
        node.function is not matvec
        or not (norm := uses.only_for(call.x, "rms_norm"))
        or not is_ours(norm, "rms_norm")
    ):
        return None
    x, weight, eps, offset, casting = norm.args
    if (
        not uses.is_steady(x, weight)
        or not x.dtype == weight.dtype == call.x.dtype
        or x.shape[-1] != call.x.shape[1]
    ):
        return None
    options = {"eps": eps, "offset": offset, "casting": casting}
    return [call._replace(x=x.viewed(*call.x.shape), norm_weight=weight, **options).node(*node.results)]


RULES = _product, _gate, _split_add_and_norm, _residual, _siblings, _norm
