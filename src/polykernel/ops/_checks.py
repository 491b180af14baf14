"""Argument checks that every operator shares. Each error names the argument."""

from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def as_python(option: Any) -> Any:
    """The Python value of a NumPy scalar or of a tensor without dimensions, which torch takes as options."""
    if option is None or type(option) in (int, float, bool, str):
        return option
    is_scalar = getattr(option, "ndim", None) == 0 and not getattr(option, "requires_grad", False)
    return option.item() if is_scalar else option


@lru_cache(256)
def rounded_to(dtype: torch.dtype, number: float) -> float:
    """Cached, so that a new size's plan has no `item`, which would keep its layer out of a CUDA graph."""
    return torch.tensor(number, dtype=dtype, device="cpu").item()


def check_tensor(
    name: str,
    value: object,
    *,
    like: Tensor | None = None,
    min_dims: int = 0,
    dtypes: Sequence[torch.dtype] = (),
) -> None:
    """A dense tensor, on the same device as `like`. By default, of any floating-point dtype."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor; got {type(value).__name__}")
    if not (value.dtype in dtypes if dtypes else value.is_floating_point()):
        wanted = "an integer dtype" if dtypes == INTEGERS else f"dtype {dtypes[0]}" if dtypes else None
        raise TypeError(f"{name} must have {wanted or 'a floating-point dtype'}; got {value.dtype}")
    if value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor; got {value.layout}")
    if value.dim() < min_dims:
        raise ValueError(f"{name} must have at least {min_dims} dimensions; got shape {tuple(value.shape)}")
    if like is not None and value.device != like.device:
        raise ValueError(f"{name} is on {value.device}, but the other tensors are on {like.device}")


def check_shape(name: str, value: Tensor, expected: tuple[int, ...], why: str) -> None:
    if value.shape != expected:
        raise ValueError(f"{name} must have shape {tuple(expected)}, {why}; got {tuple(value.shape)}")


def check_number(name: str, value: object, *, minimum: float = float("-inf")) -> None:
    if not isinstance(value, (int, float)):
        raise TypeError(f"{name} must be a number; got {type(value).__name__}")
    if not value >= minimum:
        raise ValueError(f"{name} must be a number no less than {minimum}; got {value}")


def check_int(name: str, value: object, *, axis_of: Tensor | None = None) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an int; got {type(value).__name__}")
    if axis_of is not None and not -axis_of.dim() <= value < axis_of.dim():
        raise ValueError(f"{name} must name a dimension of shape {tuple(axis_of.shape)}; got {value}")


def check_option(name: str, value: object, options: Collection[str]) -> None:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}; got {value!r}")
