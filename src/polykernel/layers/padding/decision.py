"""Deciding, for one call of a model, which positions its layers run on."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._compat.many_modules import parameter_tables
from ..._compat.modules import ACCELERATE_HOOK
from ..._compat.parallel import FSDP_MANAGED
from ...ops._context import autocast_dtype
from ...ops.loss.loop import IGNORED
from ..attention.layout import blind_queries_give_zeros
from ..attention.masks import Batch, can_skip_masks
from ..attention.packing import Packing
from ..binding import follow_fsdp
from ..buckets import Buckets
from ..calls import is_ordinary
from ..record import Record
from .arguments import NOT_PER_TOKEN, CallForm, form_of, is_per_token, usual_form
from .layer import Drop, Layers
from .positions import kept_positions, with_all_before
from .proof import Proof, prove
from .survey import Survey
from .unread import Unread

KIND = "padding"
BUCKETS = "buckets"  # Among a model's resources, a weak reference to those of its list of layers.

_READ = "the program reads the logits or the cache, pads included; unpad=True gives zeros there"
_TRACED = "torch was traced or patched, or the reference backend was forced"
_ALL_NEEDED = "every position was real or had a label"
_RESTLESS = "its settings keep changing, and each change needs a new proof"
_REPLICA = "it is a replica of DataParallel, or has no weights"
_SPREAD = "its weights are offloaded or on several devices; pass unpad=True"
_USERS = "it has code of your own, which may read the pads; pass unpad=True"
_MOST_PROOFS = 32


class Plan(NamedTuple):
    modules: Sequence[nn.Module]
    proof: Proof
    packing: Packing
    drop: Drop


class _Proven(NamedTuple):
    modules: Sequence[nn.Module]
    proof: Proof
    layers: Layers


def zeroes(record: Record) -> bool:
    return record.request is not None and record.request.unpad is True


def why_kept(model: Any, record: Record) -> str | None:
    """Why the model's usual call keeps its pads, if it does."""
    if (reason := record.latest_fallbacks.get(KIND)) or record.total(KIND):
        return reason
    form = usual_form(model.config, zeroes(record))
    found = form if isinstance(form, str) else _proven(model, record, form)
    return found if isinstance(found, str) else None


def note_read(record: Record, is_training: bool) -> None:
    record.logits_read_in.add(is_training)
    record.latest_fallbacks[KIND] = f"in {'training' if is_training else 'evaluation'}, {_READ}"


