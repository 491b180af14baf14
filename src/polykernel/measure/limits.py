"""The accuracy that every operator promises: twice eager's error and one last place. Integers are exact."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..ops.catalogue import is_variable
from ..runtime import use_backend
from .errors import MeasureError

# Of the largest value. It holds where the device's own eager results are wrong too.
GROSS_ERROR = 0.1


def without_kernels(reference: Callable[..., Any]) -> Callable[..., Any]:
    """`reference`, with plain PyTorch also for an operator that it is handed as an argument."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with use_backend("reference"):
            return reference(*args, **kwargs)

    return call


def error_and_limit(
    actual: Tensor, eager: Tensor, exact: Tensor, magnitude: float = 0.0, precision: float = 0.0
) -> tuple[float, float]:
    """`exact` is the reference in a wider dtype. Indices and quantised values must equal eager's.

    `magnitude` is the size of the terms, for results that are a difference of much larger ones. `precision`
    is how far `exact` itself can be trusted, as a share of its largest value.
    """
    if actual.numel() == 0:
        return 0.0, 0.0
    if not is_variable(actual):
        return (bits(actual) != bits(eager)).sum().item(), 0.0
    last_place = max(torch.finfo(actual.dtype).eps, precision) * max(_largest(exact), magnitude)
    error, eager_error = (_largest(v.to(exact.device).to(exact.dtype) - exact) for v in (actual, eager))
    return error, 2 * eager_error + last_place


def share_of_limit(name: str, actual: Tensor, eager: Tensor, exact: Tensor, precision: float = 0.0) -> float:
    """The error of the result called `name`, as a share of its limit. Raises if it is beyond it."""
    if (actual.shape, actual.dtype) != (eager.shape, eager.dtype):
        raise MeasureError(
            f"{name} disagrees with the reference: {_described(actual)}, not {_described(eager)}"
        )
    error, limit = error_and_limit(actual, eager, exact, precision=precision)
    if not error:
        return 0.0
    if not is_variable(actual):
        raise MeasureError(f"{name} disagrees with the reference in {error} of {actual.numel()} elements")
    limit = min(limit, GROSS_ERROR * _largest(exact) + torch.finfo(actual.dtype).eps)
    if not error <= limit:
        raise MeasureError(f"{name} disagrees with the reference by {error:.3g}; the limit is {limit:.3g}")
    return error / limit


def bits(tensor: Tensor) -> Tensor:
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def _largest(tensor: Tensor) -> float:
    return tensor.abs().max().item()


def _described(tensor: Tensor) -> str:
    return f"{tuple(tensor.shape)} in {tensor.dtype}"
