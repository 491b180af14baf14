"""Which of a trainer's methods get a stand-in. They are set on the instance, and all else stays its own."""

import inspect
from contextlib import ExitStack
from functools import partial
from types import FunctionType
from typing import Any

import torch

from ..._compat.distillation import DIVERGENCE, LOSS_METHOD
from ..buckets import without_filler
from ..calls import count_call
from ..decorators import with_globals
from ..entries import Entry
from ..logits import KIND as LOSS
from ..logits import loss_follows
from ..padding import pads_unread
from ..record import ATTRIBUTE, record_of
from . import losses
from .chunked_head import KEEPS_PADS, VERDICT, keep_trls_head
from .compiling import compile_below_the_head
from .confirming import why_not_alike
from .models import directly_called, is_own, language_model_in, models_of, stock_class
from .optimizer import Stepping
from .stand_ins import StandIns

KIND = "trainer"
# A subclass that has one of these may make its loss of anything.
_LOSS_METHODS = (
    "compute_loss",
    LOSS_METHOD,
    "generalized_jsd_loss",
    "_get_per_token_logps_and_entropies",
)
_WITH_CHUNKED_HEAD = {"SFTTrainer", "DPOTrainer", "KTOTrainer", "GRPOTrainer", "RLOOTrainer"}
_UNKNOWN = "this trainer, or this release of TRL, makes its loss in a way that is not known"
_PATCHED = "the method of its class has changed since kernelize"
_ONLY_LAYERS = "; only the layers are kernelized"
_PRECOMPUTED = "; the reference's log-probabilities were computed before kernelize, and round differently"


class Joined(StandIns):
    """What `kernelize` leaves on a trainer."""

    def __init__(self, trainer: Any) -> None:
        super().__init__()
        self.refusal: str | None = None
        self.calls, self.fallbacks = 0, dict[str, int]()
        self.set(trainer, ATTRIBUTE, self)
        self.stepping = Stepping(trainer, self)

    def count(self, reason: str | None) -> None:
        if reason is None:
            self.calls += 1
        else:
            self.fallbacks[reason] = self.fallbacks.get(reason, 0) + 1


def join(trainer: Any) -> None:
    """Once its models are kernelized."""
    joined, models = Joined(trainer), _language_models(trainer)
    if own := next((name for name in _LOSS_METHODS if is_own(trainer, name)), None):
        joined.refusal = f"it has a {own} of its own"
    else:
        joined.refusal = _why_not_built_in(models) or _route(
            trainer, stock_class(trainer).__name__, joined, models
        )
    for model in models if joined.refusal else ():  # A policy and its reference must go the same way.
        keep_trls_head(model, joined.refusal or "")
    if models and not joined.refusal:
        compile_below_the_head(trainer, models[0], joined)


def leave(trainer: Any) -> None:
    if (joined := vars(trainer).pop(ATTRIBUTE, None)) is not None:
        joined.undo.close()


def entries_of(trainer: Any) -> list[Entry]:
    if (joined := vars(trainer).get(ATTRIBUTE)) is None:
        return []
    optimizer = joined.stepping.entry()
    if joined.refusal:
        return [Entry("(trainer)", KIND, "", joined.refusal + _ONLY_LAYERS), optimizer]
    reason = "its loss runs on ours" + _PRECOMPUTED * bool(getattr(trainer, "precompute_ref_logps", False))
    return [Entry("(trainer)", KIND, "trainer", reason, joined.calls, dict(joined.fallbacks)), optimizer]


def _language_models(trainer: Any) -> list[Any]:
    return [found for each in models_of(trainer).values() if (found := language_model_in(each)) is not None]


def _why_not_built_in(models: list[Any]) -> str | None:
    records = [*map(record_of, models)]
    if not records or not all(record and record.request for record in records):
        return "its model is not one of transformers' with a kernel"
    return records[0].request.why_not_built_in(LOSS)  # type: ignore[union-attr]


def _route(trainer: Any, name: str, joined: Joined, models: list[Any]) -> str | None:
    """The reason why there is none, if so."""
    if name in ("Trainer", "Seq2SeqTrainer"):
        smooths = trainer.compute_loss_func is None and _smooth(trainer, joined)
        _scope(trainer, joined, defers=smooths, drops=trainer.compute_loss_func is None)
    elif name in _WITH_CHUNKED_HEAD:
        verdicts = (vars(model)[ATTRIBUTE].resources.get(VERDICT, _UNKNOWN) for model in models)
        if reason := next(filter(None, verdicts), None):
            return reason  # type: ignore[no-any-return]
        # The routers' loss makes a policy keep its pads, and its reference must round alike.
        for model in models if name != "SFTTrainer" and getattr(trainer, "aux_loss_enabled", False) else ():
            (resources := vars(model)[ATTRIBUTE].resources)[KEEPS_PADS] = True
            joined.undo.callback(resources.pop, KEEPS_PADS, None)
        smooths = name == "SFTTrainer" and trainer.compute_loss_func is None and _smooth(trainer, joined)
        _scope(trainer, joined, defers=smooths, drops=smooths)
    elif name == "GKDTrainer":
        return _gkd(trainer, joined)
    else:
        return _distillation(trainer, joined, models) if name == "DistillationTrainer" else _UNKNOWN
    return None


