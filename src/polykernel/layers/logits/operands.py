"""Keeping the operands of a deferred head as they were at its call, at no cost if nothing changes them.

The input is copied on write. That would move the weight to a new address, and its version counter tells too
late and misses `.data` and fused optimizers. But if no other tensor shares a parameter's memory, all ways to
that memory lead through the parameter. So for as long as unread logits depend on it, it has a class whose
`__torch_function__` reports its first use. Checksums catch what goes round that.
"""

import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from math import gcd
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ..._compat import subclasses
from ..._compat.introspection import compile_context
from ..._compat.modes import in_default_stream
from ..._compat.subclasses import calling_module, disable_dynamo, isolated
from ..._compat.versions import lazy_clone, storage_address, storage_users, version_of
from ...ops._shards import whole
from ...ops.loss import cast_weight
from ...ops.loss.term import Term

# A use of the weight in one thread computes the logits of another.
LOCK = threading.RLock()
_WATCHES: "weakref.WeakSet[Watch]" = weakref.WeakSet()
# Of weights that torch.compile has met while watched. It guards on their class, and would compile each time.
_COMPILED_STORAGES: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()
_METADATA = {"device", "dtype", "shape", "requires_grad", "is_floating_point"}
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Operands:
    """Of `linear(input, weight, bias)` in `dtype`. With a `mesh`, they are DTensors sharded by class.

    If it `shares_weight`, the caller must have `copy_weight` or `compute` run before that changes.
    Otherwise the weight must be a copy that nobody else has, as an adapter's `term` always must.
    """

    def __init__(
        self,
        tensors: tuple[Any, Any, Any],
        dtype: torch.dtype,
        mesh: Any,
        term: Term | None,
        *,
        shares_weight: bool,
    ) -> None:
        input, weight, bias = tensors
        self.dtype, self.mesh, self.term, self.shares_weight = dtype, mesh, term, shares_weight
        self.is_intact: bool | Tensor = True
        """False, on the device, if the weight was written before `copy_weight` or `compute` ran."""
        self._records_graph = torch.is_grad_enabled()
        self._input, self.weight = input.to(dtype), weight
        self._bias = None if bias is None else bias.to(dtype, copy=True)
        self.originals: tuple[Any, ...] | None = self._input, cast_weight(weight, dtype), self._bias
        """What eager code would have multiplied. The first loss takes these, and so needs no copy."""
        self._input_version, self._weight_version = _version(input), _version(weight)
        if self._input is input:
            self._input = _copy_on_write(input)
        self._checksums = _checksums(weight) if shares_weight else None

    @contextmanager
    def for_loss(self) -> Iterator[tuple[Any, ...]]:
        originals, self.originals = self.originals, None
        input, weight, bias = originals or (self._input, self.weight.to(self.dtype), self._bias)
        if input is self._input or not self._is_unwritten(input):
            yield self._input, weight, bias
            return
        self._end_sharing(input)  # A kernel that took its address would copy it, at the peak of memory.
        try:
            yield input, weight, bias
        finally:
            with torch.inference_mode(False), torch.set_grad_enabled(self._records_graph):
                self._input = input.clone()

    def copy_weight(self) -> None:
        if not self.shares_weight:
            return
        with isolated(), torch.set_grad_enabled(self._records_graph):
            self._check_weight()
            self.weight, self.shares_weight = self.weight.to(self.dtype, copy=True), False
        if self.originals is not None:
            self.originals = self.originals[0], self.weight, self._bias

    def compute(self) -> Tensor:
        with isolated(), torch.no_grad():
            self._check_weight()
            logits = subclasses.unpatched_linear(self._input, self.weight.to(self.dtype), self._bias)
            logits = logits if self.term is None else self.term.applied(logits)
            return whole(logits).contiguous()  # type: ignore[no-any-return]

    def are_larger_than_logits(self) -> bool:
        tokens, classes = self._input.shape[:-1].numel(), self.weight.shape[0]
        return bool(self._input.numel() + self.weight.numel() > tokens * classes)

    def is_capturing(self) -> bool:
        return self._input.is_cuda and torch.cuda.is_current_stream_capturing()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if (originals := getattr(self, "originals", None)) and not is_finalizing():
            self._end_sharing(originals[0])

    def _end_sharing(self, input: Tensor) -> None:
        """Drop its lazy copy. torch cannot resize memory that is still marked for a copy on write."""
        self._input = input
        if type(input) is Tensor:
            input.data_ptr()

    def _is_unwritten(self, input: Tensor) -> bool:
        """The first write gives a tensor other memory than its lazy copy's."""
        if type(input) is not Tensor or _version(input) != self._input_version:
            return False
        is_shared: bool = subclasses.data_address(input) == subclasses.data_address(self._input)
        return is_shared and input.requires_grad == self._input.requires_grad

    def _check_weight(self) -> None:
        if (before := self._checksums) is not None:
            now, self._checksums = _checksums(self.weight), None
            is_alike = (before.shape, before.dtype, before.device) == (now.shape, now.dtype, now.device)
            is_alike = is_alike and _version(self.weight) == self._weight_version
            self.is_intact = is_alike and (before == now).all()


