"""What `unpad=True` promises of a model's outputs, also in a call that had to keep its pads."""

from collections.abc import Collection
from typing import Any

from torch import Tensor

from ..logits.deferred import DeferredLogits
from .logits import Dropped, unpadded_logits

_PER_TOKEN = ("last_hidden_state", "hidden_states", "logits")
_OF_ENCODER = ("encoder_last_hidden_state", "encoder_hidden_states")


def zero_masked(config: Any, output: Any, mask: object, proven: Collection[str] = ()) -> Any:
    """A model's outputs. The `proven` ones are known to have the batch's positions."""
    if not isinstance(mask, Tensor) or mask.dim() != 2:
        return output
    has_decoder = getattr(config, "is_encoder_decoder", False)
    if not isinstance(output, dict):
        return output if has_decoder else _zeroed(output, mask == 0)
    usual = _OF_ENCODER if has_decoder else _PER_TOKEN
    for name in [name for name in output if name in usual or name in proven]:
        output[name] = _zeroed(output[name], mask == 0)
    return output


def _zeroed(value: Any, masked: Tensor) -> Any:
    if type(value) is tuple:
        return tuple(_zeroed(each, masked) for each in value)
    if not isinstance(value, Tensor) or value.dim() < 3 or value.shape[:2] != masked.shape:
        return value
    if isinstance(value, DeferredLogits):  # The program may never read them.
        return unpadded_logits(value, Dropped(masked))
    return value.masked_fill(masked.to(value.device).view(*masked.shape, *[1] * (value.dim() - 2)), 0)