def decide(
    model: Any, record: Record, given: Mapping[str, Any], unread: Unread | None
) -> tuple[Batch | None, Plan | str | None]:
    """The batch if it has been read; and the plan, or else the reason why any pads stay."""
    if isinstance(form := form_of(model.config, given, zeroes(record) or unread is not None), str):
        return None, form
    if unread is None and model.training in record.logits_read_in:
        return None, _READ
    if not can_skip_masks(mask := given["attention_mask"]):
        return None, _TRACED
    names = ("labels", "shift_labels") if "labels" in form.tensors else ()
    flags = [mask != 0, _poolable(model.config, given, form.zeroes)]
    labels = [*map(given.get, names), *(unread.labels if unread else ())]
    if unread and not all(is_per_token(each, mask) for each in unread.labels):
        return None, NOT_PER_TOKEN
    flags += [each != IGNORED for each in labels if is_per_token(each, mask)]
    stacked = torch.stack([each.to(mask.device, non_blocking=not mask.is_cpu) for each in flags])
    # Where pads are expected, the model is surveyed while the device is still busy with earlier work.
    early = _proven(model, record, form) if record.calls.get(KIND) else None
    real, poolable, *labelled = stacked.cpu()  # The one wait for the device, before any layer is queued.
    buckets = _buckets(model, record) if real.any() else None
    size = buckets.size_for((*real.shape,), int(real.sum())) if buckets else None
    if real.all():
        found = size and (early or _proven(model, record, form))
        if not (isinstance(found, _Proven) and _may_round(found.proof)):
            if buckets and size:  # Each survey takes time.
                buckets.of(len(real), real.numel()).back_off()
            return Batch(mask, real), None
    elif isinstance(found := early or _proven(model, record, form), str):
        record.latest_fallbacks[KIND] = found
        return Batch(mask, real), found
    if not record.logits_read_in:
        record.latest_fallbacks.pop(KIND, None)
    weight = next(next(iter(found.layers)).parameters())
    device, proof = mask.device if weight.is_meta else weight.device, found.proof
    pooled = torch.zeros_like(real)
    if form.zeroes and not proof.is_causal:
        pooled[:, 0] = True
    elif proof.pools:
        pooled = poolable & (poolable.cumsum(1) == poolable.sum(1, keepdim=True))
    kept = kept_positions(real, labelled, pooled, whole_rows=False)
    kept = with_all_before(kept) if proof.is_recurrent else kept
    if not (is_ordinary(weight) and weight.is_floating_point()):  # A quantised layer keeps its input's dtype.
        weight = next(each for each in model.parameters() if is_ordinary(each) and each.is_floating_point())
    dtype = autocast_dtype(weight) or weight.dtype
    if (kept & ~real).any() and not (proof.is_sdpa and blind_queries_give_zeros(device, dtype)):
        kept = kept_positions(real, labelled, kept, whole_rows=True)
    if not kept.any():  # The layers must still run: other ranks wait for their gradients.
        kept[0, 0] = True
    size = size if _may_round(proof) and kept.equal(real) else None
    if kept.all() and not (form.zeroes or size):
        return Batch(mask, real), _ALL_NEEDED
    is_private = not (form.zeroes or proof.has_users_code)  # With `zeroes`, layers may have hooks.
    packing, drop = Packing(kept, device, size), Drop(found.layers, proof.has_dropout, is_private)
    return Batch(mask, real, packing, drop), Plan(found.modules, proof, packing, drop)


def _buckets(model: nn.Module, record: Record) -> Buckets | None:
    reference = record.resources.get(BUCKETS)
    return reference() if reference and model.training and torch.is_grad_enabled() else None


def _may_round(proof: Proof) -> bool:
    """Filler depends on timing, and must not change what a seed draws."""
    return proof.is_sdpa and not (proof.has_dropout or proof.adapters_draw or proof.is_recurrent)


def _poolable(config: Any, given: Mapping[str, Any], zeroes: bool) -> Tensor:
    """A decoder's classifier takes the last of these, which goes by the config's pad and not by the mask."""
    mask, pad = (
        given["attention_mask"],
        getattr(config.get_text_config(), "pad_token_id", None) if zeroes else None,
    )
    if type(pad) is int and is_per_token(tokens := given.get("input_ids"), mask):
        return tokens != pad  # type: ignore[return-value]
    return torch.ones_like(mask, dtype=torch.bool)


def _proven(model: nn.Module, record: Record, form: CallForm) -> _Proven | str:
    if next(model.parameters(), None) is None:
        return _REPLICA
    modules = (survey := Survey(model)).modules
    if reason := survey.obstacle(zeroes=form.zeroes):
        return reason
    if not form.zeroes and survey.having(ACCELERATE_HOOK):
        tables = parameter_tables(modules)
        devices = {each.device for table in tables if table for each in table.values() if each is not None}
        if len(devices) > 1 or devices.pop().type == "meta":
            return _SPREAD
    for module in survey.having(FSDP_MANAGED) if form.zeroes else ():
        if module is not model and vars(module)[FSDP_MANAGED]:
            follow_fsdp(module)
    if (proof := record.proofs.get(key := (survey.settings(), form))) is None:
        if len(record.proofs) >= _MOST_PROOFS:
            return _RESTLESS
        proof = record.proofs[key] = prove(model, form)
    if isinstance(proof, str):
        return proof
    # A trainer's loss reads no pad, but a hook or a user's own forward may.
    is_promised = form.zeroes and not zeroes(record)
    if is_promised and (reason := _USERS if proof.has_users_code else survey.watcher()):
        return reason
    layers = {modules[place]: forms for place, forms in proof.forms.items()}
    return survey.obstacle_in_layers(layers, zeroes=form.zeroes) or _Proven(modules, proof, layers)
