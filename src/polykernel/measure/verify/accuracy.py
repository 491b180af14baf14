"""One call of an operator, forward and backward, in a form that can be compared."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...ops.catalogue import Place, is_variable

Needs = Collection[Place] | None
"""The arguments that require a gradient. None is for all the positional ones."""


def tensors_of(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)


def leaves(args: Sequence[Any], needs: Needs = None, dtype: torch.dtype | None = None) -> list[Any]:
    """The arguments as leaves, with their strides kept."""
    return [_leaf(arg, needs is None or index in needs, dtype) for index, arg in enumerate(args)]


def upstream_for(outputs: Sequence[Tensor]) -> list[Tensor]:
    """One for each output, though only those that require a gradient use theirs."""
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
    options = {name: _leaf(arg, name in (needs or ()), dtype) for name, arg in (kwargs or {}).items()}
    outputs = tensors_of(function(*args, **options))
    upstream = upstream or upstream_for(outputs)
    wanted = [arg for arg in (*args, *options.values()) if isinstance(arg, Tensor) and arg.requires_grad]
    pairs = [(out, grad.to(out)) for out, grad in zip(outputs, upstream, strict=True) if out.requires_grad]
    gradients = torch.autograd.grad([out for out, _ in pairs], wanted, [g for _, g in pairs]) if pairs else ()
    return [*(output.detach() for output in outputs), *gradients], upstream


def _leaf(arg: Any, needed: bool, dtype: torch.dtype | None) -> Any:
    return arg.detach().to(dtype or arg.dtype).requires_grad_(needed) if is_variable(arg) else arg
