"""Loading pickles of format 1, which held every decision and named the classes of the time.

Pickle looks a name up as an attribute of its module. So each of those modules, or an empty one in its
place, answers for the names that it no longer has.
"""

import re
import sys
from functools import partial
from importlib.util import find_spec
from pkgutil import resolve_name
from types import MethodType, ModuleType
from typing import Any

from torch import nn

from .._compat.modules import forward_of
from ..repos.locks import Lock, LockFile
from ..repos.names import Dependency
from .binding import KeepForwards, replicate
from .device import Target
from .loader import Loader
from .mapping import Request
from .marks import MarkedFunction
from .mode import EVERY_USE, KernelizeFallback, Mode
from .record import Record, record_of
from .repository import BuiltIn, Kernel, load_kernel
from .stored import CLASSES

OLD_NAMES = {
    "layers.binding": ("_call_keeping_forwards", "_replicate"),
    "layers.built_in": ("ComposedRMSNorm", "Elementwise", "LayerNorm", "RMSNorm"),
    "layers.device": ("Target",),
    "layers.experts": ("RoutedExperts",),
    "layers.functions": ("FunctionKernels",),
    "layers.marks": ("_MarkedFunction", "_always"),
    "layers.mxfp4.experts": ("PackedExperts",),
    "layers.mxfp4.quantizer": ("Mxfp4Config", "PackedQuantizer"),
    "layers.published": ("LayerRepository", "LocalLayerRepository", "LockedLayerRepository"),
    "layers.record": ("Outcome", "_unpickle"),
    "layers.repository": ("BuiltIn", "load_kernel"),
    "layers.rewrite.site": ("Edit",),
    "layers.state": ("_state",),
    "recognize.formulas": ("Activation", "ComposedNorm", "Experts", "Gate", "Norm", "Rope"),
    "repos.locks": ("Lock", "LockFile"),
    "repos.names": ("Dependency",),
}
# With `CLASSES`, those whose objects are still used.
_SUCCESSORS: dict[str, Any] = {
    "_always": callable,
    "_call_keeping_forwards": KeepForwards(),
    "_replicate": replicate,
    "_MarkedFunction": MarkedFunction,
    "load_kernel": load_kernel,
    "BuiltIn": BuiltIn,
    "Dependency": Dependency,
    "Lock": Lock,
    "LockFile": LockFile,
    "Target": Target,
}
_BY_MAPPING = re.compile(r"No layer mapping|DISABLE_KERNEL_MAPPING|the kernel for `|.* does not support ")


class _Dropped:
    def __init__(self, *_: object) -> None:
        pass


class _OldLoader(Loader):
    def __init__(self) -> None:
        self.default = Request(Target("cpu"), EVERY_USE, KernelizeFallback.ALL, [])

    def record(self, module: nn.Module, outcomes: Any, _: Any, __: Any, recipe: Any, ___: Any) -> Record:
        """What a record was made by. The mode was not stored, but what the mapping chose under it was."""
        if record_of(module) is None:  # A shallow copy has its original's record, which is then met twice.
            self.wait_for(module)
        edits = recipe if isinstance(recipe, tuple) else ()
        kernels = [recipe, *(vars(edit).get("kernel") for edit in edits)]
        kernels += [kernel for _, kernel in getattr(recipe, "kernels", ())]
        mapped = {str(each): each for each in kernels if isinstance(each, Kernel) and not each.built_in}
        target = next((each.target for each in mapped.values() if each.target), Target("cpu"))
        request = Request(target, Mode.INFERENCE if mapped else EVERY_USE, KernelizeFallback.ALL, [])
        for outcome in outcomes:
            if outcome.reason in mapped:
                request.choices[outcome.kind] = mapped[outcome.reason].repository
            elif not outcome.replaced and _BY_MAPPING.match(outcome.reason):
                request.choices[outcome.kind] = outcome.reason
        request.names += [kind for kind, choice in request.choices.items() if not isinstance(choice, str)]
        return Record([], [], request=request, had_kernels=any(each.replaced for each in outcomes))

    def finish(self, module: nn.Module) -> None:
        attributes = vars(module)
        if attributes.get("forward") == MethodType(forward_of(type(module)), module):
            del attributes["forward"]
        if getattr(attributes.get("__getstate__"), "func", None) is _Dropped:
            del attributes["__getstate__"]
        super().finish(module)


def _old_object(module: str, names: tuple[str, ...], name: str) -> Any:
    if name not in names:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    if name == "_unpickle":  # It is looked up once for each pickle.
        return _OldLoader().record
    return resolve_name(CLASSES[name]) if name in CLASSES else _SUCCESSORS.get(name, _Dropped)


def _module(name: str) -> ModuleType | None:
    """None if it exists, and is not imported yet."""
    if name not in sys.modules:
        parent = _module(name.rpartition(".")[0])
        if parent is None or (hasattr(parent, "__path__") and find_spec(name)):
            return None
        sys.modules[name] = ModuleType(name)
    return sys.modules[name]


def serve_old_names() -> None:
    for place, names in OLD_NAMES.items():
        if (module := _module(f"polykernel.{place}")) is not None:
            vars(module)["__getattr__"] = partial(_old_object, module.__name__, names)
