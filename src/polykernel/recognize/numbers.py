"""The numerical confirmation: values and gradients of two functions on the same random tensors."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

import torch
from torch import Tensor

Outputs = Tensor | Sequence[Tensor]

# Room for a different order of rounding, in units of the coarsest dtype's precision.
_ROUNDINGS = {torch.float32: 200, torch.bfloat16: 4, torch.float16: 8}
_TOLERANCE = {dtype: count * torch.finfo(dtype).eps for dtype, count in _ROUNDINGS.items()}


def sample(shape: Sequence[int], dtype: torch.dtype, seed: int, scale: Tensor | None = None) -> Tensor:
    """Random values from a generator of their own, so that the global one is left alone."""
    values = _noise(tuple(shape), seed)
    return (values if scale is None else values * scale).to(dtype, copy=True).requires_grad_()


def evaluate(function: Callable[[], Outputs], inputs: Sequence[Tensor]) -> list[Tensor]:
    """The outputs, then the gradients of the inputs."""
    result = function()
    outputs = [result] if isinstance(result, Tensor) else list(result)
    upstream = [_noise(tuple(output.shape), seed=100 + index) for index, output in enumerate(outputs)]
    gradients = torch.autograd.grad(outputs, inputs, upstream, materialize_grads=True)
    return [*(output.detach() for output in outputs), *gradients]


def distance(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest relative error as a share of the tolerance: at most 1 means agreement."""
    layouts = [[(tensor.shape, tensor.dtype) for tensor in side] for side in (actual, expected)]
    if layouts[0] != layouts[1]:
        return math.inf
    errors = [_error(ours, theirs) for ours, theirs in zip(actual, expected, strict=True)]
    tolerance = max(_TOLERANCE[tensor.dtype] for tensor in expected)
    return math.inf if any(map(math.isnan, errors)) else max(errors) / tolerance


def _error(ours: Tensor, theirs: Tensor) -> float:
    if torch.equal(ours, theirs):
        return 0.0
    wide = theirs.double()
    return torch.dist(ours.double(), wide).item() / max(float(torch.linalg.vector_norm(wide)), 1e-30)


@lru_cache(maxsize=128)
def _noise(shape: tuple[int, ...], seed: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)
