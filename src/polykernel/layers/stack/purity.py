"""Proving that a layer's call only queues work on the device, which a CUDA graph can then repeat."""

import contextlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

from ..._compat.modes import TorchDispatchMode, written_by
from ...ops._plans import tensors_in
from ...recognize.formulas import Refusal
from ...runtime.collector import gc_disabled

_OURS = __name__.partition(".")[0]
_STDLIB = Path(contextlib.__file__).parent
# Whose names a program may rebind between calls, and who else may run.
_WATCHED = ("transformers", "peft", "bitsandbytes", "accelerate", "trl")
_KNOWN = {*_WATCHED, *sys.stdlib_module_names, "torch", "triton", "kernels", _OURS, ""}
_KNOWN |= {"__triton_launcher"}  # It makes the first launch of each new size.
_KNOWN -= {"random", "_random", "time"}
_WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_READS = ("tolist", "item", "numpy", "cpu")
_OPERATORS = ("aten", "prims", _OURS, "bitsandbytes")


class Trace:
    """The Python that ran in a call."""

    def __init__(self, *, trusts_our_reads: bool = False) -> None:
        self._reader = f"{_OURS}." if trusts_our_reads else None
        self.functions: dict[CodeType, dict[str, Any]] = {}
        """Of the libraries that define layers, each with its globals."""
        self.refusal: str | None = None

    @contextmanager
    def following(self) -> Iterator[None]:
        with gc_disabled():
            sys.setprofile(self._note)
            try:
                yield
            finally:
                sys.setprofile(None)

    def _note(self, frame: FrameType, event: str, callee: Any) -> None:
        if event == "call":
            package = _package_of(frame.f_globals.get("__name__"), frame.f_globals.get("__file__"))
        elif event == "c_call":
            package = (callee.__module__ or type(callee.__self__).__module__ or "").partition(".")[0]
        else:
            return
        if package not in _KNOWN and not package.startswith(("namedtuple_", "pybind11")):
            self.refusal = f"it runs code of {package}, which may keep state"
        elif event == "c_call" and callee.__name__ in _READS and isinstance(callee.__self__, Tensor):
            if not (self._reader and frame.f_globals["__name__"].startswith(self._reader)):
                self.refusal = f"{callee.__name__} waits for the device"
        elif package in _WATCHED and event == "call":
            self.functions[frame.f_code] = frame.f_globals


@cache
def _package_of(name: str | None, file: str | None) -> str:
    """A user's own module may have the name of one of Python's, or be called `kernels`."""
    package, path = (name or "exec").partition(".")[0], Path(file or _STDLIB)
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    if package in sys.stdlib_module_names:
        return package if path.is_relative_to(_STDLIB) and not is_installed else path.name
    return path.name if package == "kernels" and not is_installed else package


def require_capturable(func: Any, tensors: list[Tensor]) -> None:
    name = func.overloadpacket.__name__
    is_solver = name.startswith("linalg") and name != "linalg_vector_norm"
    # Indexing has the tag for the sake of masks.
    masks = "index" in name and any(each.dtype in (torch.bool, torch.uint8) for each in tensors[1:])
    if masks or (name != "index" and not _WAITS.isdisjoint(func.tags)) or is_solver:
        raise Refusal(f"{name} waits for the device")
    if not func.namespace.startswith(_OPERATORS) or "grouped_mm" in name:
        raise Refusal(f"it is not known whether {name} can be captured")


class OnDeviceOnly(TorchDispatchMode):  # type: ignore[misc]
    """It refuses an operator before it runs. `fixed` are the tensors that outlast the call."""

    def __init__(self, device: torch.device, fixed: list[Tensor]) -> None:
        super().__init__()
        self._device, self._fixed = device, {each.untyped_storage().data_ptr() for each in fixed}

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        tensors = [*tensors_in((*args, *kwargs.values()))]
        require_capturable(func, tensors)
        is_moved = kwargs.get("device") not in (None, self._device, torch.device(self._device.type))
        if (
            name == "lift_fresh"
            or (is_moved and tensors)
            or any(self._is_elsewhere(each, name) for each in tensors)
        ):
            raise Refusal(f"{name} has a tensor on another device")
        if "batch_norm" in name or any(map(self._is_fixed, written_by(func, args, kwargs))):
            raise Refusal(f"{name} changes an input or a buffer")
        return func(*args, **kwargs)

    def _is_elsewhere(self, x: Tensor, name: str) -> bool:
        """Attention passes its seed on the host, and `detach` saves it."""
        is_seed = not x.dim() and ("attention" in name or name == "detach")
        return x.device != self._device and bool(x.numel()) and not is_seed

    def _is_fixed(self, x: Tensor) -> bool:
        return bool(x.numel()) and x.untyped_storage().data_ptr() in self._fixed
