"""The norm of tensors of any dtypes and devices, which may be sharded."""

from collections import defaultdict
from collections.abc import Iterable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from ...runtime.program import PLAIN_TENSORS
from .._context import may_wait
from .._shards import is_distributed, local
from . import reference, squared_norm


def global_norm(tensors: Iterable[Tensor]) -> Tensor:
    """On the first one's device. Every rank must give the same DTensors, and gets the same number."""
    by_split: dict[Any, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        if type(tensor) in PLAIN_TENSORS or not is_distributed(tensor):
            by_split[None].append(tensor)
        elif any(placement.is_partial() for placement in tensor.placements):  # type: ignore[attr-defined]
            by_split[None].append(tensor.full_tensor())  # type: ignore[attr-defined]
        else:
            by_split[split_of(tensor)].append(local(tensor))
    totals = [_over_ranks(_squares(parts), *(split or (None, ()))) for split, parts in by_split.items()]
    return _added(totals).sqrt() if totals else torch.zeros((), dtype=torch.float32, device="cpu")


def split_of(tensor: Any) -> tuple[Any, tuple[int, ...]]:
    """A DTensor's mesh, and the axes of that along which the ranks hold different values."""
    axes = [axis for axis, placement in enumerate(tensor.placements) if not placement.is_replicate()]
    return tensor.device_mesh, tuple(axes)


def _squares(tensors: list[Tensor]) -> Tensor:
    batches = defaultdict(list)
    for tensor in tensors:  # One unusual tensor must not send the others to the reference.
        is_plain = type(tensor) in PLAIN_TENSORS
        batches[tensor.device, tensor.dtype, is_plain and tensor.is_contiguous(), not tensor.numel()].append(
            tensor
        )
    # A graph cannot hold the kernel, whose table of addresses comes from the host.
    return _added(
        [(squared_norm if may_wait(each[0]) else reference.squared_norm)(each) for each in batches.values()]
    )


def _over_ranks(total: Tensor, mesh: Any, axes: tuple[int, ...]) -> Tensor:
    for axis in axes:
        if mesh.get_coordinate() is not None and mesh.size(axis) > 1:
            total = total.to(mesh.device_type)  # FSDP may keep the shards on the host.
            torch.distributed.all_reduce(total, group=mesh.get_group(axis))
    return total


def _added(totals: list[Tensor]) -> Tensor:
    return reduce(lambda total, each: total + each.to(total.device), totals)
