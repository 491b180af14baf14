"""Each rotary layout in terms of the rope operator. Recognition confirms the very code that later runs."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .formulas import Rope


def rotate(
    operator: Callable[..., tuple[Tensor, Tensor]], rope: Rope, heads_axis: int, tensors: Sequence[Tensor]
) -> Tensor | tuple[Tensor, ...]:
    """What a function with the layout `rope` returns for `tensors`, which are its arguments in order."""
    *inputs, cos, sin = tensors
    if rope.sin_first:
        cos, sin = sin, cos
    cos, sin = _per_element(cos, rope), _per_element(sin, rope)
    start = inputs[0].shape[-1] - cos.shape[-1] if rope.trailing else 0
    parts = [x[..., start:] if start else x for x in inputs]
    if rope.separates:
        parts = [x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2) for x in parts]
    # The operator turns two tensors, and one head is the least that the second can be.
    q, k = parts if len(parts) == 2 else (parts[0], parts[0].detach().narrow(heads_axis, 0, 1))
    options = {"unsqueeze_dim": heads_axis, "interleaved": rope.interleaved}
    turned = operator(q, k, cos, -sin if rope.backwards else sin, **options)
    results = []
    for x, result in zip(inputs, turned, strict=False):
        result = result.to(x.dtype) if rope.keeps_dtype else result
        result = torch.cat((x[..., :start], result), dim=-1) if start else result
        results.append(result.contiguous() if rope.contiguous else result)
    return results[0] if len(results) == 1 else tuple(results)


def standard_table(table: Tensor, heads_axis: int) -> Tensor:
    """`[batch, sequence, rotary]`, from a table with no batch or with an axis of size one for the heads."""
    return table.unsqueeze(0) if table.dim() == 2 else table.squeeze(heads_axis)


def _per_element(table: Tensor, rope: Rope) -> Tensor:
    if rope.tables == "elements":
        return table
    if rope.tables == "first half":
        table = table[..., : table.shape[-1] // 2]
    return torch.stack((table, table), dim=-1 if rope.interleaved else -2).flatten(-2)
