"""NVIDIA's driver, for what torch and Triton do not offer."""

import ctypes
import sys
from functools import cache


@cache
def cuda_driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def ensure_context(device_index: int) -> None:
    """A thread that has not used the GPU, as backward's may be, has none."""
    driver, context = cuda_driver(), ctypes.c_void_p()
    driver.cuCtxGetCurrent(ctypes.byref(context))
    if not context and not driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device_index):
        driver.cuCtxSetCurrent(context)
