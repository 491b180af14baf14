"""The small batch of a proof. Its sizes and counts are primes, so a shape tells where the tokens are."""

from typing import Any

import torch
from torch import Tensor

from ...ops.loss.loop import IGNORED
from .arguments import CallForm

_MASK = ("11111111111", "11111110000", "00001111111", "11011001111", "11110000000")
ROWS, LENGTH = len(_MASK), len(_MASK[0])


def real_positions() -> Tensor:
    return torch.tensor([[digit == "1" for digit in row] for row in _MASK])


def sample_inputs(model: Any, call: CallForm) -> dict[str, Any]:
    real, pad = real_positions(), getattr(model.config.get_text_config(), "pad_token_id", None)
    tokens = torch.arange(ROWS * LENGTH).view(ROWS, LENGTH) % 7 + 10
    tokens[~real] = pad if type(pad) is int and pad >= 0 else 0
    inputs = {"attention_mask": real.long(), **dict(call.options)}
    if "inputs_embeds" in call.tensors:
        inputs["inputs_embeds"] = model.get_input_embeddings()(tokens)
    if "input_ids" in call.tensors:
        inputs["input_ids"] = tokens
    if "labels" in call.tensors:
        is_labelled = real & real.roll(1, 1)  # No pad's prediction has a label.
        inputs["labels"] = (tokens % 2).masked_fill(~is_labelled, IGNORED)
    if "position_ids" in call.tensors or call.position_axes:
        inputs["position_ids"] = (real.cumsum(1) - 1).clamp(min=0).expand(*call.position_axes, -1, -1)
    if "token_type_ids" in call.tensors:
        inputs["token_type_ids"] = torch.zeros_like(tokens)
    if "decoder_input_ids" in call.tensors:
        inputs["decoder_input_ids"] = tokens[:, :3]
    return inputs


def token_axis(tensor: Tensor) -> int | None:
    """If it has the batch's rows and length, and then features, the length's."""
    axes = range(1, tensor.dim() - 1)
    return next((axis for axis in axes if tensor.shape[axis - 1 : axis + 1] == (ROWS, LENGTH)), None)


def by_position(tensor: Tensor) -> Tensor:
    """A view that starts with the rows and the length."""
    axis = token_axis(tensor)
    assert axis is not None
    return tensor.movedim((axis - 1, axis), (0, 1))
