"""The mapping in force: layer name, then device, then mode, to a repository."""

import math
import os
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import astuple, dataclass, field
from typing import Any

from .built_in import BuiltInLayer
from .device import Device, Target, as_device
from .experts import RoutedExperts
from .mode import LOOKUP_ORDER, KernelizeFallback, Mode, describe_mode
from .repository import BuiltIn, Kernel, Repository, load_kernel
from .rewrite import MAPPED_RULES
from .stored import Stored

# The inner keys are strings, `Device`s or torch devices.
KernelMapping = Mapping[str, Mapping[Any, Repository | Mapping[Mode, Repository]]]
_Table = dict[str, dict[Device | None, dict[Mode, Repository]]]

# The built-in kernels are under None, for every device: where they have no code, the reference runs.
_LAYERS: dict[str, type] = dict.fromkeys(("rms_norm", "layer_norm", "activation", "linear"), BuiltInLayer)
_LAYERS |= {"group_norm": BuiltInLayer, "experts": RoutedExperts, **MAPPED_RULES}
_BUILT_IN: _Table = {name: {None: {Mode.FALLBACK: BuiltIn(layer)}} for name, layer in _LAYERS.items()}
_PROCESS_TABLE = {name: dict(devices) for name, devices in _BUILT_IN.items()}
_TABLE: ContextVar[_Table] = ContextVar("kernel_mapping", default=_PROCESS_TABLE)


def register_kernel_mapping(mapping: KernelMapping, inherit_mapping: bool = True) -> None:
    """Add `{layer name: {device: repository or {mode: repository}}}` to the mapping in force.

    `inherit_mapping=False` first drops every entry, the built-in kernels included.
    """
    additions = [
        (name, as_device(device), _by_mode(name, repositories))
        for name, devices in mapping.items()
        for device, repositories in devices.items()
    ]
    table = _TABLE.get()
    if not inherit_mapping:
        table.clear()
    for name, device, repositories in additions:
        table.setdefault(name, {})[device] = repositories


@contextmanager
def use_kernel_mapping(mapping: KernelMapping, *, inherit_mapping: bool = True) -> Iterator[None]:
    """As `register_kernel_mapping`, for the calls of `kernelize` inside the `with` block."""
    with _using({name: dict(devices) for name, devices in _TABLE.get().items()}):
        register_kernel_mapping(mapping, inherit_mapping)
        yield


def only_built_in(names: Iterable[str]) -> AbstractContextManager[None]:
    """A mapping with `names` but no kernels for them, under which a request repeats its choices."""
    return _using({name: {} for name in names} | _BUILT_IN)


@contextmanager
def _using(table: _Table) -> Iterator[None]:
    token = _TABLE.set(table)
    try:
        yield
    finally:
        _TABLE.reset(token)


def is_mapped(name: str) -> bool:
    return name in _TABLE.get()


def users_names() -> list[str]:
    """The layer names of the mapping in force that have no built-in kernel."""
    return [name for name, entries in _TABLE.get().items() if None not in entries]


