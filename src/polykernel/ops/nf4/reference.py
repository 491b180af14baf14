"""The definition, in plain PyTorch."""

import torch
from torch import Tensor

GROUP = 256  # Blocks whose scales share a scale of their own.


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
    scales = scales.detach()
    if scale_table is not None and group_scales is not None and offset is not None:
        scales = _scaled(scale_table, scales, group_scales, GROUP) + offset.detach()
    codes = torch.stack((packed >> 4, packed & 15), -1).flatten()[: rows * cols]
    return _scaled(table, codes, scales, block).to(dtype).view(rows, cols)


def _scaled(table: Tensor, codes: Tensor, scales: Tensor, block: int) -> Tensor:
    return table.detach()[codes.int()] * scales.detach().repeat_interleave(block)[: len(codes)]
