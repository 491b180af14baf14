"""Each contender's function for an operator of the catalogue."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ...ops.catalogue import Entry
from ..errors import MeasureError, require
from ..timing import CHUNKED, COMPILE, LIGER, OURS

# Liger's name for each operator that it has, and the arguments for which it has no default.
LIGER_FUNCTIONS: dict[str, tuple[str, dict[str, float]]] = {
    "swiglu": ("liger_swiglu", {}),
    "geglu": ("liger_geglu", {}),
    "rms_norm": ("liger_rms_norm", {"eps": 1e-6}),
    "add_rms_norm": ("liger_fused_add_rms_norm", {"eps": 1e-6}),
    "layer_norm": ("liger_layer_norm", {"eps": 1e-5}),
    "rope": ("liger_rope", {}),
    "cross_entropy": ("liger_cross_entropy", {}),
    "linear_cross_entropy": ("liger_fused_linear_cross_entropy", {}),
}
# Compiled, these references copy an expert's weight for each slot, or mask all pairs of tokens, which
# nobody would run.
UNFAIR_TO_COMPILE = ("grouped_matmul", "moe", "varlen_attention")


def implements(name: str, entry: Entry) -> bool:
    if name == CHUNKED:
        return entry.name == "linear_cross_entropy"
    if name == COMPILE:
        return entry.name not in UNFAIR_TO_COMPILE
    return name != LIGER or entry.name in LIGER_FUNCTIONS


def has_chunked_loss() -> bool:
    return hasattr(torch.nn, "LinearCrossEntropyOptions")


def implementation(name: str, entry: Entry) -> Callable[..., Any]:
    if name == COMPILE:
        # Without the reset, a function that reached the recompile limit would quietly run as eager.
        torch.compiler.reset()
        return torch.compile(entry.reference, dynamic=False, fullgraph=True)
    if name == CHUNKED:
        if not has_chunked_loss():
            raise MeasureError("torch has a chunked linear_cross_entropy from version 2.13")
        return partial(torch.nn.functional.linear_cross_entropy, options=torch.nn.LinearCrossEntropyOptions())
    if name == LIGER:
        functional = require("liger_kernel.transformers.functional", "liger-kernel", "this rival")
        function, options = LIGER_FUNCTIONS[entry.name]
        return partial(getattr(functional, function), **options)
    return entry.function if name == OURS else entry.reference
