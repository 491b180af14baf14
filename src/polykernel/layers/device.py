"""Devices as a mapping names them, and the device that a model is kernelized for."""

from dataclasses import dataclass

import torch

from .. import hardware
from ..hardware.vendors import vendors

DEVICE_TYPES = ("cpu", "cuda", "meta", "mps", "neuron", "npu", "rocm", "tpu", "xpu")


@dataclass(frozen=True)
class _CapabilityRange:
    min_capability: int
    max_capability: int

    def __post_init__(self) -> None:
        if not isinstance(self.min_capability, int) or not isinstance(self.max_capability, int):
            raise TypeError(f"capabilities are integers, such as 90 for 9.0; got {self}")
        if self.min_capability > self.max_capability:
            raise ValueError(
                f"min_capability ({self.min_capability}) must be <= max_capability ({self.max_capability})"
            )


class CUDAProperties(_CapabilityRange):
    """NVIDIA compute capabilities, both ends included: 75 stands for 7.5."""


class ROCMProperties(_CapabilityRange):
    """AMD compute capabilities, both ends included: 94 stands for gfx94x."""


@dataclass(frozen=True)
class Device:
    """A type of device, optionally narrowed to a range of capabilities."""

    type: str
    properties: CUDAProperties | ROCMProperties | None = None

    def __post_init__(self) -> None:
        if self.type not in DEVICE_TYPES and all(self.type != vendor.device_type for vendor in vendors()):
            raise ValueError(f"Unsupported device type {self.type!r}; choose from {', '.join(DEVICE_TYPES)}")
        if self.properties is None:
            return
        if not isinstance(self.properties, (CUDAProperties, ROCMProperties)):
            raise TypeError(f"properties must be CUDAProperties or ROCMProperties; got {self.properties!r}")
        required = "cuda" if isinstance(self.properties, CUDAProperties) else "rocm"
        if self.type != required:
            raise ValueError(f"{type(self.properties).__name__} is only supported for {required!r} devices")


@dataclass(frozen=True)
class Target:
    """One device, as far as a mapping can tell devices apart."""

    type: str
    capability: int | None = None

    def __str__(self) -> str:
        return self.type if self.capability is None else f"{self.type} with capability {self.capability}"


def as_device(device: Device | torch.device | str) -> Device:
    if isinstance(device, torch.device):
        return Device(hardware.device_kind(device))
    if isinstance(device, str):
        return Device(device.partition(":")[0])
    if not isinstance(device, Device):
        raise TypeError(f"device must be a string, a torch.device or a Device; got {type(device).__name__}")
    return device


def target_of(device: Device | torch.device | str) -> Target:
    if isinstance(device, torch.device):
        return Target(hardware.device_kind(device), hardware.capability(device))
    named = as_device(device)
    if named.properties is not None:
        return Target(named.type, named.properties.min_capability)
    if named.type not in ("cuda", "rocm"):
        return Target(named.type)
    index = device.removeprefix(named.type) if isinstance(device, str) else ""
    present = target_of(torch.device(f"cuda{index}"))
    # As in torch, "cuda" also means AMD's GPUs.
    return present if named.type in ("cuda", present.type) else Target(named.type)
