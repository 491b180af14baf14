"""Matching a layer to one call of torch's group norm."""

from collections.abc import Callable
from itertools import product
from typing import Any

import torch
from torch import nn

from .attributes import Reader, Reads
from .conditions import DTYPES
from .formulas import GroupNorm, Refusal
from .probe import INPUT, own_tensors
from .tracer import Node, Tracer

_OTHER = "it does more than call group_norm"


def match_group_norm(
    module: nn.Module, forward: Callable[..., Any], width: int | None, reads: Reads
) -> GroupNorm:
    # With no weight, only the number of groups limits the channels.
    channels = width or getattr(module, "num_channels", None) or 2 * getattr(module, "num_groups", 32)
    names = [name for name, tensor in own_tensors(module).items() if tensor.shape == (width,)]
    found = set()
    for dtype, training in product(DTYPES, (False, True)):
        tracer = Tracer({"group_norm"}, (dtype,), None)
        x = tracer.add_input(INPUT, torch.ones(2, channels, 2, dtype=dtype))
        tensors = {name: tracer.add_input(name, torch.ones(channels, dtype=dtype)) for name in names}
        reader = Reader(module, reads, tensors, {("training",): training})
        with tracer:
            result = forward(reader.stand_in(), x)
        call = tracer.node_of(result)
        if tracer.calls != [call] or call.operation != "group_norm" or tracer.read_sizes:
            raise Refusal(_OTHER)
        found.add(_formula(*call.args, **call.kwargs))
    if len(found) > 1:
        raise Refusal("what it computes depends on the mode or the dtype")
    return found.pop()


def _formula(
    input: Node, num_groups: int, weight: Node | None = None, bias: Node | None = None, eps: float = 1e-5
) -> GroupNorm:
    if input.args != (INPUT,) or not eps >= 0:
        raise Refusal(_OTHER)
    weight_name, bias_name = (each.args[0] if each else None for each in (weight, bias))
    return GroupNorm(groups=num_groups, weight=weight_name, bias=bias_name, eps=eps)
