"""Pinned memory for checkpoints, in chunks of one size, so that any length reuses it."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

CHUNK_BYTES = 2**23  # torch rounds pinned memory up to a power of two.
_LEFT_TO_OTHERS = 1 / 4
_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# By controller: the files with the limit and the use, and the statistic of what the kernel can drop.
_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


class PinnedPool:
    """For one device. All copies are on its one stream, and so a chunk is free as soon as it is returned."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, torch.get_device_module(device).Stream()
        self.free: list[Tensor] = []

    def take(self, size: int) -> list[Tensor] | None:
        """None if the host cannot spare that many bytes."""
        count = -(-size // CHUNK_BYTES)
        if (missing := count - len(self.free)) > 0 and missing * CHUNK_BYTES > spare_host_bytes():
            return None
        try:
            while len(self.free) < count:
                pins = self.device.type != "cpu"
                self.free.append(torch.empty(CHUNK_BYTES, dtype=torch.uint8, device="cpu", pin_memory=pins))
        except RuntimeError:  # The driver has a limit of its own.
            return None
        return [self.free.pop() for _ in range(count)]


def spare_host_bytes() -> float:
    """It is asked before each growth, so the ranks on one host share it."""
    import psutil

    host = psutil.virtual_memory()
    limits = (host.total, host.available), *_container_limits()
    return min(available - _LEFT_TO_OTHERS * total for total, available in limits)  # type: ignore[no-any-return]


def _container_limits() -> Iterator[tuple[int, int]]:
    """The total and available bytes of each cgroup that the process is in. Beyond them it would be killed."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        for group in (own := Path(path.lstrip("/")), *own.parents) if controller in _FILES else ():
            (limit, use, droppable), folder = _FILES[controller], _CGROUPS / controller / group
            with suppress(OSError, ValueError):  # It is not visible, or its limit is "max".
                total, used = int((folder / limit).read_text()), int((folder / use).read_text())
                statistics = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield total, total - used + int(statistics.get(droppable, 0))
