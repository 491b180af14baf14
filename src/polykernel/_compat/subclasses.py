"""What a tensor whose values come later needs of torch. While any is `MISSING`, no such tensor is made."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from . import private
from .versions import COPIES_ON_WRITE

Function = TypeVar("Function", bound=Callable[..., Any])

MISSING = [] if COPIES_ON_WRITE else ["torch:_lazy_clone"]


def _needed(name: str, placeholder: Any = None) -> Any:
    if (found := private(name, placeholder)) is placeholder:
        MISSING.append(name)
    return found


make_wrapper = _needed("torch:Tensor._make_wrapper_subclass")
without_subclass_hooks = _needed("torch._C:DisableTorchFunctionSubclass", nullcontext)
without_autocast = _needed("torch._C:_DisableAutocast")
unpatched_linear = _needed("torch._C._nn:linear")
tree_leaves = _needed("torch.utils._pytree:tree_leaves")
tree_map_only = _needed("torch.utils._pytree:tree_map_only")
after_backward = _needed("torch.autograd:Variable._execution_engine.queue_callback")
# Unlike torch.compiler.disable, it imports the compiler only at the first call.
disable_dynamo: Callable[[Function], Function] = _needed("torch._compile:_disable_dynamo", lambda f: f)

TO_COPY = _needed("torch:ops.aten._to_copy.default")
UNSAFE_VIEW = _needed("torch:ops.aten._unsafe_view.default")
_needed("torch:ops.aten.add_.Tensor._schema.is_mutable")

data_address = _needed("torch._C:_data_address")  # Unlike `data_ptr`, it sets off no copy on write.
forbid_writes = _needed("torch._C:_set_throw_on_mutable_data_ptr")
# `(storage_address, message)`. Only torch's builds for CUDA and ROCm have it.
forbid_reads: Any = getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None)

_ISOLATIONS = [
    _needed("torch._C:DisableTorchFunction"),
    _needed("torch.utils._python_dispatch:_disable_current_modes"),
    _needed("torch._C:_DisableFuncTorch"),
]
CAN_ISOLATE = None not in (*_ISOLATIONS, without_autocast)
_CAN_SHARE_DATA = _needed("torch:ops.aten._has_compatible_shallow_copy_type.default")
_set_strategy = _needed("torch._C._dynamo.eval_frame:set_code_exec_strategy")
_Strategy = _needed("torch._C._dynamo.eval_frame:_FrameExecStrategy")
_SKIP = _needed("torch._C._dynamo.eval_frame:_FrameAction.SKIP")
_current_frame = _needed("sys:_getframe")
_BETWEEN_CALLER_AND_US = (
    __name__.removesuffix("_compat.subclasses"),
    *("torch._compile", "torch._dynamo.eval_frame", "torch.overrides"),
)


def is_mutable(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


@contextmanager
def isolated() -> Iterator[None]:
    """For deferred work, which the context in which it is done must neither see nor change."""
    functions, modes, transforms = _ISOLATIONS
    with functions(), modes(), transforms(), without_autocast(), torch.inference_mode(False):
        yield


def calling_module() -> str:
    """In a `__torch_function__`, the name of the Python module whose code made the call."""
    frame = _current_frame()
    while frame:
        name: str = frame.f_globals.get("__name__", "")
        if name != "torch._tensor" and not name.startswith(_BETWEEN_CALLER_AND_US):
            return name
        frame = frame.f_back
    return ""


@cache
def before_sharing_data(callback: Callable[[Tensor], None]) -> torch.library.Library:
    """`tensor.data = other` reaches neither of a subclass's hooks. From now on it calls `callback(other)`.

    The key is the first that a subclass's tensors meet. The registration lasts as long as the cached result.
    """
    original = torch.library.get_kernel(_CAN_SHARE_DATA, key := "PythonTLSSnapshot")

    def can_share(keys: Any, tensor: Tensor, other: Tensor) -> Any:
        callback(other)
        return original.call_boxed(keys, tensor, other)

    library = torch.library.Library("aten", "IMPL")
    library.impl(_CAN_SHARE_DATA, can_share, key, with_keyset=True)
    return library


def inline_only(function: Function) -> Function:
    """torch.compile may trace it into its caller's graph, but never compiles it by itself."""
    if not MISSING:
        _set_strategy(function.__code__, _Strategy(_SKIP, _SKIP))
    return function


class OnlyForFullGraphs:
    """A method that is absent while code is traced without `fullgraph=True`, as far as that can be told."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, instance: object, owner: type) -> Any:
        tracing = getattr(sys.modules.get("torch._dynamo.symbolic_convert"), "tls", None)
        if not getattr(getattr(tracing, "current_tx", None), "one_graph", True):
            raise AttributeError(self._method.__name__)
        return self._method.__get__(instance, owner)
