"""Each rotary layout in terms of the rope operator. Recognition confirms the very code that later runs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .formulas import Rope


def unpacked(rope: Rope, arguments: Sequence[Any]) -> Sequence[Any] | None:
    """The function's arguments with cos and sin apart. None if they are not packed as was confirmed."""
    if len(arguments) != rope.rotated + (2 if rope.packing == "apart" else 1):
        return None
    if rope.packing == "apart":
        return arguments
    *heads, tables = arguments
    if rope.packing == "pair":
        return [*heads, *tables] if type(tables) is tuple and len(tables) == 2 else None
    is_plain = isinstance(tables, Tensor) and type(tables).__module__.partition(".")[0] == "torch"
    if not is_plain or tables.dtype != torch.complex64 or not tables.dim():
        return None
    return [*heads, *[torch.view_as_real(tables.resolve_conj()).flatten(-2)] * 2]


def operator_tables(rope: Rope, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    if rope.sin_first:
        cos, sin = sin, cos
    cos, sin = _per_element(cos, rope), _per_element(sin, rope)
    return cos, -sin if rope.backwards else sin


def rotate(
    operator: Callable[..., tuple[Tensor, Tensor]],
    rope: Rope,
    heads_axis: int,
    tensors: Sequence[Tensor],
    of_one: Callable[..., Tensor] | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """What a function with the layout `rope` returns for `tensors`, which are its `unpacked` arguments.

    `of_one` is the operator `rope_one`, which reads alternating tables and saves a cast of the result.
    """
    inputs, (cos, sin) = tensors[:-2], operator_tables(rope, *tensors[-2:])
    start = inputs[0].shape[-1] - cos.shape[-1] if rope.trailing else 0
    parts = [x[..., start:] if start else x for x in inputs]
    if rope.separates:
        parts = [x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2) for x in parts]
    alternating, promoted = rope.tables == "alternating", torch.promote_types(inputs[0].dtype, cos.dtype)
    if of_one is not None and (alternating or (rope.keeps_dtype and promoted != inputs[0].dtype)):
        parts = parts if rope.keeps_dtype else [x.to(promoted) for x in parts]
        turned: Sequence[Tensor] = [
            of_one(x, cos, sin, heads_axis, rope.interleaved, alternating) for x in parts
        ]
    else:
        # The operator turns two tensors, and one head is the least that the second can be.
        q, k = parts if len(parts) == 2 else (parts[0], parts[0].detach().narrow(heads_axis, 0, 1))
        turned = operator(q, k, cos, sin, unsqueeze_dim=heads_axis, interleaved=rope.interleaved)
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
    if rope.tables in ("elements", "alternating"):
        return table
    if rope.tables == "first half":
        table = table[..., : table.shape[-1] // 2]
    return torch.stack((table, table), dim=-1 if rope.interleaved else -2).flatten(-2)
