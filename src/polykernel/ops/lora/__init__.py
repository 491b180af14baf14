"""The products of low-rank adapters, outside autograd. `projection` adds the base layers' GEMMs to them."""

from collections.abc import Sequence

import torch

from .fused import FusedProducts, has_kernels
from .products import Adapter, Masks, Member, Products, dropout_mask
from .reference import ReferenceProducts

__all__ = ["Adapter", "FusedProducts", "Masks", "Member", "Products", "dropout_mask", "products_of"]


def products_of(members: Sequence[Member], dtype: torch.dtype, device: torch.device) -> Products:
    return (FusedProducts if has_kernels(members, dtype, device) else ReferenceProducts)(members, dtype)
