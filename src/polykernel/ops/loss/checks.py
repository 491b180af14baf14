"""Argument checks of the losses."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._compat.modes import is_exporting
from .._checks import INTEGERS, check_int, check_number, check_option, check_shape, check_tensor
from .._shards import is_distributed
from .layout import Head

REDUCTIONS = ("mean", "sum", "none")
HEAD_NAMES = "input", "linear_weight", "linear_bias"


def check_head(input: Tensor, weight: Tensor, bias: Tensor | None, names: Sequence[str] = HEAD_NAMES) -> None:
    of_input, of_weight, of_bias = names
    check_tensor(of_input, input, min_dims=1)
    check_tensor(of_weight, weight, like=input)
    if weight.dim() != 2 or weight.shape[1] != input.shape[-1]:
        raise ValueError(
            f"{of_weight} must have shape (classes, {input.shape[-1]}), like the last dimension of "
            f"{of_input}; got {tuple(weight.shape)}"
        )
    if is_distributed(weight) and not is_distributed(input):
        raise TypeError(
            f"{of_weight} is a DTensor, so {of_input} must be one too, to say how the ranks share its "
            "tokens. Under FSDP, make this call inside the forward of the module that owns the weight"
        )
    if bias is not None:
        check_tensor(of_bias, bias, like=input)
        check_shape(of_bias, bias, weight.shape[:1], "one for each class")


def check_linear(head: Head, target: Tensor, ignore_index: int) -> None:
    check_head(*head)
    check_target(target, head.input, head.linear_weight.shape[0], ignore_index)
    check_dtypes(head, HEAD_NAMES)


def check_dtypes(head: Head, names: Sequence[str]) -> None:
    for name, tensor in zip(names[1:], head[1:], strict=True):
        if tensor is not None and tensor.dtype != head.input.dtype:
            raise TypeError(f"{name} must have {names[0]}'s dtype, {head.input.dtype}; got {tensor.dtype}")


def check_target(target: Tensor, input: Tensor, classes: int, ignore_index: int) -> None:
    if not isinstance(target, Tensor):
        raise TypeError(f"target must be a tensor; got {type(target).__name__}")
    if target.dtype not in INTEGERS or target.layout != torch.strided:
        raise TypeError(
            f"target must be a dense tensor of class indices; got {target.dtype}, {target.layout}"
        )
    if target.device != input.device:
        raise ValueError(f"target is on {target.device}, but input is on {input.device}")
    check_shape("target", target, input.shape[:-1], "like input without its last dimension")
    if classes == 0:
        raise ValueError("there must be at least one class, but input or linear_weight gives none")
    check_int("ignore_index", ignore_index)


def class_dim(input: Tensor, target: Tensor, dim: int | None) -> int:
    """The last, or the second as in PyTorch: whichever the target's shape allows, unless `dim` names one."""
    if dim is not None:
        check_int("dim", dim, axis_of=input)
        return dim
    if input.dim() <= 2 or not isinstance(target, Tensor) or target.dim() != input.dim() - 1:
        return -1
    if not _is_shape(target, (input.shape[0], *input.shape[2:])):
        return -1
    if not _is_shape(target, input.shape[:-1]) or input.shape[1] == 1:
        return 1
    raise ValueError(
        f"input of shape {tuple(input.shape)} and target of shape {tuple(target.shape)} leave open where the "
        "classes are. Pass dim=-1 for the last dimension, or dim=1 for the second, as in PyTorch"
    )


def _is_shape(tensor: Tensor, shape: Sequence[int]) -> bool:
    if not is_exporting():
        return tensor.shape == tuple(shape)
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    # An export may not learn that a dynamic length differs from the number of classes.
    return all(statically_known_true(size == other) for size, other in zip(tensor.shape, shape, strict=True))


def check_class_weight(weight: Tensor | None, input: Tensor, classes: int) -> None:
    if weight is not None:
        check_tensor("weight", weight, like=input)
        check_shape("weight", weight, (classes,), "one for each class")
        if weight.requires_grad and torch.is_grad_enabled():
            raise ValueError("weight must not require a gradient: as in PyTorch, class weights get none")


def check_loss_options(reduction: str, label_smoothing: float, z_loss: float) -> None:
    check_option("reduction", reduction, REDUCTIONS)
    check_number("label_smoothing", label_smoothing, minimum=0.0)
    if label_smoothing > 1:
        raise ValueError(f"label_smoothing must be between 0 and 1; got {label_smoothing}")
    check_number("z_loss", z_loss, minimum=0.0)


def check_positive(*, optional: bool = False, **values: float | None) -> None:
    for name, value in values.items():
        if value is not None or not optional:
            check_number(name, value)
            if value is None or not 0 < value < math.inf:
                raise ValueError(f"{name} must be positive and finite; got {value}")
