"""The launcher library, whose interface is launcher.h, for the SYCL runtime that this process has loaded."""

import ctypes
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from types import SimpleNamespace

from .errors import SpirvError, ToolchainError
from .toolchain import launcher_for, loaded_runtime

SIGNATURES = {
    "initialize": (None, c_void_p, c_void_p),
    "module_create": (c_int, c_char_p, c_size_t, c_char_p, c_void_p),
    "module_destroy": (None, c_void_p),
    "module_kernel": (c_int, c_void_p, c_char_p, c_char_p, c_size_t, c_bool, c_void_p),
    "kernel_sub_group_size": (c_int, c_void_p, c_void_p, c_void_p),
    "kernel_launch": (c_int, c_void_p, c_void_p, c_char_p),
    "queue_is_cpu": (c_bool, c_void_p),
    "error_code": (c_char_p,),
    "error_message": (c_char_p,),
    "error_log": (c_char_p,),
}


@cache
def library() -> SimpleNamespace:
    """Its functions, without their prefix. Raises ToolchainError if it cannot be built."""
    path = launcher_for(loaded_runtime())
    try:
        loaded = ctypes.CDLL(str(path))
    except OSError as error:
        raise ToolchainError(f"the SPIR-V launcher does not load ({error}); delete {path}") from None
    functions = {name: getattr(loaded, f"polykernel_{name}") for name in SIGNATURES}
    for name, (result, *parameters) in SIGNATURES.items():
        functions[name].restype, functions[name].argtypes = result, parameters
    process = ctypes.CDLL(None)
    functions["initialize"](process.dlopen, process.dlsym)
    return SimpleNamespace(**functions)


def check(failed: int, kernel: str = "") -> None:
    """Raise this thread's last error, if a call has `failed`."""
    if failed:
        native = library()
        parts = native.error_code(), native.error_message(), native.error_log()
        code, message, log = (part.decode(errors="replace").strip() for part in parts)
        raise SpirvError(code, f"{kernel}: {message}" if kernel else message, log)
