"""Which linear layers `kernelize(fp8=True)` multiplies in FP8."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from math import prod
from typing import Any

from torch import nn

from ..._compat.modules import is_linear
from ...ops import fp8
from ..device import Target
from ..record import Outcome, Record
from .bitsandbytes import is_4bit
from .fp8 import KIND
from .peft import is_lora

ENTRY = Outcome(KIND, True, "for bf16 calls with many tokens")
_HEAD = Outcome(KIND, False, "it is a head, or the last linear layer")
FIRST_CAPABILITY = 89
# Of weights to inputs and outputs together. Below it, casting a token takes as long as its GEMMs gain.
LEAST_RATIO = 800


def require_fp8(target: Target) -> None:
    if target.type != "cuda" or (target.capability or 0) < FIRST_CAPABILITY:
        raise ValueError(
            "fp8=True needs an NVIDIA GPU of capability 8.9 or more, such as an L40 or H100, but a layer is "
            f"on {target}. If the model moves to one later, pass device='cuda'"
        )


def outcomes_of(plans: Mapping[nn.Module, Record], heads: Collection[nn.Module]) -> dict[nn.Module, Outcome]:
    """For each linear layer. With adapters it is the outer one."""
    inner = {part for each in plans if is_lora(each) for part in each.modules() if part is not each}
    layers = [each for each in plans if each not in inner and _is_candidate(each)]
    named: list[object] = [*heads, *layers[-1:], *map(_head_of, plans)]
    kept = {part for each in named if isinstance(each, nn.Module) for part in each.modules()}
    return {each: _HEAD if each in kept else _by_size(each) for each in layers}


def _head_of(model: Any) -> object:
    """As transformers names it."""
    with suppress(AttributeError, NotImplementedError):
        return model.get_output_embeddings()
    return None


def _is_candidate(layer: Any) -> bool:
    base = layer.base_layer if is_lora(layer) else layer
    return is_linear(base) or is_4bit(base)


def _by_size(layer: Any) -> Outcome:
    sizes = layer.in_features, layer.out_features
    if prod(sizes) < LEAST_RATIO * sum(sizes) or not prod(sizes):
        return Outcome(KIND, False, "it is too small to gain")
    if any(size % fp8.MULTIPLE for size in sizes):
        return Outcome(KIND, False, f"its sizes are not multiples of {fp8.MULTIPLE}")
    return ENTRY
