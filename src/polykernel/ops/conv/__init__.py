"""A depthwise convolution over each token and those before it, with its activation."""

import torch
from torch import Tensor

from .._checks import INTEGERS, check_shape, check_tensor
from .._context import autocast_dtype, own_operator
from .._documents import checked, documents_in
from . import reference
from .operators import convolve, step

_ACTIVATIONS = None, "silu", "swish"


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    initial_state: Tensor | None = None,
    return_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`activation(bias + sum(weight[:, j] * x[:, t - (K - 1) + j]))`, for `x [B, T, C]` and `weight [C, K]`.

    The activation is None or "silu". Each row is a document, unless `cu_seqlens` splits a single one. A state
    is the inputs before a document, `[documents, K - 1, C]`, and by default zeros.

    >>> causal_conv1d(torch.tensor([[[1.0], [2.0], [3.0]]]), torch.tensor([[10.0, 1.0]])).flatten()
    tensor([ 1., 12., 23.])
    """
    _check(x, weight, bias, activation, "[rows, tokens, channels]")
    if cu_seqlens is not None:
        check_tensor("cu_seqlens", cu_seqlens, dtypes=INTEGERS, min_dims=1)
    if initial_state is not None:
        check_tensor("initial_state", initial_state, like=x)
        shape = documents_in(x, cu_seqlens), weight.shape[1] - 1, x.shape[2]
        check_shape("initial_state", initial_state, shape, "the inputs before each document")
    if own := own_operator("causal_conv1d", (x, weight, bias, initial_state, cu_seqlens)):
        return own(x, weight, bias, activation, initial_state, return_final_state, cu_seqlens)  # type: ignore[no-any-return]
    return reference.with_states(
        convolve, x, weight, bias, activation, initial_state, bool(return_final_state), checked(cu_seqlens, x)
    )


def causal_conv1d_step(
    x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None
) -> Tensor:
    """`causal_conv1d` for one token, `x [B, C]`. It shifts `x` into `state` in place, and has no gradient.

    `state` is `[B, K - 1, C]`, or longer.
    """
    _check(x, weight, bias, activation, "[rows, channels]")
    check_tensor("state", state, like=x, min_dims=3)
    length = max(state.shape[1], weight.shape[1] - 1)
    check_shape("state", state, (x.shape[0], length, x.shape[1]), "the inputs before x")
    bias = None if bias is None else bias.detach()
    return step(x.detach(), state.detach(), weight.detach(), bias, activation is not None)


def _check(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, axes: str) -> None:
    check_tensor("x", x)
    if x.dim() != axes.count(",") + 1:
        raise ValueError(f"x must be {axes}; got shape {tuple(x.shape)}")
    check_tensor("weight", weight, like=x, min_dims=2)
    check_shape("weight", weight, (x.shape[-1], max(weight.shape[-1], 1)), "a filter for each channel")
    if bias is not None:
        check_tensor("bias", bias, like=x)
        check_shape("bias", bias, (x.shape[-1],), "one for each channel")
    if activation not in _ACTIVATIONS:
        raise ValueError(f"activation must be None or 'silu'; got {activation!r}")
