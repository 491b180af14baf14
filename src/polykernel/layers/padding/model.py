"""The forward of a model whose layers may drop the pads, and what its outputs then are."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import ref

from torch import Tensor
from torch.compiler import is_compiling

from ..._compat.versions import version_of
from ..attention.masks import CURRENT, Batch
from ..attention.packing import to_device
from ..calls import count_call, count_fallback, replayed
from .arguments import returns_dict
from .cache import defer_cache
from .decision import BUCKETS, KIND, Plan, decide, note_read, zeroes
from .layer import UNSEEN
from .logits import Dropped, unpadded_logits
from .rerun import Rerun
from .unread import promised_for
from .zeros import zero_masked


class _Deciding(threading.local):
    is_decided = False
    """The outermost model decides, since only it knows what becomes of the outputs."""


_DECIDING = _Deciding()


@contextmanager
def _decided(batch: Batch | None) -> Iterator[None]:
    before = _DECIDING.is_decided, CURRENT.batch
    _DECIDING.is_decided, CURRENT.batch = True, batch
    try:
        yield
    finally:
        _DECIDING.is_decided, CURRENT.batch = before


@contextmanager
def _versioned(mask: Tensor) -> Iterator[Tensor]:
    """An inference tensor has no version, so only a second wait would show an edit by the model."""
    if not mask.is_inference():
        yield mask
        return
    version = version_of(copy := to_device(mask, mask.device))
    yield copy
    if version_of(copy) != version:
        mask.copy_(copy)


def deciding(forward: Callable[..., Any], *, zeroes_when_compiled: bool = False) -> Callable[..., Any]:
    """Compiled code cannot ask whether another model has called it, so only the outermost zeroes there."""
    parameters = inspect.signature(forward).parameters
    _, *names = (name for name, each in parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD)
    # transformers' decorators take that argument, and call `to_tuple`.
    converts = (
        forward.__module__.startswith("transformers.")
        and "return_dict" not in parameters
        and hasattr(forward, "__wrapped__")
    )

    def decided(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            count_fallback(self, KIND, "compiled")
            if not zeroes_when_compiled:
                return forward(self, *args, **kwargs)
        elif _DECIDING.is_decided:
            return forward(self, *args, **kwargs)
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        if given.get("attention_mask") is not None and len(given) == len(args) + len(kwargs):
            return _call(forward, self, given, converts)
        with nullcontext() if is_compiling() else _decided(None):
            return forward(self, *args, **kwargs)

    return decided


def deciding_if_unread(forward: Callable[..., Any]) -> Callable[..., Any]:
    """For a decoder, which TRL's trainers call by itself."""
    decided = deciding(forward)

    def if_unread(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return (forward if is_compiling() or promised_for(self) is None else decided)(self, *args, **kwargs)

    return if_unread


def _call(forward: Callable[..., Any], model: Any, given: dict[str, Any], converts: bool) -> Any:
    """It `converts` if its tuple is just the values of its dictionary, and so can be made last."""
    is_converted = converts and not returns_dict(model.config, given)
    given = {**given, "return_dict": True} if is_converted else given
    if is_compiling():
        output = zero_masked(model.config, forward(model, **given), given["attention_mask"])
    else:
        output = _run(forward, model, given)
    return output.to_tuple() if is_converted else output


def _run(forward: Callable[..., Any], model: Any, given: dict[str, Any]) -> Any:
    record, mask = vars(model)["_polykernel"], given["attention_mask"]
    # In a checkpoint around the whole model, what has changed since forward must not change the way.
    batch, plan = replayed(model, KIND, decide(model, record, given, unread := promised_for(model)))
    rerun, counted = None, {model, unread.called[model] if unread else model}
    has_pads = batch is not None and not batch.real.all()  # If not, a plan only rounds its size up.
    if isinstance(plan, Plan) and has_pads and not zeroes(record) and unread is None:
        rerun = Rerun(
            plan.modules, plan.proof.settings, given, next(iter(plan.drop.forms)), plan.packing.device
        )
    versioned = _versioned(mask) if batch else nullcontext(mask)
    with versioned as seen, _decided(batch := batch and replace(batch, attention_mask=seen)):
        output = forward(model, **given | {"attention_mask": seen})
    if batch is not None and (batch.buckets is not None or (batch.packing and batch.packing.is_rounded)):
        record.resources[BUCKETS] = batch.buckets and ref(batch.buckets)
    if not isinstance(plan, Plan) or not plan.drop.has_run:
        reason = plan.drop.refusal or UNSEEN if isinstance(plan, Plan) else plan
        for each in counted if reason else ():
            count_fallback(each, KIND, str(reason))
        return zero_masked(model.config, output, mask) if zeroes(record) else output
    for each in counted if has_pads else ():
        count_call(each, KIND)
    plan.drop.packed.clear()
    plan.drop.latest = None
    if rerun is None:
        return zero_masked(model.config, output, mask, plan.proof.outputs) if zeroes(record) else output
    defer_cache(output, model, rerun, on_read := partial(note_read, record, model.training))
    if "logits" in plan.proof.outputs:
        dropped = Dropped(~plan.packing.kept, rerun, on_read)
        if not output["logits"].requires_grad:
            dropped.outlive(model, output["logits"])
        output["logits"] = unpadded_logits(output["logits"], dropped)
    return output
