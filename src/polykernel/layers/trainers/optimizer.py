"""Our AdamW in the place of the one that a trainer makes, and the trainer's clipping inside its step.

It gets no `max_grad_norm`: each step is clipped either by the stand-in or by the trainer's own method.
"""

import warnings
from collections import Counter
from math import inf
from typing import Any
from weakref import WeakSet, ref

import torch

from ..._compat.optimizers import CLIP, LOOPS, NORM, clips_by_its_methods, has_step_hooks, is_flat_shard
from ...optim import AdamW
from ...runtime import why_unavailable
from ..entries import Entry
from ..logits import KIND as LOSS
from ..mapping import is_mapped
from ..rewrite.effects import origin_of
from .models import is_own
from .stand_ins import StandIns

KIND = "optimizer"
_METHODS = "create_optimizer", "get_optimizer_cls_and_kwargs", *LOOPS, CLIP, NORM
_EVENTS = "on_pre_optimizer_step", "on_optimizer_step"  # Between the clipping and `zero_grad`.
_GIVEN = "it was given its optimizer, or made that before kernelize"
_TWICE = (
    "both the optimizer and the trainer clip the gradients; set max_grad_norm=0 in the trainer's arguments"
)
# By trainers, so that a second `kernelize` can tell them from a user's.
_MADE: WeakSet[torch.optim.Optimizer] = WeakSet()


