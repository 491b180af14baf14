"""The logits of a call that dropped its pads. A read runs the model again, for the dropped positions."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..._compat import subclasses
from ..._compat.autograd import fast_apply
from ..._compat.parallel import DDP_MODULE
from ..attention.packing import to_device
from ..lazy import Lazy

_CASTS = ("to", "float", "half", "bfloat16", "contiguous")
_GRADIENTS = ("register_hook", "retain_grad", "retains_grad", "grad", "grad_fn")


class Rerun:
    """Makes the logits at every position as the call would have, in its modes and with its random numbers."""

    def __init__(
        self,
        model: nn.Module,
        logits_of: Callable[[nn.Module], Tensor],
        modes: Sequence[bool],
        layer: nn.Module,
        device: torch.device,
    ) -> None:
        """`modes` has each module's `training`. A change in the weights of `layer` stands for one in all."""
        self._model, self._layer, self._logits_of = weakref.ref(model), weakref.ref(layer), logits_of
        self._modes, self._records_graph = modes, torch.is_grad_enabled()
        self._weights = _some_weights(layer).clone()
        self._device = device
        self._autocast = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
        self._generators = _random_states(device)

    def logits(self, first: Tensor, kept: Tensor) -> Tensor | None:
        """None if the model has changed, so that they differ from the `first` at the positions `kept`."""
        if (model := self._model()) is None or (layer := self._layer()) is None:
            return None
        now, then = _some_weights(layer), self._weights
        if (now.device, now.dtype) != (then.device, then.dtype) or not (now.is_meta or now.equal(then)):
            return None
        with torch.set_grad_enabled(self._records_graph):
            # The first run's activations may still be alive, so this one keeps none.
            again: Tensor = checkpoint(self._run, model, use_reentrant=False, preserve_rng_state=False)
        if again.shape != first.shape:
            return None
        with torch.no_grad():
            rows = kept.nonzero()[:: max(1, int(kept.sum()) // 64)].T.unbind()
            theirs, ours = again[rows].float(), first[rows].to(again.device).float()
            # A near tie in a router may fall the other way for a few tokens.
            error = (
                (theirs - ours).flatten(1).norm(dim=1) / ours.flatten(1).norm(dim=1).clamp(min=1e-30)
            ).median()
        is_exact = not self._autocast[1] and then.itemsize >= 4
        is_exact = is_exact and (
            self._device.type == "cpu" or torch.backends.cuda.matmul.fp32_precision != "tf32"
        )
        return again if error <= (1e-4 if is_exact else 0.1) else None

    def _run(self, model: nn.Module) -> Tensor:
        dtype, is_autocast = self._autocast
        with (
            _in_modes(model, self._modes),
            _drawing_from(self._generators, self._device),
            torch.autocast(self._device.type, dtype, is_autocast),
        ):
            return self._logits_of(model)


class Dropped:
    """The positions without values, and what gives them some. With no `rerun` they are zeros."""

    def __init__(self, positions: Tensor, rerun: Rerun | None, on_read: Callable[[], None]) -> None:
        self.positions, self._rerun, self.on_read = positions, rerun, on_read
        self.again: Tensor | None = None
        # The graph must not keep the call's inputs alive, only what a read has made.
        self.for_backward: list[Tensor] = []

    def fill(self, first: Tensor) -> Tensor:
        if (rerun := self._rerun) is not None:
            self.on_read()
            self.again, self._rerun = rerun.logits(first.detach(), ~self.positions), None
            self.for_backward += [] if self.again is None else [self.again]
        where = _beside(self.positions, first)
        return (
            first.masked_fill(where, 0)
            if self.again is None
            else torch.where(where, self.again.to(first), first)
        )


class UnpaddedLogits(Lazy):
    """`first` is right at the positions that were kept, and is what the loss was made of."""

    first: Tensor
    dropped: Dropped

    def make(self) -> Tensor:
        with torch.inference_mode(False), torch.enable_grad():
            return self.dropped.fill(_apply_values(self) if self.requires_grad else self.first.detach())

    def without_values(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name in _GRADIENTS and hasattr(self, "first"):  # That of the loss arrives at the first logits.
            if name in ("register_hook", "retain_grad"):
                self.dropped.on_read()
            args, kwargs = subclasses.tree_map_only(UnpaddedLogits, lambda each: each.first, (args, kwargs))
            return func(*args, **kwargs)
        if self.made is not None:
            return NotImplemented
        # Accelerate widens every output, and DDP clones it to find unused parameters.
        if name == "clone" and subclasses.calling_module() == DDP_MODULE:
            return _wrap(self.first, self.dropped)
        if name in _CASTS and not any(isinstance(each, Lazy) for each in (*args[1:], *kwargs.values())):
            cast = func(self.first, *args[1:], **kwargs)
            return self if cast is self.first else unpadded_logits(cast, self.dropped)
        return NotImplemented


def unpadded_logits(first: Tensor, dropped: Dropped) -> Tensor:
    return _apply_wrap(first, dropped)  # type: ignore[no-any-return]


def _wrap(first: Tensor, dropped: Dropped) -> UnpaddedLogits:
    logits = UnpaddedLogits.empty(first.shape, first.dtype, first.device)
    logits.first, logits.dropped = first, dropped
    return logits


class _Wrap(torch.autograd.Function):
    """A gradient at a dropped position arrives here only from an autograd function that took the wrapper."""

    @staticmethod
    def forward(ctx: Any, first: Tensor, dropped: Dropped) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.positions, ctx.again = dropped.positions, dropped.for_backward
        return _wrap(first, dropped)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        if grad is None:
            return None, None
        where = _beside(ctx.positions, grad)
        for again in ctx.again:
            if (part := grad.masked_fill(~where, 0)).any():
                torch.autograd.backward(again, part.to(again), retain_graph=True)
        return grad.masked_fill(where, 0), None


class _Values(torch.autograd.Function):
    """The first logits, in the wrapper's place in the graph: DDP may have put a node of its own there."""

    @staticmethod
    def forward(ctx: Any, logits: UnpaddedLogits) -> Tensor:
        return logits.first.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


_apply_wrap, _apply_values = fast_apply(_Wrap), fast_apply(_Values)


def _beside(positions: Tensor, x: Tensor) -> Tensor:
    return to_device(positions, x.device).view(*positions.shape, *[1] * (x.dim() - 2))


def _some_weights(layer: nn.Module) -> Tensor:
    """Of its last trained matrix, which any step moves. Fused optimizers leave version counters alone."""
    parameters = [*layer.parameters()]
    trained = [each for each in parameters if each.requires_grad and each.dim() > 1]
    return (trained or parameters)[-1].detach().flatten()[:4096]


def _random_states(device: torch.device) -> list[Tensor]:
    own = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *own]


@contextmanager
def _drawing_from(states: list[Tensor], device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        torch.set_rng_state(states[0])
        for state in states[1:]:
            torch.get_device_module(device).set_rng_state(state, device)
        yield


@contextmanager
def _in_modes(model: nn.Module, modes: Sequence[bool]) -> Iterator[None]:
    """`train()` would also reset kernels, and whatever else a class does there."""
    changed = [each for each, mode in zip(model.modules(), modes, strict=False) if each.training != mode]
    for module in changed:
        module.training = not module.training
    try:
        yield
    finally:
        for module in changed:
            module.training = not module.training
