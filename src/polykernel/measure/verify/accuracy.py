"""The accuracy that every operator promises: against float64, twice eager's error and one last place."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

Needs = Collection[int] | None
"""The places of the arguments that require a gradient. None is for all."""


def tensors_of(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)


def is_variable(arg: object) -> bool:
    return isinstance(arg, Tensor) and arg.is_floating_point()


def leaves(args: Sequence[Any], needs: Needs = None, dtype: torch.dtype | None = None) -> list[Any]:
    """The arguments as leaves, with their strides kept."""
    return [
        arg.detach().to(dtype or arg.dtype).requires_grad_(needs is None or index in needs)
        if is_variable(arg)
        else arg
        for index, arg in enumerate(args)
    ]


def upstream_for(outputs: Sequence[Tensor]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(output.shape, generator=generator).to(output) for output in outputs]


def run(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    needs: Needs = None,
    dtype: torch.dtype | None = None,
    upstream: Sequence[Tensor] | None = None,
) -> tuple[list[Tensor], Sequence[Tensor]]:
    """The outputs, then the gradients; and the upstream gradients that were used."""
    args = leaves(args, needs, dtype)
    options = {name: arg.to(dtype) if is_variable(arg) else arg for name, arg in (kwargs or {}).items()}
    outputs = tensors_of(function(*args, **options))
    upstream = upstream or upstream_for(outputs)
    wanted = [arg for arg in args if isinstance(arg, Tensor) and arg.requires_grad]
    pairs = [(out, grad.to(out)) for out, grad in zip(outputs, upstream, strict=True) if out.requires_grad]
    gradients = (
        torch.autograd.grad([out for out, _ in pairs], wanted, [g for _, g in pairs]) if wanted else ()
    )
    return [*(output.detach() for output in outputs), *gradients], upstream


def error_and_limit(
    actual: Tensor, eager: Tensor, exact: Tensor, magnitude: float = 0.0
) -> tuple[float, float]:
    """`magnitude` is the size of the terms, for results that are a difference of much larger ones."""
    if actual.numel() == 0:
        return 0.0, 0.0
    last_place = torch.finfo(actual.dtype).eps * max(exact.abs().max().item(), magnitude)
    error, eager_error = ((v.to(exact.device).double() - exact).abs().max().item() for v in (actual, eager))
    return error, 2 * eager_error + last_place