class Stepping:
    """Decides for a trainer, and counts its steps."""

    def __init__(self, trainer: Any, stand_ins: StandIns) -> None:
        self._reference, self._steps = ref(trainer), Counter[str | None]()
        if _clips_twice(trainer):
            warnings.warn(_TWICE, stacklevel=4)
        own = next((f"it has a {name} of its own" for name in _METHODS if is_own(trainer, name)), None)
        self._refusal = own or (None if is_mapped(LOSS) else "the mapping has no built-in kernels")
        if not self._refusal and not clips_by_its_methods(trainer):
            self._refusal = "this release of transformers clips in a way that is not known"
        if self._refusal:
            return
        for name, stand_in in (("create_optimizer", self._create), (CLIP, self._clip), (NORM, self._measure)):
            stand_ins.set_method(trainer, name, stand_in)
        self._methods = _clipping_methods(trainer)
        stand_ins.undo.callback(self._swap_back)
        self._swap()

    @property
    def _trainer(self) -> Any:
        return self._reference()

    def entry(self) -> Entry:
        if reason := self._refusal or self._why_not():
            return Entry("(trainer)", KIND, "", reason)
        fallbacks = {reason: count for reason, count in self._steps.items() if reason}
        return Entry(
            "(trainer)", KIND, "trainer", "our AdamW, which clips in its step", self._steps[None], fallbacks
        )

    def _create(self, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_new, result = trainer.optimizer is None, type(trainer).create_optimizer(trainer, *args, **kwargs)
        if is_new and trainer.optimizer_cls_and_kwargs is None:
            _MADE.add(trainer.optimizer)
        self._swap()
        return result

    def _clip(self, trainer: Any, model: Any) -> Any:
        norm = self._norm(model, trainer.args.max_grad_norm)
        return getattr(type(trainer), CLIP)(trainer, model) if norm is None else norm

    def _measure(self, trainer: Any, model: Any, grad_norm: Any = None) -> Any:
        norm = self._norm(model, inf) if grad_norm is None else grad_norm
        return getattr(type(trainer), NORM)(trainer, model, grad_norm=norm)

    def _why_not(self) -> str | None:
        if reason := self._why_on_no_rank():
            return reason
        optimizer, device = _optimizer_of(self._trainer), self._trainer.args.device
        is_wrapped = "step" in getattr(optimizer, "__dict__", ()) or not _is_from(
            torch.optim.AdamW.step, "torch"
        )
        if type(optimizer) is not AdamW and is_wrapped:
            return "its optimizer's step has been wrapped"
        has_kernel = any(not why_unavailable(backend, device) for backend in ("triton", "cpu"))
        return None if has_kernel else f"no kernel runs on {device}"

    def _why_on_no_rank(self) -> str | None:
        trainer, optimizer = self._trainer, _optimizer_of(self._trainer)
        accelerator, args = trainer.accelerator, trainer.args
        if trainer.optimizer_cls_and_kwargs is not None:
            return _GIVEN
        kind = accelerator.distributed_type.name
        if not (kind == "NO" or kind.startswith("MULTI_") or (kind == "FSDP" and accelerator.is_fsdp2)):
            return f"{'FSDP1' if kind == 'FSDP' else kind} has its own way to step and clip"
        if optimizer is not None and optimizer not in _MADE:
            return _GIVEN
        if (name := getattr(args.optim, "value", args.optim)) not in ("adamw_torch", "adamw_torch_fused"):
            return f"{name} is not torch's AdamW"
        if optimizer is not None and type(optimizer) not in (torch.optim.AdamW, AdamW):
            return f"{type(optimizer).__name__} is not torch's AdamW"
        return None if accelerator.scaler is None else "GradScaler decides on the device whether to step"

    def _swap(self) -> None:
        """The object stays, since Accelerate, the scheduler and callbacks hold it."""
        if type(optimizer := _optimizer_of(self._trainer)) is torch.optim.AdamW and not self._why_not():
            optimizer.__class__ = AdamW
            optimizer.__setstate__({})  # It wraps the class's `step` in the hooks, as `__init__` would.

    def _swap_back(self) -> None:
        if type(optimizer := _optimizer_of(self._trainer)) is not AdamW or optimizer not in _MADE:
            return
        optimizer._next_scale = None
        if not _has_plain_step(optimizer):  # Such a wrapper would go on calling ours.
            return
        optimizer.__class__ = torch.optim.AdamW  # type: ignore[assignment]
        optimizer.load_state_dict(optimizer.state_dict())  # A fused group counts on the device.
        del optimizer._next_scale
        vars(optimizer).pop("grad_norm", None)
        if vars(optimizer).pop("step", None):  # A scheduler of no groups wraps torch's, and changes no rate.
            groups, optimizer.param_groups = optimizer.param_groups, []
            torch.optim.lr_scheduler.ConstantLR(optimizer)
            optimizer.param_groups = groups

    def _norm(self, model: Any, max_norm: float) -> torch.Tensor | None:
        """None if the trainer must clip by itself."""
        if self._why_on_no_rank():
            return None
        if type(optimizer := _optimizer_of(self._trainer)) is not AdamW:
            _on_any_rank(self._trainer, True)
            return None
        optimizer._next_scale = None  # An interrupted step may have left one.
        params = [param for param in model.parameters() if param.grad is not None]
        reason = _why_not_in_step(self._trainer, optimizer, params)
        if _clipping_methods(self._trainer) != self._methods:
            reason = "its way to clip was changed after kernelize"
        if _on_any_rank(self._trainer, reason is not None):
            reason = reason or "another rank must"
        self._steps[reason and f"the trainer clipped before our step, as {reason}"] += 1
        return None if reason else optimizer._clip_next_step([param.grad for param in params], max_norm)


def _optimizer_of(trainer: Any) -> Any:
    optimizer = trainer.optimizer
    while type(optimizer).__module__ == "accelerate.optimizer":
        optimizer = optimizer.optimizer
    return optimizer


def _on_any_rank(trainer: Any, is_so: bool) -> bool:
    """The two ways to clip round differently and have other collectives, so all ranks must take one."""
    if trainer.accelerator.num_processes == 1:
        return is_so
    return bool(trainer.accelerator.reduce(torch.full((), int(is_so), device=trainer.args.device), "sum"))


def _clipping_methods(trainer: Any) -> list[object]:
    return [getattr(owner, name) for owner in (trainer, type(trainer)) for name in (CLIP, NORM)]


def _is_from(function: Any, package: str) -> bool:
    """With all that it wraps."""
    if not origin_of(function).startswith(f"{package}."):
        return False
    return not hasattr(function, "__wrapped__") or _is_from(function.__wrapped__, package)


def _clips_twice(trainer: Any) -> bool:
    optimizer = _optimizer_of(trainer)
    cls, options = trainer.optimizer_cls_and_kwargs or (type(optimizer), getattr(optimizer, "__dict__", {}))
    clips = cls is AdamW and options.get("max_grad_norm") not in (None, inf)
    return clips and (trainer.args.max_grad_norm or 0) > 0


def _why_not_in_step(trainer: Any, optimizer: AdamW, params: list[Any]) -> str | None:
    """The step leaves the gradients unclipped, so nothing else may see them."""
    from transformers import TrainerCallback

    for callback in trainer.callback_handler.callbacks:
        for event in _EVENTS:
            if getattr(getattr(callback, event), "__func__", None) is not getattr(TrainerCallback, event):
                return f"{type(callback).__name__}.{event} may read the gradients"
    if has_step_hooks(optimizer) or not all(map(_has_plain_step, (optimizer, trainer.optimizer))):
        return "a hook on the optimizer may read the gradients"
    if not _is_from(trainer.accelerator.clip_grad_norm_, "accelerate"):
        return "its accelerator has a clip_grad_norm_ of its own"
    if optimizer.max_grad_norm is not None:
        return "the optimizer has a max_grad_norm too"
    stepped = {
        id(param) for group in optimizer.param_groups for param in group["params"] if param.grad is not None
    }
    if stepped != {*map(id, params)} or any(param.grad.is_sparse or is_flat_shard(param) for param in params):
        return "the model's gradients are not the optimizer's, or not whole"
    return None


def _has_plain_step(optimizer: Any) -> bool:
    """A scheduler's wrapper only notes the call."""
    step = vars(optimizer).get("step")
    if getattr(step, "__globals__", {}).get("__name__") == "torch.optim.lr_scheduler":
        return step.__wrapped__ is type(optimizer).step  # type: ignore[union-attr]
    return step is None
