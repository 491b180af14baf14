"""What stands in for the function that makes the recurrent layers' mask. It sees the batch's layout."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..._compat.attention import attention_implementation
from ..._compat.modes import is_exporting
from ...ops._context import may_wait
from ..attention.layout import bounds_from
from ..attention.masks import Batch, batch_of, on_host
from ..attention.packing import to_device
from ..attention.recognition import ROLES, document_starts
from ..calls import replayed
from .documents import KEYWORD, has_tokens
from .sharding import if_separable

_BATCH = "_polykernel_batch"


class Decoder(NamedTuple):
    """What the names in its code say of a model."""

    is_all_ours: bool  # Of its recurrences.
    has_plain_masks: bool  # Those ignore `cu_seq_lens_q`.
    has_attention: bool


def is_recurrent_mask_function(function: object) -> bool:
    names = (getattr(function, name, None) for name in ("__module__", "__name__"))
    return (*names,) == ("transformers.masking_utils", "create_recurrent_attention_mask")


def batch_behind(mask: object) -> Batch | None:
    """The batch whose pads the layers may drop, if this is its mask for recurrent layers."""
    return getattr(mask, _BATCH, None) if type(mask) is Tensor else None


def recurrent_mask_function_for(
    module: Any, function: Any, keywords: dict[str, Any], copies: dict[int, Any], decoder: Decoder
) -> Callable[..., Any]:
    """`keywords` are those that the module hands to its layers. They get a packed batch's bounds."""

    def create(*args: Any, **kwargs: Any) -> Any:
        mask = function(*args, **kwargs)
        given = {ROLES.get(name): value for name, value in kwargs.items()}
        if args or not is_recurrent_mask_function(function):
            return mask
        if not decoder.has_attention and "position_ids" not in given:
            given["position_ids"] = if_packed(keywords.get("position_ids"))
        if (bounds := if_separable(module, bounds_of(given, keywords, copies, decoder))) is not None:
            keywords[KEYWORD] = bounds
        if decoder.is_all_ours and type(mask) is Tensor and not is_compiling():
            batch = replayed(module, "batch", batch_of(given.get("attention_mask")))
            if batch is not None and batch.packing is not None and mask.shape == batch.real.shape:
                setattr(mask := mask.view_as(mask), _BATCH, batch)
                if given.get("cache") is not None:
                    batch.drop.refusal = "its recurrent layers fill a cache; pass use_cache=False"
        return mask

    return create


def if_packed(positions: object) -> Tensor | None:
    """For a model that sees no documents in them. Unless each break is a restart, they count by one."""
    if not isinstance(positions, Tensor) or positions.dim() != 2 or not positions.numel():
        return None
    first, counting = positions.min(), torch.arange(positions.shape[1], device=positions.device)
    only_restarts = ((positions.diff() == 1) | (positions[:, 1:] == first)).all()
    return positions.where(only_restarts & (positions.max() > first), counting)


def bounds_of(
    given: dict[Any, Any], keywords: dict[str, Any], copies: dict[int, Any], decoder: Decoder
) -> Tensor | None:
    """Only those that the model's attention goes by too. Any other batch is left as the model takes it."""
    embeds, positions, cache = given.get("embeds"), given.get("position_ids"), given.get("cache")
    if embeds is None or cache is not None or (is_compiling() and not decoder.is_all_ours):
        return None
    rows, length = embeds.shape[:2]
    named: Any = keywords.get("cu_seq_lens_q")
    is_flash = "flash" in (attention_implementation(given.get("config")) or "")
    is_named = isinstance(named, Tensor) and named.dim() == 1 and named.shape[0] > 1 and rows == 1
    if given.get("attention_mask") is not None or (is_flash and rows != 1):
        return None
    is_exported = is_exporting() and positions is not None  # It cannot count the documents.
    if is_named and (is_flash or is_exported or not decoder.has_plain_masks or named.shape[0] == 2):
        return _checked(named, length, embeds.device)
    if positions is None or positions.dim() != 2 or not has_tokens(positions, rows, length) or length < 2:
        return None
    if is_compiling():
        if is_exporting():
            return None
        bounds = bounds_from(document_starts(positions).expand(rows, length))
        torch._check(bounds.shape[0] >= 2)
        return bounds
    starts = on_host((rows, length), None, positions, None, copies)[1] if may_wait(positions) else None
    return None if starts is None else to_device(bounds_from(starts), embeds.device)


def _checked(bounds: Tensor, length: int, device: torch.device) -> Tensor | None:
    """Where the host cannot look, the operators check them on the device."""
    if may_wait(bounds) and bounds[[0, -1]].tolist() != [0, length]:
        return None
    return bounds.to(device, copy=True)
