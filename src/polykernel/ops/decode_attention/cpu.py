"""`decode_attention` on the C++ kernels, whose arguments kernels.h describes."""

from collections.abc import Sequence
from typing import Any

from ...runtime.cpu.calls import call_kernel
from ...runtime.plan import Buffer, Plan
from .reference import Rotary

WIDEST_HEAD = 512


def run(
    plan: Plan, result: Buffer, inputs: Sequence[Any], window: int, scale: float, rotary: Rotary, _: bool
) -> None:
    q, k, v, keys, values, position, real, cos, sin, q_weight, k_weight, sinks = inputs
    (rows, heads, dim), (kv_heads, capacity, value_dim) = q.shape, values.shape[1:]
    options = float(rotary.eps), float(rotary.offset), rotary.casting == "llama", rotary.interleaved

    def store(
        x: Buffer, out: Buffer, at: Buffer | None, weight: Buffer | None, *tables: Buffer | None
    ) -> None:
        count, width = tables[0].shape if tables[0] else (1, 0)
        sizes = *x.shape, capacity if at else 1, width, width * (count > 1)
        call_kernel(
            plan, "decode_store", [x, weight, *tables, at, out], [*sizes, x.dtype, out.dtype, *options]
        )

    store(q, query := plan.empty(q.shape, result.dtype), None, q_weight, cos, sin)
    store(k, keys, position, k_weight, cos, sin)
    store(v, values, position, None, None, None)
    mask = (real.shape[1], real.dtype.itemsize) if real else (0, 0)
    sizes = rows, heads, kv_heads, dim, value_dim, capacity, window, *mask
    dtypes = (each.dtype for each in (result, keys, values, sinks or result))
    buffers = [query, keys, values, position, real, sinks, result]
    call_kernel(plan, "decode_attend", buffers, [*sizes, *dtypes, float(scale)])
