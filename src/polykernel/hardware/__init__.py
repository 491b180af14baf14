"""Vendors, chips as data, and the planner that fits a kernel's tiles to one."""

from .chips import Chip, GemmTile
from .planner import (
    Tile,
    plan_decode_attention,
    plan_gemm,
    plan_grid,
    plan_grouped,
    plan_matvec,
    plan_recurrence,
    plan_rows,
    plan_scan,
    plan_stages,
    plan_stream,
)
from .tiling import Tiling, plan_tiles
from .vendors import Vendor, architecture, capability, describe, device_kind, target, vendor_of

# The other names are for the package's own use.
__all__ = ["Chip", "Tiling", "Vendor", "describe", "plan_tiles", "target"]
