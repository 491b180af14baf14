"""The conversions in plain PyTorch, as searches in tables of what each code stands for."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._compat.modes import is_exporting
from .formats import BLOCK, FORMATS, NAN_SCALE, SCALES, Format


def mx_quantize(
    x: Tensor, format: str, axis: int = -1, scale_rounding: str = "up", ties: str = "even"
) -> tuple[Tensor, Tensor]:
    element, length = FORMATS[format], x.shape[axis]
    rows = x.detach().movedim(axis, -1).to(torch.promote_types(x.dtype, torch.float32))
    blocks = _in_groups(rows, BLOCK).contiguous()
    sizes = blocks.abs()
    largest = sizes.amax(-1, keepdim=True)
    scales = _scale_bytes(largest, element, scale_rounding)
    codes = _nearest_codes(sizes / _table(SCALES, x, rows.dtype)[scales], element, ties)
    codes = codes + blocks.signbit() * 2 ** (element.bits - 1)
    finite = largest.isfinite()
    codes, scales = codes.where(finite, 0).flatten(-2)[..., :length], scales.where(finite, NAN_SCALE)
    if element.per_byte == 2:
        pairs = _in_groups(codes, 2)
        codes = pairs[..., 0] + 16 * pairs[..., 1]
    values = _viewed(_restored(codes, axis, torch.uint8), element.dtype)
    return values, _restored(scales[..., 0], axis, torch.uint8)


def mx_dequantize(values: Tensor, scales: Tensor, format: str, dtype: torch.dtype, axis: int = -1) -> Tensor:
    element, wide = FORMATS[format], torch.promote_types(dtype, torch.float32)
    codes = _viewed(values, torch.uint8).movedim(axis, -1).int()
    if element.per_byte == 2:
        codes = torch.stack((codes % 16, codes // 16), dim=-1).flatten(-2)
    magnitudes = _table(element.magnitudes + element.specials, values, wide)
    blocks = _in_groups(torch.cat((magnitudes, -magnitudes))[codes], BLOCK)
    factors = _table(SCALES, values, wide)[scales.movedim(axis, -1).int()]
    return _restored((blocks * factors.unsqueeze(-1)).flatten(-2)[..., : codes.shape[-1]], axis, dtype)


def _scale_bytes(largest: Tensor, element: Format, rounding: str) -> Tensor:
    if rounding == "up":  # The first scale that clips nothing.
        reaches = [scale * element.largest for scale in SCALES[: NAN_SCALE - 1]]
    else:  # The last under which the largest value has the format's largest exponent.
        reaches = [scale * 2**element.largest_exponent for scale in SCALES[1:NAN_SCALE]]
    table = _table(reaches, largest, largest.dtype)
    return torch.bucketize(largest, table, right=rounding == "down", out_int32=True)


def _nearest_codes(sizes: Tensor, element: Format, ties: str) -> Tensor:
    magnitudes = _table(element.magnitudes, sizes, sizes.dtype)
    midpoints = (magnitudes[:-1] + magnitudes[1:]) / 2
    outer = torch.bucketize(sizes, midpoints, right=True, out_int32=True)
    if ties == "away":
        return outer
    return torch.where(outer % 2 == 0, outer, torch.bucketize(sizes, midpoints, out_int32=True))


def _table(numbers: Sequence[float], beside: Tensor, dtype: torch.dtype) -> Tensor:
    if not is_exporting():
        return torch.tensor(numbers, dtype=dtype, device=beside.device)
    # `run_decompositions` can add no constant to a program. Most of the long tables double at each step.
    count = next((i for i, number in enumerate(numbers) if number != numbers[0] * 2.0**i), len(numbers))
    doubling = numbers[0] * 2.0 ** torch.arange(count, dtype=torch.float64, device=beside.device)
    return torch.cat([doubling, *(doubling.new_full((1,), number) for number in numbers[count:])]).to(dtype)


def _in_groups(rows: Tensor, size: int) -> Tensor:
    """The last dimension as groups of `size`. Zeros fill the last group."""
    groups = (rows.shape[-1] + size - 1) // size
    missing = groups * size - rows.shape[-1]
    return torch.unflatten(F.pad(rows, (0, missing)) if missing else rows, -1, (groups, size))


def _viewed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """vmap cannot change a view's dtype in torch 2.11, which should not stop MXFP4."""
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def _restored(rows: Tensor, axis: int, dtype: torch.dtype) -> Tensor:
    return rows.movedim(-1, axis).to(dtype).contiguous()
