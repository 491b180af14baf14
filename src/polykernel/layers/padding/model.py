"""Deciding, for each call of a model, whether its layers drop the pads; and what its outputs then are."""

import inspect
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from ..._compat.parallel import FSDP_MANAGED
from ...ops._context import autocast_dtype
from ..attention.layout import blind_queries_give_zeros
from ..attention.masks import CURRENT, Batch, can_skip_masks
from ..attention.packing import Packing
from ..binding import follow_fsdp
from ..calls import count_call, count_fallback, latest_fallbacks, replayed
from ..record import Record
from .arguments import CallForm, form_of, is_per_token, usual_form
from .layer import Drop, Layers
from .logits import Dropped, Rerun, unpadded_logits
from .positions import IGNORED, kept_positions
from .proof import Proof, prove
from .survey import obstacle, obstacle_in_layers, settings_of
from .zeros import zero_masked

KIND = "padding"

_READ = "the program reads the logits, which must then be right at the pads too; unpad=True gives zeros there"
_TRACED = "torch was traced or patched, or the reference backend was forced"
_ALL_NEEDED = "every position was real or had a label"
_UNSEEN = "the layers did not get the call's mask, or got other arguments than in the proof"
_RESTLESS = "its settings keep changing, and each change needs a new proof"
_MOST_PROOFS = 32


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