class Watch:
    """Between `start` and `stop`, or the end of its life, it calls `before_use` before `weight` is used."""

    def __init__(self, weight: Tensor, before_use: Callable[[], None]) -> None:
        self.weight, self.before_use, self._is_active = weight, before_use, False

    def start(self) -> None:
        with LOCK:
            end_watch(self.weight)  # Another thread's.
            self.weight.__class__, self._is_active = _WatchedParameter, True
            _WATCHES.add(self)

    def stop(self) -> bool:
        """Whether it was active."""
        with LOCK:
            was_active, self._is_active = self._is_active, False
            if was_active:
                _WATCHES.discard(self)
                if type(self.weight) is _WatchedParameter:
                    self.weight.__class__ = nn.Parameter  # type: ignore[assignment]
            return was_active

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._is_active and not is_finalizing():  # At exit, this module's globals may be gone.
            self.stop()


def can_watch(weight: Tensor) -> bool:
    return type(weight) is nn.Parameter and weight.untyped_storage() not in _COMPILED_STORAGES


def is_shared(weight: Tensor) -> bool:
    """Whether another tensor or process could write to its memory, unseen by a watch."""
    storage = weight.untyped_storage()  # It is a user too.
    return bool(storage_users(storage_address(weight)) > 2 or (weight.is_cpu and storage.is_shared()))


def end_watch(weight: object) -> None:
    """Report a use of it now, if it is watched."""
    if type(weight) is _WatchedParameter:
        _report_use()


def name_of(func: Callable[..., Any]) -> str:
    """Of the method, or the property behind a getter or setter, that reaches a `__torch_function__`."""
    name = getattr(func, "__name__", "")
    is_property = name in ("__get__", "__set__")
    return getattr(getattr(func, "__self__", None), "__name__", "") if is_property else name


def _report_use() -> None:
    """To all watches, which spares a search of the arguments. There is seldom more than one."""
    with LOCK:
        for watch in list(_WATCHES):
            if watch.stop():
                if compile_context() is not None:
                    _COMPILED_STORAGES.add(watch.weight.untyped_storage())
                watch.before_use()


class _WatchedParameter(nn.Parameter):
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """For code that makes a new parameter as `type(weight)(...)`."""
        return nn.Parameter(*args, **kwargs)

    def as_subclass(self, cls: Any) -> Any:
        """torch's own goes round `__torch_function__`."""
        _report_use()
        return self.as_subclass(cls)

    @property
    def __tensor_flatten__(self) -> NoReturn:
        """torch.compile goes round `__torch_function__`, but asks for this before it notes the class."""
        _report_use()
        raise AttributeError("__tensor_flatten__")

    @classmethod
    @disable_dynamo
    def __torch_function__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name = name_of(func)
        if name in _METADATA and len(args) == 1:
            with subclasses.without_subclass_hooks():
                return func(*args)
        _report_use()
        result = func(*args, **kwargs or {})
        # `nn.Parameter(weight)` has seen a subclass, and demands that `detach` keep the type.
        wraps = name == "detach" and calling_module() == nn.parameter.__name__
        return nn.Parameter(result, requires_grad=False) if wraps else result


def _copy_on_write(x: Tensor) -> Tensor:
    if type(x) is Tensor and in_default_stream(x):  # A write makes the real copy there, and does not wait.
        with suppress(RuntimeError):  # Its memory is not from torch's allocator.
            return lazy_clone(x)  # type: ignore[no-any-return]
    return x.clone()


def _version(tensor: Tensor) -> object:
    return (tensor.shape, tensor.stride()) if tensor.is_inference() else version_of(tensor)


def _checksums(weight: Tensor) -> Tensor:
    """Of each row's bits, in the widest integers that fit."""
    size, (stride, step) = weight.element_size(), weight.stride()
    width = gcd(8, size * gcd(weight.shape[1], stride, int(weight.storage_offset()))) if step == 1 else size
    return weight.detach().view(_INTEGERS[width]).sum(1, dtype=_INTEGERS[width])
