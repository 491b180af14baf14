"""A launch's arguments and grid as the launcher reads them: eight bytes for each, as in launcher.h."""

import operator
import struct
from collections.abc import Sequence
from ctypes import c_void_p
from numbers import Real
from typing import Any

from torch import Tensor

from .binary import LOCAL, POINTER

FLOAT_FORMATS = {"f16": "<e6x", "f32": "<f4x", "f64": "<d"}
WORD = struct.Struct("<Q")


def sizes_of(parameters: Sequence[str]) -> bytes:
    """One byte for each parameter but the local memory: a scalar's size, or 0 for a pointer."""
    return bytes(0 if kind == POINTER else int(kind[1:]) // 8 for kind in parameters if kind != LOCAL)


def pack_argument(kind: str, value: Any, name: str) -> bytes:
    if kind == POINTER:
        return WORD.pack(_address(value, name))
    if kind in FLOAT_FORMATS:
        if not isinstance(value, Real):
            raise TypeError(f"{name} is {kind}, and must be a number; got {type(value).__name__}")
        try:
            return struct.pack(FLOAT_FORMATS[kind], value)
        except (OverflowError, struct.error):
            raise ValueError(f"{name} is {kind}, which cannot hold {value}") from None
    # SPIR-V does not say whether a kernel's integers are signed.
    bits = int(kind[1:])
    return WORD.pack(_integer(value, f"{name} ({kind})", -(2 ** (bits - 1)), 2**bits) % 2**bits)


def pack_shape(grid: int | Sequence[int], warps: int, local_memory: int) -> bytes:
    counts = tuple(grid) if isinstance(grid, Sequence) else (grid,)
    if not 1 <= len(counts) <= 3:
        raise ValueError(f"grid must have one to three dimensions; got {grid!r}")
    return struct.pack(
        "<5Q",
        *(_integer(count, "each count in grid", 0, 2**64) for count in (*counts, 1, 1)[:3]),
        _integer(warps, "warps", 1, 2**32),
        _integer(local_memory, "local_memory", 0, 2**64),
    )


def _address(value: object, name: str) -> int:
    if isinstance(value, Tensor):
        return value.data_ptr()
    if value is None or isinstance(value, c_void_p):
        return (value and value.value) or 0
    raise TypeError(
        f"{name} is a pointer, and must be a tensor, a ctypes.c_void_p or None; got {type(value).__name__}"
    )


def _integer(value: Any, name: str, start: int, end: int) -> int:
    if isinstance(value, Tensor) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer; got {type(value).__name__}")
    number = operator.index(value)
    if not start <= number < end:
        raise ValueError(f"{name} must be from {start} to {end - 1}; got {number}")
    return number
