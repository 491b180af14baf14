"""The definition, in plain PyTorch."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from .._context import autocast_dtype
from .._documents import documents_in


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
    return with_states(convolve, x, weight, bias, activation, initial_state, return_final_state, cu_seqlens)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, cu_seqlens: Tensor | None, silu: bool) -> Tensor:
    wide, length = x.to(torch.promote_types(x.dtype, torch.float32)), x.shape[1]
    filters = weight.to(wide.dtype).T.contiguous().unbind()
    total = wide * filters[-1] if bias is None else torch.addcmul(bias.to(wide.dtype), wide, filters[-1])
    if cu_seqlens is not None:
        tokens = torch.arange(length, device=x.device)
        ages = (tokens - cu_seqlens[_documents_of(tokens, cu_seqlens)])[:, None]
    padded = functional.pad(wide, (0, 0, len(filters) - 1, 0))
    for first, each in enumerate(filters[:-1]):
        earlier = padded[:, first : first + length]
        earlier = earlier if cu_seqlens is None else earlier.where(ages >= len(filters) - 1 - first, 0)
        total = torch.addcmul(total, earlier, each)
    total = total.to(x.dtype).contiguous()
    return functional.silu(total) if silu else total


def step(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
    inputs = torch.cat((state.to(x.dtype), x[:, None]), 1)
    state.copy_(inputs[:, 1:])
    return convolve(inputs[:, -weight.shape[1] :], weight, bias, None, silu)[:, -1].contiguous()


def with_states(
    convolve: Callable[..., Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    state: Tensor | None,
    returns_state: bool,
    cu_seqlens: Tensor | None,
) -> Tensor | tuple[Tensor, Tensor]:
    """States are rare, so they are simply put before their documents."""
    x = x if x.dtype == torch.float64 else x.to(autocast_dtype(x) or x.dtype)
    if state is None and not returns_state:
        return convolve(x, weight, bias, cu_seqlens, activation is not None)
    (_, length, channels), reach, documents = x.shape, weight.shape[1] - 1, documents_in(x, cu_seqlens)
    state = x.new_zeros(documents, reach, channels) if state is None else state.to(x.dtype)
    if cu_seqlens is None:
        whole = torch.cat((state, x), 1)
        result, final = (
            convolve(whole, weight, bias, None, activation is not None)[:, reach:],
            whole[:, length:],
        )
    else:
        tokens, steps = (torch.arange(each, device=x.device) for each in (length, reach))
        bounds = cu_seqlens + reach * torch.arange(documents + 1, device=x.device)
        places = tokens + reach * (_documents_of(tokens, cu_seqlens) + 1)
        order = torch.cat(((bounds[:-1, None] + steps).flatten(), places)).argsort()
        whole = torch.cat((state.flatten(0, 1)[None], x), 1).index_select(1, order)
        result = convolve(whole, weight, bias, None, activation is not None).index_select(1, places)
        final = whole[0].index_select(0, (bounds[1:, None] - reach + steps).flatten()).view(state.shape)
    return (
        (result.contiguous(), final.clone(memory_format=torch.contiguous_format))
        if returns_state
        else result.contiguous()
    )


def _documents_of(tokens: Tensor, cu_seqlens: Tensor) -> Tensor:
    return torch.searchsorted(cu_seqlens[1:-1].long().contiguous(), tokens, right=True)
