"""Matching a trace to an elementwise activation."""

from dataclasses import replace

import torch
from torch import nn

from ..ops.activation import reference
from .algebra import symbol
from .conditions import DTYPES
from .formulas import ANY_RANK, Activation, Refusal
from .meanings import gelu, silu
from .probe import INPUT, Probe, Trace

_X = symbol(INPUT)
_OPERATORS = {
    silu(_X).key(): "silu",
    gelu(_X).key(): "gelu",
    gelu(_X, "tanh").key(): "gelu_tanh",
    (_X * (_X * 1.702).through("sigmoid")).key(): "gelu_quick",
    (_X.through("relu") ** 2).key(): "relu_squared",
}


def match_activation(probe: Probe, trace: Trace) -> Activation:
    if trace.key not in _OPERATORS:
        raise Refusal("it uses relu" if trace.single_call() == "relu" else "it matches no known formula")
    operator = _OPERATORS[trace.key]
    function = getattr(reference, operator)
    for dtype in DTYPES:
        probe.require_same(trace.key, (dtype, dtype))
    if probe.highest_rank != ANY_RANK:
        raise Refusal("what it computes depends on the input's shape")
    dtypes = tuple(t for t in DTYPES if probe.distances((t, t), [lambda x, _: function(x)])[0] <= 1)
    if torch.float32 not in dtypes:
        raise Refusal(f"its values or gradients differ from {operator}'s")
    return Activation(
        operator=operator,
        dtypes=dtypes,
        single_call=trace.single_call(),
        widens=trace.widens,
        follows_strides=trace.follows_strides(),
    )


def match_method(module: nn.Module, name: str) -> Activation:
    """What `module.<name>(x)` computes. The facts are the module's."""
    probe = Probe(module, lambda self, x: getattr(self, name)(x), width=None)
    return replace(match_activation(probe, probe.trace()), **probe.reads.facts(module))
