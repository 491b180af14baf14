"""The accuracy that every operator promises: twice eager's error and one last place. Integers are exact."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops.catalogue import Entry, Maker, Place, Sample, is_variable
from ..runtime import use_backend
from .errors import MeasureError

# Of the largest value. It holds where the device's own eager results are wrong too.
GROSS_ERROR = 0.1
FP32_PRECISION = 2e-5  # Of the largest value. Sums over millions of rows differ by their order.

Needs = Collection[Place] | None
"""The arguments that require a gradient. None is for all the positional ones."""

# Decorates a reference, so that it has plain PyTorch also for an operator that it is handed as an argument.
without_kernels = use_backend("reference")


def check_accuracy(
    entry: Entry, sample: Sample, needs: Sequence[Place], make: Maker | None = None
) -> tuple[float, Sequence[Tensor]]:
    """The largest error as a share of its limit, and the upstream gradients. Raises beyond the limit.

    The exact result is in float64, on the CPU. With the maker of a large sample it is in fp32, on its device.
    """
    reference = without_kernels(entry.reference)
    eager, upstream = run(reference, sample.args, sample.kwargs, needs, make=make)
    wide, dtype = (sample, torch.float32) if make else (sample.map(Tensor.cpu), torch.float64)
    exact, _ = run(reference, wide.args, wide.kwargs, needs, dtype, upstream)
    actual, _ = run(entry.function, sample.args, sample.kwargs, needs, upstream=upstream)
    names = [f"output {index}" for index in range(len(upstream))]
    names += [f"gradient {index}" for index in range(len(eager) - len(upstream))]
    results = zip(names, actual, eager, exact, strict=True)
    precision = FP32_PRECISION if make else entry.precision
    return max(_share_of_limit(*result, precision) for result in results), upstream


def run(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    needs: Needs = None,
    dtype: torch.dtype | None = None,
    upstream: Sequence[Tensor] | None = None,
    make: Maker | None = None,
) -> tuple[list[Tensor], Sequence[Tensor]]:
    """The outputs, then the gradients; and the upstream gradients that were used."""
    args = leaves(args, needs, dtype)
    options = {name: _leaf(arg, name in (needs or ()), dtype) for name, arg in (kwargs or {}).items()}
    outputs = tensors_of(function(*args, **options))
    upstream = upstream or upstream_for(outputs, make)
    wanted = [arg for arg in (*args, *options.values()) if isinstance(arg, Tensor) and arg.requires_grad]
    pairs = [(out, grad.to(out)) for out, grad in zip(outputs, upstream, strict=True) if out.requires_grad]
    gradients = torch.autograd.grad([out for out, _ in pairs], wanted, [g for _, g in pairs]) if pairs else ()
    return [*(output.detach() for output in outputs), *gradients], upstream


def tensors_of(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)


def leaves(args: Sequence[Any], needs: Needs = None, dtype: torch.dtype | None = None) -> list[Any]:
    """The arguments as leaves, with their strides kept."""
    return [_leaf(arg, needs is None or index in needs, dtype) for index, arg in enumerate(args)]


def upstream_for(outputs: Sequence[Tensor], make: Maker | None = None) -> list[Tensor]:
    """One for each output. Those from `make` have its strides, as in a model, and are made only if needed."""
    if make:
        return [torch.empty_like(y).copy_(make(*y.shape)) if y.requires_grad else y for y in outputs]
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(output.shape, generator=generator).to(output) for output in outputs]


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


def _share_of_limit(name: str, actual: Tensor, eager: Tensor, exact: Tensor, precision: float) -> float:
    if (actual.shape, actual.dtype) != (eager.shape, eager.dtype):
        found, expected = (f"{tuple(each.shape)} in {each.dtype}" for each in (actual, eager))
        raise MeasureError(f"{name} disagrees with the reference: {found}, not {expected}")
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


def _leaf(arg: Any, needed: bool, dtype: torch.dtype | None) -> Any:
    return arg.detach().to(dtype or arg.dtype).requires_grad_(needed) if is_variable(arg) else arg