@dataclass
class Request(Stored):
    """The arguments of `kernelize` that choose a kernel, and as much of the mapping as a pickle needs."""

    target: Target
    mode: Mode
    fallback: KernelizeFallback
    names: list[str]  # From `users_names`.
    # By layer name, each repository but the built-in ones, or the reason why there is no kernel.
    choices: dict[str, Repository | str] = field(default_factory=dict)
    unpad: bool | None = None
    offload: bool | None = None
    fp8: bool = False
    # Each repository is asked once, however many layers want it, and even if it fails.
    _loaded: dict[Repository, Kernel | str] = field(default_factory=dict)

    def __getstate__(self) -> tuple[Any, ...]:
        options = astuple(self.target), self.mode.value, self.fallback.value
        return *options, self.names, self.choices, self.unpad, self.offload, self.fp8

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        target, mode, fallback, *rest = state
        Request.__init__(self, Target(*target), Mode(mode), KernelizeFallback(fallback), *rest)

    def select(self, name: str) -> Kernel | str:
        """The kernel for a layer name, or the reason why there is none."""
        if os.environ.get("DISABLE_KERNEL_MAPPING", "0").lower() not in ("", "0", "false"):
            self.choices[name] = "DISABLE_KERNEL_MAPPING is set"
        if (known := self.choices.get(name)) is not None:
            return known if isinstance(known, str) else self._load(name, known)
        found = self._look_up(name)
        if isinstance(found, str) or not found.built_in:
            self.choices[name] = found if isinstance(found, str) else found.repository
        return found

    def why_not_built_in(self, name: str) -> str | None:
        """For a name that only the built-in kernel can serve."""
        kernel = self.select(name)
        return kernel if isinstance(kernel, str) else None if kernel.built_in else "it cannot be mapped"

    def _look_up(self, name: str) -> Kernel | str:
        if not is_mapped(name):
            return self._miss(KernelizeFallback.NO_LAYER, f"No layer mapping for `{name}`")
        entries = _TABLE.get()[name]
        devices = [device for device in entries if device is None or device.type == self.target.type]
        missing = f"No layer mapping for `{name}` on {self.target}"
        if not devices:
            return self._miss(KernelizeFallback.NO_DEVICE, missing)
        fitting = [device for device in devices if self._in_range(device)]
        if not fitting:
            return self._miss(KernelizeFallback.NO_COMPATIBLE_PROPERTIES, f"{missing}: no range fits")
        repositories = entries[min(reversed(fitting), key=_breadth)]
        mode = next((mode for mode in LOOKUP_ORDER[self.mode] if mode in repositories), None)
        if mode is None:
            missing += f" for {describe_mode(self.mode)}"
            return self._miss(KernelizeFallback.NO_COMPATIBLE_MODE, missing)
        return self._load(name, repositories[mode])

    def _in_range(self, device: Device | None) -> bool:
        if device is None or device.properties is None:
            return True
        limits, capability = device.properties, self.target.capability
        return capability is not None and limits.min_capability <= capability <= limits.max_capability

    def _load(self, name: str, repository: Repository) -> Kernel | str:
        if repository not in self._loaded:
            try:
                self._loaded[repository] = load_kernel(repository, self.target)
            except (OSError, ImportError) as error:
                if KernelizeFallback.CANNOT_LOAD not in self.fallback:
                    raise
                self._loaded[repository] = str(error).replace(":\n  ", ": ").replace("\n  ", "; ")
        kernel = self._loaded[repository]
        if isinstance(kernel, str):
            return f"the kernel for `{name}` cannot be loaded: {kernel}"
        if Mode.TRAINING in self.mode and not getattr(kernel.layer, "has_backward", True):
            lacking = "backward"
        elif Mode.TORCH_COMPILE in self.mode and not getattr(kernel.layer, "can_torch_compile", False):
            lacking = "torch.compile"
        else:
            return kernel
        reason = f"{kernel} does not support {lacking}, needed for {describe_mode(self.mode)}"
        return self._miss(KernelizeFallback.NO_COMPATIBLE_MODE, f"{reason}; pass a narrower mode")

    def _miss(self, case: KernelizeFallback, reason: str) -> str:
        if case not in self.fallback:
            raise ValueError(reason)
        return reason


def _breadth(device: Device | None) -> tuple[bool, float]:
    limits = device.properties if device else None
    return device is None, limits.max_capability - limits.min_capability if limits else math.inf


def _by_mode(name: str, value: Repository | Mapping[Mode, Repository]) -> dict[Mode, Repository]:
    repositories = dict(value) if isinstance(value, Mapping) else {Mode.FALLBACK: value}
    for mode, repository in repositories.items():
        if mode != Mode.FALLBACK and mode not in LOOKUP_ORDER:
            raise ValueError(f"the mapping for `{name}` needs FALLBACK, INFERENCE or TRAINING; got {mode!r}")
        if not isinstance(repository, Hashable) or not callable(getattr(repository, "load", None)):
            raise TypeError(
                f"the repository for `{name}` must be hashable and have load(); got {repository!r}"
            )
    return repositories
