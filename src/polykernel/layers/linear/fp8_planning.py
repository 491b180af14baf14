"""Which linear layers `kernelize(fp8=True)` multiplies in FP8."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from math import prod
from typing import Any

from torch import nn

from ..._compat.modules import is_linear, own_parameters
from ...ops import fp8
from ..device import Target
from ..record import Outcome, Record, record_of
from .bitsandbytes import is_4bit
from .fp8 import KIND
from .peft import is_lora

ENTRY = Outcome(KIND, True, "for eager bf16 calls with many tokens")
_HEAD = Outcome(KIND, False, "it is a head, or the last linear layer")
FIRST_CAPABILITY = 89
# Of weights to inputs and outputs together. Below it, casting a token takes as long as its GEMMs gain.
LEAST_RATIO = 800


def require_fp8(target: Target) -> None:
    if target.type == "cuda" and (target.capability or 0) >= FIRST_CAPABILITY:
        return
    found = "torch finds no GPU" if target == Target("cuda") else f"a layer is on {target}"
    remedy = ". If the model moves to one later, pass device='cuda'" if target.type in ("cpu", "meta") else ""
    raise ValueError(
        f"fp8=True needs an NVIDIA GPU of capability 8.9 or more, such as an L40 or H100, but {found}{remedy}"
    )


def outcomes_of(plans: Mapping[nn.Module, Record], heads: Collection[nn.Module]) -> dict[nn.Module, Outcome]:
    """For each linear layer. With adapters it is the base, which so keeps FP8 however they are run."""
    wrappers: list[Any] = [*filter(is_lora, plans)]
    adapters = {part for each in wrappers for part in {*each.modules()} - {*each.base_layer.modules()}}
    layers = [each for each in plans if each not in adapters and (is_linear(each) or is_4bit(each))]
    last = [each for each in layers[-1:] if not _was_pickled_in_fp8(each)]
    named: list[object] = [*heads, *last, *map(_head_of, plans), *_onto_vocabularies(layers, plans)]
    kept = {part for each in named if isinstance(each, nn.Module) for part in each.modules()}
    return {each: _HEAD if each in kept else _by_size(each) for each in layers}


def _head_of(model: Any) -> object:
    """As transformers names it."""
    with suppress(AttributeError, NotImplementedError):
        return model.get_output_embeddings()
    return None


def _onto_vocabularies(layers: Sequence[Any], modules: Collection[nn.Module]) -> list[nn.Module]:
    """Those that have an embedding's weight, or that alone have its shape."""
    embeddings = [each for each in modules if isinstance(each, nn.Embedding)]
    weights = {id(weight) for each in embeddings for weight in each.parameters()}
    counts = Counter((each.out_features, each.in_features) for each in layers)
    shapes = {shape for each in embeddings if counts[shape := (each.num_embeddings, each.embedding_dim)] == 1}
    return [
        each
        for each in layers
        if (each.out_features, each.in_features) in shapes
        or id(own_parameters(each).get("weight")) in weights
    ]


def _was_pickled_in_fp8(layer: nn.Module) -> bool:
    """A part of a model may have been saved alone. A plain layer has no other kernels."""
    return is_linear(layer) and (record := record_of(layer)) is not None and record.had_kernels


def _by_size(layer: Any) -> Outcome:
    sizes = layer.in_features, layer.out_features
    if prod(sizes) < LEAST_RATIO * sum(sizes) or not prod(sizes):
        return Outcome(KIND, False, "it is too small to gain")
    if any(size % fp8.MULTIPLE for size in sizes):
        return Outcome(KIND, False, f"its sizes are not multiples of {fp8.MULTIPLE}")
    return ENTRY