def _scope(trainer: Any, joined: Joined, *, defers: bool, drops: bool, counts: bool = True) -> None:
    """In `compute_loss`, unless that returns the outputs, the logits serve only the loss."""
    theirs = type(trainer).compute_loss

    def compute_loss(
        trainer: Any, model: Any, inputs: Any, return_outputs: bool = False, *args: Any, **kwargs: Any
    ) -> Any:
        if (current := type(trainer).compute_loss) is not theirs:
            joined.count(_PATCHED)
            return current(trainer, model, inputs, return_outputs, *args, **kwargs)
        with ExitStack() as stack:
            # A gradient of returned logits could be asked for, and only the fused cross entropy has one.
            if defers and (counts or not (return_outputs and torch.is_grad_enabled())):
                stack.enter_context(loss_follows())
            if drops and not return_outputs and (labels := inputs.get("labels")) is not None:
                others = (each for path, each in models_of(trainer).items() if path != "model")
                called = {each: each for each in map(directly_called, (model, *others)) if each is not None}
                stack.enter_context(pads_unread(called, labels, inputs.get("shift_labels")))
            # Until the first step, a policy must give just the numbers of its reference, which has no graphs.
            if hasattr(trainer, "ref_model") and not trainer.state.global_step:
                stack.enter_context(without_filler())
            joined.calls += counts and not defers
            return theirs(trainer, model, inputs, return_outputs, *args, **kwargs)

    joined.set_method(trainer, "compute_loss", compute_loss)


def _smooth(trainer: Any, joined: Joined) -> bool:
    """Whether it has label smoothing, on our loss."""
    if (theirs := trainer.label_smoother) is None or not type(theirs).__module__.startswith("transformers."):
        return False
    if why_not_alike(losses.try_smoother, losses.Smoother(theirs, _uncounted, is_trial=True), theirs):
        return False
    joined.set(trainer, "label_smoother", losses.Smoother(theirs, joined.count))
    return True


def _gkd(trainer: Any, joined: Joined) -> str | None:
    if (theirs := getattr(trainer, "generalized_jsd_loss", None)) is None:
        return _UNKNOWN
    trial = partial(
        losses.try_divergence_of_logits, counts="num_items_in_batch" in inspect.signature(theirs).parameters
    )
    if reason := why_not_alike(
        trial, partial(losses.divergence_of_logits, theirs, _uncounted, losses.with_unit_heads), theirs
    ):
        return reason
    joined.set(
        trainer, "generalized_jsd_loss", partial(losses.divergence_of_logits, theirs, joined.count, None)
    )
    _scope(trainer, joined, defers=True, drops=True, counts=False)
    return None


def _distillation(trainer: Any, joined: Joined, models: list[Any]) -> str | None:
    method = inspect.getattr_static(trainer, LOSS_METHOD, None)
    if type(method) is not FunctionType or DIVERGENCE not in method.__code__.co_names:
        return _UNKNOWN
    theirs = method.__globals__[DIVERGENCE]
    if reason := why_not_alike(
        losses.try_divergence_of_heads, partial(losses.divergence_of_heads, theirs, _uncounted), theirs
    ):
        return reason

    def count(reason: str | None) -> None:
        joined.count(reason)
        for model in models if reason is None else ():
            count_call(model, LOSS)

    def compute_loss(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if (current := getattr(type(trainer), LOSS_METHOD)) is not method:
            joined.count(_PATCHED)
            return current(trainer, *args, **kwargs)
        names = {DIVERGENCE: partial(losses.divergence_of_heads, theirs, count)}
        # It reads from the prompt's last token on, and masks the pads out.
        with pads_unread({each.base_model: each for each in models}):
            return with_globals(method, names if method.__globals__[DIVERGENCE] is theirs else {})(
                trainer, *args, **kwargs
            )

    joined.set_method(trainer, LOSS_METHOD, compute_loss)
    return None


def _uncounted(_: str | None) -> None:
    pass
