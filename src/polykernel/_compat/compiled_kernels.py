"""Launching a kernel that Triton has compiled, without binding its arguments again.

For any other version than these, kernels are launched the public way.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import triton

from . import probe

KNOWN_VERSIONS = ("3.5", "3.6", "3.7", "3.8", "3.9")
_NEEDS_TRITONS_LAUNCHER = (
    "global_scratch_size",
    "profile_scratch_size",
    "launch_cooperative_grid",
    "launch_pdl",
    "instrumentation_mode",
)


def is_known_version() -> bool:
    version = triton.__version__.rsplit(".", 1)[0]
    return probe("triton.compiler:CompiledKernel.run", lambda: dict.fromkeys(KNOWN_VERSIONS)[version])


def takes_option(name: str) -> bool:
    """Of NVIDIA's compiler."""
    try:
        from triton.backends.nvidia.compiler import CUDAOptions
    except ImportError:  # Another vendor's Triton, which only plans for this chip.
        return False
    return hasattr(CUDAOptions, name)


class CompiledKernel:
    def __init__(self, kernel: Any, device_index: int, /, *args: object, **options: object) -> None:
        self._compiled, self._device_index = kernel.warmup(*args, grid=(1,), **options), device_index
        metadata = self._compiled.metadata
        self.parameters: list[tuple[str, str]] = [(each.name, each.annotation) for each in kernel.params]
        self.warps, self.shared_bytes = metadata.num_warps, metadata.shared
        self.needs_tritons_launcher = any(getattr(metadata, name, None) for name in _NEEDS_TRITONS_LAUNCHER)
        self.current_stream = partial(triton.runtime.driver.active.get_current_stream, device_index)
        self.is_hooked = _hook_test()

    def launch(self, grid: tuple[int, int, int], *args: object) -> None:
        compiled, stream = self._compiled, self.current_stream()
        if self.is_hooked():
            compiled[grid](*args, stream=stream)
            return
        run = compiled.run  # The first access loads the kernel onto the current device.
        run(*grid, stream, compiled.function, compiled.packed_metadata, None, None, None, *args)

    def handle(self) -> int:
        """For the driver."""
        return _load(self._compiled, self._device_index)


@cache
def _hook_test() -> Callable[[], bool]:
    """Whether a launch hook is set now. A profiler may add to Triton's chain of hooks, or replace it."""
    knobs, chain = triton.knobs.runtime, triton.knobs.HookChain

    def is_hooked() -> bool:
        enter, leave = knobs.launch_enter_hook, knobs.launch_exit_hook
        if type(enter) is chain and type(leave) is chain:
            return bool(enter.calls or leave.calls)
        return enter is not None or leave is not None

    return is_hooked


@cache
def _load(compiled: Any, device_index: int) -> int:
    """`compiled.run` would also build a launcher, in a quarter of a second up to Triton 3.6."""
    load_binary = triton.runtime.driver.active.utils.load_binary
    return int(load_binary(compiled.name, compiled.kernel, compiled.metadata.shared, device_index)[1])
