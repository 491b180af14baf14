"""One new token's attention over a KV cache, with its rotary and its write, for `generate`."""

from typing import Any

import torch
from torch import Tensor

from ...hardware import describe, vendor_of
from ...runtime import backends
from ...runtime.plan import Buffer, Plan
from .._checks import INTEGERS, check_shape, check_tensor
from .._op import operator
from .._plans import planned
from . import reference
from .cpu import WIDEST_HEAD
from .reference import NO_ROTARY, Rotary

__all__ = ["NO_ROTARY", "Rotary", "decode_attention"]


@operator(reference=reference.decode_attention, mutates=["keys", "values"], runs_anywhere=True)
def decode_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    position: Tensor,
    real: Tensor | None,
    sinks: Tensor | None,
    window: int,
    scale: float,
    dtype: torch.dtype,
    rotary: Rotary,
    overlaps: bool,
) -> Tensor:
    """`q`, `k` and `v` are `[rows, heads, dim]`, and the cache is `[rows, heads, capacity, dim]`.

    The token at `position` is in slot `position % capacity`. It sees itself, and of the tokens before it
    those that the cache still has, that are in the `window` unless that is 0, and that are not 0 in `real`.
    A head's entry in `sinks` is the score of one more token, whose value is zero. The products take their
    operands in `dtype`. It `overlaps` the kernel before it, where a chip can, if no recent kernel writes to
    the position, `real`, the norms' weights or the cache's older tokens.
    """
    result = q.new_empty(*q.shape[:2], v.shape[2], dtype=dtype)
    _launch(result, (q, k, v), keys, values, position, real, sinks, window, scale, rotary, overlaps)
    return result


@decode_attention.check
def _(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    position: Tensor,
    real: Tensor | None,
    sinks: Tensor | None,
    window: int,
    scale: float,
    dtype: torch.dtype,
    rotary: Rotary,
    overlaps: bool,
) -> None:
    for name, tensor in {"q": q, "k": k, "v": v, "keys": keys, "values": values}.items():
        check_tensor(name, tensor, like=q, min_dims=3)
    (rows, heads, dim), (kv_heads, capacity) = (*q.shape[:2], q.shape[-1]), keys.shape[1:3]
    if not kv_heads or heads % kv_heads or not capacity or window < 0:
        raise ValueError("keys must have a slot and a divisor of q's heads, and window must not be negative")
    check_tensor("position", position, like=q, dtypes=[torch.int64])
    wanted: list[tuple[str, Tensor | None, tuple[int, ...]]] = [
        ("q", q, (rows, heads, dim)),
        ("k", k, (rows, kv_heads, dim)),
        ("v", v, (rows, kv_heads, v.shape[-1])),
        ("keys", keys, (rows, kv_heads, capacity, dim)),
        ("values", values, (rows, kv_heads, capacity, v.shape[-1])),
        ("position", position, (1,)),
        ("sinks", sinks, (heads,)),
        ("q_weight", rotary.q_weight, (dim,)),
        ("k_weight", rotary.k_weight, (dim,)),
    ]
    if real is not None:
        check_tensor("real", real, like=q, dtypes=[torch.bool, *INTEGERS])
        wanted.append(("real", real, (rows, real.shape[-1])))
    if (rotary.q_weight is None) != (rotary.k_weight is None) or (rotary.cos is None) != (rotary.sin is None):
        raise ValueError("rotary must have both norms' weights or neither, and both tables or neither")
    if (cos := rotary.cos) is not None:
        table = 1 if len(cos) == 1 else rows, min(cos.shape[-1], dim) // 2 * 2
        wanted += [("cos", cos, table), ("sin", rotary.sin, table)]
    for name, each, shape in wanted:
        if each is not None:
            check_shape(name, each, shape, "to fit q and the cache")


def _has_kernel(q: Tensor, k: Tensor, v: Tensor, keys: Tensor, *others: Any) -> bool:
    *_, dtype, rotary, _ = others
    is_alike = all(each is None or each.dtype == q.dtype == k.dtype for each in rotary[:4])
    if q.is_cpu and backends.forced != "triton":
        return is_alike and max(q.shape[2], v.shape[2]) <= WIDEST_HEAD
    if not getattr(vendor_of(q.device), "describe", None):
        return False
    head_bytes = max(q.shape[2], v.shape[2]) * max(keys.dtype.itemsize, dtype.itemsize)
    return is_alike and head_bytes <= describe(q.device).decode.head_bytes


decode_attention.accepts(_has_kernel)  # type: ignore[arg-type]


@planned
def _launch(
    plan: Plan,
    result: Buffer,
    token: tuple[Buffer, ...],
    keys: Buffer,
    values: Buffer,
    position: Buffer,
    real: Buffer | None,
    sinks: Buffer | None,
    window: int,
    scale: float,
    rotary: Rotary,
    overlaps: bool,
) -> None:
    given: list[Buffer | None] = [*token, keys, values, position, real, *rotary[:4], sinks]  # type: ignore[list-item]
    inputs = [each and plan.contiguous(each) for each in given]
    overlaps = overlaps and not plan.copies  # A copy would be the kernel before.
    plan.kernels(__package__).run(plan, result, inputs, window, scale, rotary, overlaps)
