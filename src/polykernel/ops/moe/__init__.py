"""Mixtures of experts: routing, grouped GEMMs, and the whole layer."""

import torch
from torch import Tensor

from .._checks import as_python, check_tensor
from .._context import autocast_dtype, own_operator
from ..activation import silu_and_mul
from . import checks, reference
from .gemm import Operands, grouped_gemm
from .layout import SORTED, Routing, Weights
from .reference import Activation
from .routing import choose, sort_slots


def route(
    logits: Tensor,
    k: int,
    *,
    softmax_first: bool = False,
    renormalize: bool = False,
    experts: Tensor | None = None,
    padding: Tensor | None = None,
) -> Routing:
    """Each token's `k` experts with the largest `logits`, best first. The lower expert wins a tie.

    The gates are a softmax over those `k`. With `softmax_first` it is over all experts, unless `renormalize`
    makes the `k` sum to one again. `experts` takes the place of the choice, and where it is no expert's
    number the slot is padding. So are all the slots of a token for which `padding` is True.

    >>> routing = route(torch.tensor([[0.0, 1.0, 1.0], [2.0, 0.0, 2.0]]), 2)
    >>> routing.experts.tolist(), routing.counts.tolist(), routing.gather.tolist()
    ([[1, 2], [0, 2]], [1, 1, 2], [2, 0, 1, 3])
    """
    k = as_python(k)
    checks.check_routing(logits, k, experts, padding)
    if own := own_operator("route", (logits, experts, padding)):
        return Routing(*own(logits, k, softmax_first, renormalize, experts, padding))
    gates, experts = choose(logits, experts, padding, k, bool(softmax_first and not renormalize))
    return Routing(experts, gates, *sort_slots(experts, logits.shape[1]))


def grouped_matmul(
    x: Tensor,
    weight: Tensor,
    experts: Tensor | Routing,
    gates: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    scales: Tensor | None = None,
    activation: Activation | None = None,
) -> Tensor:
    """`activation(linear(x[token], weight[expert], bias[expert]))` for each of a token's `experts`.

    `x` is `[tokens, in]`, or `[tokens, k, in]` with a row for each choice. The result is `[tokens, k, out]`
    or, with `gates`, its weighted sum `[tokens, out]`. A padding slot, whose expert does not exist, gives
    zeros. With `scales`, the weight is MXFP4, as `mx_quantize` makes it.

    >>> weight = torch.tensor([[[1.0]], [[10.0]]])
    >>> grouped_matmul(torch.ones(1, 1), weight, torch.tensor([[0, 1]]), torch.tensor([[0.5, 0.25]]))
    tensor([[3.]])
    """
    check_tensor("x", x, min_dims=2)
    weights = Weights(weight, scales, bias)
    terms = checks.check_weights("", weights, x)
    k = checks.check_choices(x, experts, gates, len(weight))
    if x.shape[1:] != (terms,) and x.shape[1:] != (k, terms):  # Dynamo errs with `in` on dynamic shapes.
        raise ValueError(f"x must be [tokens, {terms}] or [tokens, {k}, {terms}]; got {tuple(x.shape)}")
    _check_activation(activation, optional=True)
    choices = experts.experts if isinstance(experts, Routing) else experts
    if own := own_operator("grouped_matmul", (x, choices, gates, *weights)):
        result: Tensor = own(x, weight, experts, gates, bias, scales, activation)
        return result
    x, weights = _in_one_dtype("weight", x, weights)
    order, rows = reference.order_of(experts, len(weight), sort_slots), x.flatten(0, -2)
    source, slots = k if x.dim() == 2 else 1, 1 if gates is None else k
    if activation is None:
        result = grouped_gemm(Operands(rows, *weights, gates, *order, source, slots))
    else:
        rows = activation(grouped_gemm(Operands(rows, *weights, None, *order, source, SORTED)))
        checks.check_activated(rows, x.shape[0] * k)
        result = reference.combine(rows, gates, order, slots)
    return result.unflatten(0, (len(x), k)) if gates is None else result


def moe(
    x: Tensor,
    experts: Tensor | Routing,
    gates: Tensor,
    gate_up_weight: Tensor,
    down_weight: Tensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gate_up_scales: Tensor | None = None,
    down_scales: Tensor | None = None,
    activation: Activation = silu_and_mul,
) -> Tensor:
    """The sum of each token's `experts` times its `gates`. An expert is `down(activation(gate_up(x)))`.

    The arguments are as for `grouped_matmul`. `activation` is any function that treats each row alone.

    >>> x, routing = torch.randn(5, 8), route(torch.randn(5, 4), 2)
    >>> moe(x, routing, routing.gates, torch.randn(4, 12, 8), torch.randn(4, 8, 6)).shape
    torch.Size([5, 8])
    """
    checks.check_matrix("x", x, "[tokens, hidden]")
    up = Weights(gate_up_weight, gate_up_scales, gate_up_bias)
    down = Weights(down_weight, down_scales, down_bias)
    hidden, inner = checks.check_weights("gate_up_", up, x), checks.check_weights("down_", down, x)
    count = gate_up_weight.shape[0]
    if down_weight.shape[0] != count:
        raise ValueError(f"down_weight has {len(down_weight)} experts, and gate_up_weight has {count}")
    if x.shape[1] != hidden:
        raise ValueError(f"x must be [tokens, {hidden}], as gate_up_weight takes; got {tuple(x.shape)}")
    check_tensor("gates", gates)
    k = checks.check_choices(x, experts, gates, count)
    _check_activation(activation, optional=False)
    tensors = x, experts.experts if isinstance(experts, Routing) else experts, gates, *up, *down
    if own := own_operator("moe", tensors):
        rest = gate_up_bias, down_bias, gate_up_scales, down_scales, activation
        result: Tensor = own(x, experts, gates, gate_up_weight, down_weight, *rest)
        return result
    x, up = _in_one_dtype("gate_up_weight", x, up)
    order = reference.order_of(experts, count, sort_slots)
    rows = activation(grouped_gemm(Operands(x, *up, None, *order, k, SORTED)))
    checks.check_activated(rows, x.shape[0] * k, inner)
    rows, down = _in_one_dtype("down_weight", rows, down)
    return grouped_gemm(Operands(rows, *down, gates, *order, SORTED, k))


def _in_one_dtype(name: str, x: Tensor, weights: Weights) -> tuple[Tensor, Weights]:
    """Cast as autocast would for `linear`, except that the GEMM casts just the experts that it reads."""
    weight = weights.weight
    if (dtype := autocast_dtype(x)) and torch.float64 not in (x.dtype, weight.dtype):
        if weight.requires_grad and torch.is_grad_enabled() and not x.is_cpu:  # One copy serves both passes.
            weights = Weights(weight.to(dtype), weights.scales, weights.bias)
        return x.to(dtype), weights
    if weights.scales is None and weight.dtype != x.dtype:
        raise TypeError(f"{name} must have its input's dtype, {x.dtype}; got {weight.dtype}")
    return x, weights


def _check_activation(activation: object, *, optional: bool) -> None:
    if not (callable(activation) or (optional and activation is None)):
        raise TypeError(f"activation must be a function, such as ops.silu_and_mul; got {activation!r}")
