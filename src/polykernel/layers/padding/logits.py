"""The logits of a call that dropped its pads. A read runs the model again, for the dropped positions."""

import sys
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._compat import subclasses
from ..._compat.autograd import fast_apply, not_compiled
from ..._compat.modes import in_compiled_autograd
from ..._compat.parallel import DATA_PARALLEL_MODULES, DDP_MODULE
from ...ops._gradients import leaves_of
from ..attention.packing import to_device
from ..lazy import Lazy
from .rerun import Rerun
from .survey import has_process_group

_CASTS = ("to", "float", "half", "bfloat16", "contiguous")
_GRADIENTS = ("register_hook", "retain_grad", "retains_grad", "grad", "grad_fn")


class Dropped:
    """The positions without values, and what gives them some. With no `rerun` they are zeros."""

    def __init__(
        self, positions: Tensor, rerun: Rerun | None = None, on_read: Callable[[], None] = lambda: None
    ) -> None:
        self.positions, self.rerun, self.on_read = positions, rerun, on_read
        self._again: Tensor | None = None
        self._first: Tensor | None = None
        self._model: object = None
        self.used: list[Rerun] = []
        """The rerun, once it has given values. Until then, the graph must not keep the call's inputs."""

    def outlive(self, model: nn.Module, first: Tensor) -> None:
        """For logits with no graph, which must not keep the weights once the model is gone."""
        self._first, self._model = first, weakref.ref(model, partial(_settle_if_alive, weakref.ref(self)))

    def settle(self, first: Tensor | None = None) -> None:
        first = self._first if first is None else first
        if (rerun := self.rerun) is not None and first is not None:
            self.on_read()
            self._again, self.rerun = rerun.logits(first.detach(), ~self.positions), None
            self.used += [rerun] if self._model is None and self._again is not None else []
            self._first = None

    def filled(self, first: Tensor) -> Tensor:
        self.settle(first)
        where = _beside(self.positions, first)
        return (
            first.masked_fill(where, 0) if self._again is None else self._again.to(first).where(where, first)
        )


def _settle_if_alive(
    dropped: Callable[[], Any], _: object, is_finalizing: Callable[[], bool] = sys.is_finalizing
) -> None:
    if not is_finalizing() and (alive := dropped()) is not None:
        alive.settle()


class UnpaddedLogits(Lazy):
    """`first` is right at the positions that were kept."""

    first: Tensor
    dropped: Dropped
    makes_loss = False
    """Whether the model's loss was made of it, and so sends its gradient to `first`."""

    @classmethod
    def of(cls, first: Tensor, dropped: Dropped) -> "UnpaddedLogits":
        logits = cls.empty(first.shape, first.dtype, first.device)
        logits.first, logits.dropped = first, dropped
        return logits

    def make(self) -> Tensor:
        with torch.inference_mode(False), torch.enable_grad():
            return _apply_read(self)  # type: ignore[no-any-return]

    def without_values(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name in _GRADIENTS and self.makes_loss:
            if name in ("register_hook", "retain_grad"):
                self.dropped.on_read()
            args, kwargs = subclasses.tree_map_only(UnpaddedLogits, lambda each: each.first, (args, kwargs))
            return func(*args, **kwargs)
        if self.made is not None:
            return NotImplemented
        if name in ("grad_fn", "register_hook") and subclasses.calling_module().startswith(
            DATA_PARALLEL_MODULES
        ):
            with subclasses.without_subclass_hooks():
                return func(*args, **kwargs)
        # Accelerate widens every output, and DDP clones it to find unused parameters.
        if name == "clone" and subclasses.calling_module() == DDP_MODULE:
            return self.of(self.first, self.dropped)
        if name in _CASTS and not any(isinstance(each, Lazy) for each in (*args[1:], *kwargs.values())):
            with torch.no_grad():
                cast = func(self.first, *args[1:], **kwargs)
            return self if cast is self.first else _apply_cast(self, [cast])
        return NotImplemented


def unpadded_logits(first: Tensor, dropped: Dropped) -> Tensor:
    variables = dropped.rerun.variables() if dropped.rerun is not None and first.requires_grad else []
    if variables and has_process_group():  # DDP would wait for each parameter that the graph leads to.
        used = leaves_of(first)
        variables = [each for each in variables if id(each) in used or not isinstance(each, nn.Parameter)]
    logits: UnpaddedLogits = _apply_join(first, dropped, [*map(id, variables)], *variables)
    logits.makes_loss = True
    return logits


class _Join(torch.autograd.Function):
    """The gradient at the kept positions goes to the first logits, and any other through the model again."""

    @staticmethod
    def forward(ctx: Any, first: Tensor, dropped: Dropped, ids: list[int], *variables: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.positions, ctx.reruns, ctx.ids = dropped.positions, dropped.used, ids
        return UnpaddedLogits.of(first, dropped)

    @staticmethod
    @not_compiled
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        gradients: Sequence[Tensor | None] = [None] * len(ctx.ids)
        if grad is None:
            return None, None, None, *gradients
        where = _beside(ctx.positions, grad := grad.to_dense())
        if ctx.reruns and ctx.ids and ((part := grad.masked_fill(~where, 0)).any() or in_compiled_autograd()):
            gradients = ctx.reruns[0].gradients(ctx.ids, part)
        return grad.masked_fill(where, 0), None, None, *gradients


class _Read(torch.autograd.Function):
    """The values, in the wrapper's place in the graph: DDP may have put a node of its own there."""

    @staticmethod
    def forward(ctx: Any, logits: UnpaddedLogits) -> Tensor:
        return logits.dropped.filled(logits.first.detach())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: UnpaddedLogits, cast: list[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.like = logits.device, logits.dtype
        return UnpaddedLogits.of(cast[0], logits.dropped)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return None if grad is None else grad.to(*ctx.like), None


_apply_join, _apply_read, _apply_cast = map(fast_apply, (_Join, _Read, _Cast))


def _beside(positions: Tensor, x: Tensor) -> Tensor:
    return to_device(positions, x.device).view(*positions.shape, *[1] * (x.dim() - 2))
