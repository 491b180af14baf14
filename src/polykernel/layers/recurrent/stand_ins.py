"""Our operators with the signatures and results of transformers' functions. Each may raise Refusal."""

from contextlib import nullcontext
from math import inf
from typing import Any

import torch
from torch import Tensor

from ... import ops
from ...ops._context import autocast_dtype
from ...recognize.formulas import Refusal
from .documents import in_documents, in_rows
from .recomputed import remember, saving_no_convolution

CONV, LINEAR_ATTENTION = "causal_conv", "linear_attention"
_ACTIVATIONS = None, "silu", "swish"


def convolve(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **keywords: Any,
) -> Tensor:
    if dilation != 1 or activation not in _ACTIVATIONS or weight.shape[:-1] != hidden_states.shape[1:2]:
        raise Refusal("it has a dilation, several filters for a channel, or another activation than SiLU")
    bounds, x = in_documents(keywords, hidden_states.mT)
    result: Any = ops.causal_conv1d(x, weight, bias, activation=activation, cu_seqlens=bounds)
    remember(result, x, weight, bias, activation=activation, cu_seqlens=bounds)
    return in_rows(result, hidden_states.mT).to(x.dtype).mT


def convolve_step(
    hidden_states: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    _require_one_token(hidden_states.shape[2], hidden_states, conv_state, weight, bias)
    fits = weight.shape[:-1] == conv_state.shape[1:2] and conv_state.shape[2] >= weight.shape[1] - 1
    if activation not in _ACTIVATIONS or not fits:
        raise Refusal("it has several filters for a channel, or another activation than SiLU")
    return ops.causal_conv1d_step(hidden_states[..., 0], conv_state.mT, weight, bias, activation=activation)[
        ..., None
    ]


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    bounds, q, k, v, g, beta = _in_documents(keywords, initial_state, query, key, value, g, beta)
    (q, k, v), context = _operands(q, k, v)
    with context, saving_no_convolution():
        output, state = ops.gated_delta_rule(
            q,
            k,
            v,
            g,
            beta,
            normalize_qk=use_qk_l2norm_in_kernel,
            initial_state=initial_state,
            cu_seqlens=bounds,
        )
    return in_rows(output, query).to(query.dtype), state if output_final_state else None


def delta_step(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    _require_one_token(query.shape[1], query, key, value, g, beta, initial_state)
    if initial_state is None or value.dtype == torch.float64:
        raise Refusal("it had no state, or was in float64")
    state, (q, k, v) = initial_state.to(torch.float32, copy=True), (x[:, 0] for x in (query, key, value))
    output = ops.gated_delta_step(q, k, v, g[:, 0], beta[:, 0], state, normalize_qk=use_qk_l2norm_in_kernel)
    return output[:, None].to(query.dtype), state if output_final_state else None


def scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, inf),
    return_final_states: bool = False,
    **keywords: Any,
) -> Any:
    """Its output is in fp32, as theirs is."""
    if keywords.get("z") is not None or (D is not None and D.dim() != 1):
        raise Refusal("it has a gate, or a D for each channel")
    bounds, x, dt, B, C = _in_documents(keywords, initial_states, hidden_states, dt, B, C)
    (x, B, C), context = _operands(x, B, C)
    with context, saving_no_convolution():
        output, state = ops.ssd_scan(
            x,
            dt,
            A,
            B,
            C,
            D=D,
            dt_bias=dt_bias,
            dt_softplus=dt_softplus,
            dt_limit=dt_limit,
            initial_state=initial_states,
            cu_seqlens=bounds,
        )
    output = in_rows(output, hidden_states).float()
    return (output, state.contiguous()) if return_final_states else output


def scan_step(
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    z: Tensor | None = None,
    **keywords: Any,
) -> Tensor:
    _require_one_token(1, state, hidden_states, dt, A, B, C, D, dt_bias)
    if z is not None:
        raise Refusal("it has a gate")
    D, dt_bias = (None if each is None else _by_head(each, 1) for each in (D, dt_bias))
    dt, A, limit = _by_head(dt, 2), _by_head(A, 1), (0.0 if dt_softplus else -inf, inf)
    return ops.ssd_step(
        hidden_states, dt, A, B, C, state, D=D, dt_bias=dt_bias, dt_softplus=dt_softplus, dt_limit=limit
    )


def _by_head(x: Tensor, axes: int) -> Tensor:
    """What has only been expanded beyond its first axes."""
    while x.dim() > axes:
        if x.shape[-1] > 1 and x.stride(-1):
            raise Refusal("its decay differs within a head")
        x = x[..., 0]
    return x


def _in_documents(keywords: dict[str, Any], state: Tensor | None, *tensors: Tensor) -> tuple[Any, ...]:
    if tensors[0].dtype == torch.float64:
        raise Refusal("it was in float64, which its own code rounds to fp32")
    if (found := in_documents(keywords, *tensors))[0] is not None and state is not None:
        raise Refusal("it had a state for each row, but several documents in one")
    return found


def _operands(*tensors: Tensor) -> tuple[list[Tensor], Any]:
    """With the context to run in. The model keeps its state in fp32, and it may be beyond fp16's range."""
    if (autocast_dtype(tensors[0]) or tensors[0].dtype) != torch.float16:
        return [*tensors], nullcontext()
    return [each.float() for each in tensors], torch.autocast(tensors[0].device.type, enabled=False)


def _require_one_token(length: int, *tensors: Tensor | None) -> None:
    if length != 1 or (torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)):
        raise Refusal("its step had several tokens, or needed a gradient")
