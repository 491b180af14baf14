"""NVIDIA's driver, for what torch and Triton do not offer."""

import ctypes
import sys
from functools import cache


@cache
def cuda_driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
