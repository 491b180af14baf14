"""Unpacking bitsandbytes' 4-bit weights. `kernelize` uses it."""

import torch
from torch import Tensor

from ...runtime import backends
from ...runtime.plan import Buffer, Plan
from .._checks import check_int, check_number, check_shape, check_tensor
from .._op import operator
from .._plans import planned
from . import reference
from .reference import GROUP


def nf4_dequantize(
    packed: Tensor,
    table: Tensor,
    scales: Tensor,
    scale_table: Tensor | None,
    group_scales: Tensor | None,
    offset: Tensor | None,
    rows: int,
    cols: int,
    block: int,
    dtype: torch.dtype,
) -> Tensor:
    """The matrix `table[code] * scale`, rounded once to `dtype`. It has no gradient.

    Each byte of `packed` has two codes, the first in its high half. `table` has their 16 values, NF4's or any
    others. In row-major order, each `block` codes share one of `scales`. With double quantisation those are
    bytes, which stand for `scale_table[byte] * group_scale + offset`, with a group to each 256.
    """
    given = table, scales, scale_table, group_scales, offset
    constants = (each.detach() if isinstance(each, Tensor) else each for each in given)
    return unpack(packed, *constants, rows, cols, block, dtype)  # type: ignore[arg-type, call-arg]


@operator("nf4_dequantize", reference.nf4_dequantize, runs_anywhere=True)
def unpack(
    packed: Tensor,
    table: Tensor,
    scales: Tensor,
    scale_table: Tensor | None,
    group_scales: Tensor | None,
    offset: Tensor | None,
    rows: int,
    cols: int,
    block: int,
    dtype: torch.dtype,
) -> Tensor:
    result = packed.new_empty(rows, cols, dtype=dtype)
    _launch(result, block, packed, table, scales, scale_table, group_scales, offset)
    return result


@unpack.check
def _(
    packed: Tensor,
    table: Tensor,
    scales: Tensor,
    scale_table: Tensor | None,
    group_scales: Tensor | None,
    offset: Tensor | None,
    rows: int,
    cols: int,
    block: int,
    dtype: torch.dtype,
) -> None:
    for name, size, least in (("rows", rows, 0), ("cols", cols, 0), ("block", block, 1)):
        check_int(name, size)
        check_number(name, size, minimum=least)
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise TypeError(f"dtype must be a floating-point dtype; got {dtype}")
    check_tensor("packed", packed, dtypes=[torch.uint8])
    if packed.numel() != (size := (rows * cols + 1) // 2):
        raise ValueError(f"packed must have {size} bytes, one for two codes; got {packed.numel()}")
    blocks = -(-rows * cols // block)
    is_nested = scale_table is not None or group_scales is not None or offset is not None
    wanted: list[tuple[str, Tensor | None, tuple[int, ...], str]] = [
        ("table", table, (16,), "a value for each code"),
        ("scales", scales, (blocks,), "one for each block"),
        ("scale_table", scale_table, (256,), "a value for each byte"),
        ("group_scales", group_scales, (-(-blocks // GROUP),), f"one for each {GROUP} blocks"),
        ("offset", offset, (), "a single number"),
    ]
    for name, tensor, shape, why in wanted if is_nested else wanted[:2]:
        dtypes = [torch.uint8] if is_nested and name == "scales" else []
        check_tensor(name, tensor, like=packed, dtypes=dtypes)
        check_shape(name, tensor, shape, why)  # type: ignore[arg-type]


@unpack.accepts
def _(
    packed: Tensor,
    table: Tensor,
    scales: Tensor,
    scale_table: Tensor | None,
    group_scales: Tensor | None,
    offset: Tensor | None,
    rows: int,
    cols: int,
    block: int,
    dtype: torch.dtype,
) -> bool:
    numbers = (table, scales) if offset is None else (table, scale_table, group_scales, offset)
    is_fp32 = all(each is not None and each.dtype == torch.float32 for each in numbers)
    has_kernel = not packed.is_cpu or backends.forced == "triton"  # There is none in C++.
    return has_kernel and is_fp32 and block > 1 and block & (block - 1) == 0


@planned
def _launch(plan: Plan, result: Buffer, block: int, *inputs: Buffer | None) -> None:
    plan.kernels(__package__).run(plan, result, block, [each and plan.contiguous(each) for each in inputs])
