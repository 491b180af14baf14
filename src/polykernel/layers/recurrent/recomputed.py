"""A scan does not save what the convolution before it has made, since backward can convolve again.

That frees a seventh of a Qwen3.5 layer's activations.
"""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.compiler import is_compiling

from ... import ops
from ..._compat import autograd
from ..._compat.modes import in_jit_trace, intercepted
from ..._compat.versions import unchanged, version_of
from ...ops.scan.reference import without_autocast
from ..overwritten import unless_changed

_RECIPE = "_polykernel_convolution"
_LATEST = threading.local()


class _Convolution:
    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor | None, options: dict[str, Any]) -> None:
        self._x, self._options = (x.detach(), version_of(x)), options
        self._filter = [weight, bias]
        self._result: Any = None
        self.views = self._unpacked = 0

    def copy_filter(self) -> None:
        """So that no sharding frees it, and no write through `.data` changes it."""
        self._filter = [each if each is None else each.detach().clone() for each in self._filter]

    def view(self, *layout: Any) -> Tensor:
        if (result := self._result) is None:
            with without_autocast(x := unless_changed(self._x)):
                result = ops.causal_conv1d(x, *self._filter, **self._options)  # type: ignore[arg-type]
        self._unpacked += 1
        self._result = result if self._unpacked % self.views else None
        return result.as_strided(*layout)  # type: ignore[no-any-return]


def remember(result: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> None:
    """That `result` is `causal_conv1d` of these. The note goes when `result` does."""
    if _is_plain_autograd() and type(result) is Tensor and result.requires_grad and result.dtype == x.dtype:
        setattr(result, _RECIPE, _Convolution(x, weight, bias, options))
        _LATEST.result = ref(result), version_of(result)


def saving_no_convolution() -> AbstractContextManager[object]:
    """In it, views of the latest convolution's result are saved as the way to make them."""
    latest = vars(_LATEST).pop("result", None) if _is_plain_autograd() else None
    if latest is None or (result := unchanged(*latest)) is None:
        return nullcontext()
    storage, dtype, convolution = ref(result.untyped_storage()), result.dtype, vars(result).pop(_RECIPE)
    convolution.copy_filter()

    def pack(x: Tensor) -> Callable[[], Tensor]:
        if type(x) is Tensor and x.untyped_storage() is storage() and x.dtype == dtype:
            convolution.views += 1
            return partial(convolution.view, x.shape, x.stride(), x.storage_offset())
        return partial(unless_changed, (x.detach(), version_of(x)))

    return saved_tensors_hooks(pack, lambda make: make())


def _is_plain_autograd() -> bool:
    """A checkpoint or an offload has its own way to save."""
    if is_compiling() or not torch.is_grad_enabled() or intercepted() or in_jit_trace():
        return False
    return autograd.may_hook_saved_tensors() and autograd.saved_tensors_hooks(False) is None