def deciding(forward: Callable[..., Any], *, zeroes_when_compiled: bool = False) -> Callable[..., Any]:
    """Compiled code cannot ask whether another model has called it, so only the outermost zeroes there."""
    positional = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    _, *names = (
        name for name, each in inspect.signature(forward).parameters.items() if each.kind in positional
    )

    def decide(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            count_fallback(self, KIND, "compiled")
            if not zeroes_when_compiled:
                return forward(self, *args, **kwargs)
        elif _DECIDING.is_decided:
            return forward(self, *args, **kwargs)
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        if given.get("attention_mask") is not None and len(given) == len(args) + len(kwargs):
            return _call(forward, self, given)
        with nullcontext() if is_compiling() else _decided(None):
            return forward(self, *args, **kwargs)

    return decide


def why_kept(model: nn.Module, record: Record) -> str | None:
    """Why the model's usual call keeps its pads, if it does."""
    if (reason := latest_fallbacks(model).get(KIND)) or record.total(KIND):
        return reason
    form = usual_form(model.config, _zeroes(record))
    found = form if isinstance(form, str) else _proof(model, record, form)
    return found if isinstance(found, str) else None


def _zeroes(record: Record) -> bool:
    return record.request is not None and record.request.unpad is True


def _call(forward: Callable[..., Any], model: Any, given: dict[str, Any]) -> Any:
    if (is_dict := given.get("return_dict")) is None:
        is_dict = getattr(model.config, "return_dict", True)
    given = given if is_dict else {**given, "return_dict": True}
    if is_compiling():
        zero_masked(model.config, output := forward(model, **given), given["attention_mask"])
    else:
        output = _run(forward, model, given)
    return output if is_dict or not hasattr(output, "to_tuple") else output.to_tuple()


def _run(forward: Callable[..., Any], model: Any, given: dict[str, Any]) -> Any:
    record, mask = vars(model)["_polykernel"], given["attention_mask"]
    # In a checkpoint around the whole model, what has changed since forward must not change the way.
    batch, found = replayed(model, KIND, _decide(model, record, given))
    rerun = None
    if batch is not None and batch.packing is not None and isinstance(found, Proof) and not _zeroes(record):
        layer = next(iter(batch.drop.forms))
        rerun = Rerun(model, _logits_for(forward, given), found.modes, layer, batch.packing.device)
    with _decided(batch and replace(batch, attention_mask=mask)):
        output = forward(model, **given)
    outputs: Collection[str] = ()
    if batch is not None and isinstance(found, Proof) and batch.drop.has_run:
        count_call(model, KIND)
        batch.drop.packed.clear()
        outputs = found.outputs
    elif found is not None:
        count_fallback(model, KIND, found if isinstance(found, str) else _UNSEEN)
    if _zeroes(record):
        zero_masked(model.config, output, mask, outputs)
    elif outputs and batch is not None and batch.packing is not None:
        dropped = Dropped(~batch.packing.kept, rerun, partial(_note_read, record, model.training))
        output["logits"] = unpadded_logits(output["logits"], dropped)
    return output


def _decide(
    model: nn.Module, record: Record, given: dict[str, Any]
) -> tuple[Batch | None, Proof | str | None]:
    """The batch if it has been read; and the proof, or else any reason why its pads stay."""
    if isinstance(form := form_of(model.config, given, _zeroes(record)), str):
        return None, form
    if model.training in record.logits_read_in:
        return None, _READ
    if not can_skip_masks(mask := given["attention_mask"]):
        return None, _TRACED
    names = ("labels", "shift_labels") if "labels" in form.tensors else ()
    labels = [given[name] for name in names if is_per_token(given.get(name), mask)]
    flags = [mask != 0, *((each != IGNORED).to(mask.device, non_blocking=not mask.is_cpu) for each in labels)]
    # Where pads are expected, the model is surveyed while the device is still busy with earlier work.
    early = _proof(model, record, form) if record.calls.get(KIND) else None
    real, *labelled = torch.stack(flags).cpu()  # The one wait for the device, before any work is queued.
    batch = Batch(mask, real)
    if real.all():
        return batch, None
    if isinstance(found := early or _proof(model, record, form), str):
        record.latest_fallbacks[KIND] = found
        return batch, found
    if not record.logits_read_in:
        record.latest_fallbacks.pop(KIND, None)
    return batch, _prepare(batch, labelled, *found, zeroes=form.zeroes)


def _prepare(
    batch: Batch, labelled: Sequence[Tensor], proof: Proof, layers: Layers, *, zeroes: bool
) -> Proof | str:
    """Give the batch its packing, or the reason why not."""
    weight = next(next(iter(layers)).parameters())
    device = batch.attention_mask.device if weight.is_meta else weight.device
    keep = partial(kept_positions, batch.real, labelled, first=zeroes and not proof.is_causal)
    kept = keep(whole_rows=False)
    dtype = autocast_dtype(weight) or weight.dtype
    if (kept & ~batch.real).any() and not (proof.is_sdpa and blind_queries_give_zeros(device, dtype)):
        kept = keep(whole_rows=True)
    if not kept.any():  # The layers must still run: other ranks wait for their gradients.
        kept[0, 0] = True
    if kept.all() and not zeroes:
        return _ALL_NEEDED
    batch.packing = Packing(kept, device)
    batch.drop = Drop(layers, proof.has_dropout)
    return proof


def _proof(model: nn.Module, record: Record, form: CallForm) -> tuple[Proof, Layers] | str:
    modules = [*model.modules()]
    if reason := obstacle(modules, zeroes=form.zeroes):
        return reason
    for module in modules[1:] if form.zeroes else ():
        if vars(module).get(FSDP_MANAGED):
            follow_fsdp(module)
    if (proof := record.proofs.get(key := (settings_of(modules), form))) is None:
        if len(record.proofs) >= _MOST_PROOFS:
            return _RESTLESS
        with _decided(None):
            proof = record.proofs[key] = prove(model, form)
    if isinstance(proof, str):
        return proof
    layers = {modules[place]: forms for place, forms in proof.forms.items()}
    return obstacle_in_layers(layers, zeroes=form.zeroes) or (proof, layers)


def _logits_for(forward: Callable[..., Any], given: dict[str, Any]) -> Callable[[nn.Module], Tensor]:
    # The caller may reuse its buffers.
    inputs = {
        name: value.clone() if isinstance(value, Tensor) else value
        for name, value in given.items()
        if name != "labels"
    }

    def logits_of(model: nn.Module) -> Any:
        with _decided(None):
            return forward(model, **inputs)["logits"]

    return logits_of


def _note_read(record: Record, is_training: bool) -> None:
    record.logits_read_in.add(is_training)
    record.latest_fallbacks[KIND] = f"in {'training' if is_training else 'evaluation'}, {_READ}"
