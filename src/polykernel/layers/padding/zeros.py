"""What `unpad=True` promises of a model's outputs, also in a call that had to keep its pads."""

from collections.abc import Collection
from typing import Any

from torch import Tensor

from ..logits.deferred import DeferredLogits
from .logits import Dropped, unpadded_logits

_PER_TOKEN = ("last_hidden_state", "hidden_states", "logits")
_OF_ENCODER = ("encoder_last_hidden_state", "encoder_hidden_states")


def zero_masked(config: Any, output: Any, mask: object, proven: Collection[str] = ()) -> None:
    """In a model's dictionary of outputs. The `proven` ones are known to have the batch's positions."""
    if not isinstance(mask, Tensor) or mask.dim() != 2 or not isinstance(output, dict):
        return
    usual = _OF_ENCODER if getattr(config, "is_encoder_decoder", False) else _PER_TOKEN
    for name in [name for name in output if name in usual or name in proven]:
        output[name] = _zeroed(output[name], mask == 0, 2 if name in proven else 3)


def _zeroed(value: Any, masked: Tensor, fewest_dims: int) -> Any:
    if isinstance(value, tuple):
        return tuple(_zeroed(each, masked, fewest_dims) for each in value)
    if not isinstance(value, Tensor) or value.dim() < fewest_dims or value.shape[:2] != masked.shape:
        return value
    if isinstance(value, DeferredLogits):  # The program may never read them.
        return unpadded_logits(value, Dropped(masked, None, lambda: None))
    return value.masked_fill(masked.to(value.device).view(*masked.shape, *[1] * (value.dim() - 2)), 0)
