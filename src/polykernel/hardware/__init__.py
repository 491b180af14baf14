"""Chips as data, and the planner that fits a kernel's tiles to one."""

from .chips import INTERPRETER, Chip, Product, nvidia_chip
from .planner import Tile, plan_grid, plan_rows, plan_scan, plan_stages, plan_stream
from .vendors import capability, describe, device_kind

__all__ = [
    "INTERPRETER",
    "Chip",
    "Product",
    "Tile",
    "capability",
    "describe",
    "device_kind",
    "nvidia_chip",
    "plan_grid",
    "plan_rows",
    "plan_scan",
    "plan_stages",
    "plan_stream",
]
