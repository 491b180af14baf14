"""Group norm in plain PyTorch. This is its definition."""

import torch
from torch import Tensor
from torch.nn import functional

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def is_channels_last(x: Tensor) -> bool:
    """With no gaps. As torch's kernels do, it also goes by the strides of axes that have one element."""
    if x.dim() not in CHANNELS_LAST or x.is_contiguous() or not (moved := x.movedim(1, -1)).is_contiguous():
        return False
    return all(moved.stride(axis - 1) >= moved.stride(axis) * moved.shape[axis] for axis in range(1, x.dim()))


def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    activation: str | None = None,
) -> Tensor:
    if all(parameter is None or parameter.dtype == x.dtype for parameter in (weight, bias)):
        normed = _normalise(x, num_groups, weight, bias, eps)
    else:  # Only some devices take mixed dtypes, so widen as those do.
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        weight, bias = (None if each is None else each.to(wide.dtype) for each in (weight, bias))
        normed = _normalise(wide, num_groups, weight, bias, eps).to(x.dtype)
    if is_channels_last(x):
        normed = normed.movedim(1, -1).contiguous().movedim(-1, 1)
    return normed if activation is None else functional.silu(normed)


def with_statistics(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    num_groups: int,
    eps: float,
    activation: str | None,
    dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor]:
    """And each group's mean and inverse deviation, as `[batch, groups, 2]`."""
    groups = x.detach().float().reshape(x.shape[0], num_groups, x.shape[1:].numel() // num_groups)
    mean = groups.mean(-1, keepdim=True)
    inverse = torch.rsqrt((groups - mean).square().mean(-1, keepdim=True) + eps)
    result = group_norm(x.to(dtype or x.dtype), num_groups, weight, bias, eps, activation)
    return result, torch.cat([mean, inverse], -1)


def _normalise(x: Tensor, num_groups: int, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """Torch's kernels lose digits on a channels-last input, and fail on a bias with no weight."""
    weight = torch.ones_like(bias) if weight is None and bias is not None else weight
    return torch.group_norm(x.contiguous(), num_groups, weight, bias, eps)
