"""The cache that a call made without being asked to. Its first use runs the model again, with the pads."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._compat import subclasses
from ..._compat.autograd import fast_apply
from ..._compat.parallel import DDP_MODULE
from ..attention.recognition import is_dynamic_cache
from ..lazy import Lazy
from .rerun import Rerun


def defer_cache(output: Any, model: nn.Module, rerun: Rerun, on_read: Callable[[], None]) -> None:
    for key in (key for key, value in output.items() if is_dynamic_cache(value)):
        refill = _Refill(key, model, rerun, on_read)
        for place, layer in enumerate(output[key].layers):
            for name in ("keys", "values"):
                if (first := getattr(layer, name, None)) is not None:
                    setattr(layer, name, _apply_defer(first, partial(refill.states, place, name, first)))


class _Refill:
    def __init__(self, key: str, model: nn.Module, rerun: Rerun, on_read: Callable[[], None]) -> None:
        self._key, self._on_read, self._reruns = key, on_read, (reruns := [rerun])
        self._model = weakref.ref(model, lambda _: reruns.clear())  # A cache must not keep the weights.
        self._cache: Any = None

    def states(self, place: int, name: str, first: Tensor) -> Tensor:
        """The `first`, with zeros at the pads, if the weights have changed."""
        if self._reruns:
            self._on_read()
            with torch.inference_mode(False), torch.set_grad_enabled(first.requires_grad):
                output = self._reruns.pop().output()
            self._cache = None if output is None else output[self._key]
        return first if self._cache is None else getattr(self._cache.layers[place], name)  # type: ignore[no-any-return]


class _States(Lazy):
    source: Callable[[], Tensor]

    @classmethod
    def of(cls, like: Tensor, source: Callable[[], Tensor]) -> "_States":
        states = cls.empty(like.shape, like.dtype, like.device)
        states.source = source
        return states

    def make(self) -> Tensor:
        return self.source()

    def without_values(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        is_ddps = self.made is None and name == "clone" and subclasses.calling_module() == DDP_MODULE
        return self.of(self, self.source) if is_ddps else NotImplemented


class _Defer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, first: Tensor, source: Callable[[], Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return _States.of(first, source)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return grad, None


_apply_defer = fast_apply(_Defer)
