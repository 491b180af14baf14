"""Which of transformers' functions we stand in for. A name only says what to try: the numbers decide."""

import inspect
import re
import sys
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compat import subclasses
from ...ops._plans import mapped, tensors_in
from ...runtime import use_backend
from . import stand_ins
from .stand_ins import CONV, LINEAR_ATTENTION

Calls = Iterator[tuple[tuple[Any, ...], dict[str, Any]]]
Draw = Callable[..., Tensor]
_RECURRENT = re.compile("conv1d|scan|state_update|delta_rule|kda|kimi_delta")
_ROUND_HOOKS = "causal_conv1d_forward", "mamba2_scan_forward"
_WHOLE_MIXER = "mamba2_split_conv1d_scan_combined"  # It does nothing without mamba_ssm.
_TOKENS, _TOLERANCE = 70, 1e-3  # More than a chunk.


def _convolutions(draw: Draw) -> Calls:
    yield (draw(2, 6, _TOKENS), draw(6, 4), draw(6)), {"activation": "silu"}
    yield (9 * draw(1, 6, 2), draw(6, 3)), {}


def _convolution_steps(draw: Draw) -> Calls:
    yield (draw(2, 6, 1), draw(2, 6, 4), draw(6, 4), draw(6)), {"activation": "silu"}
    yield (9 * draw(1, 6, 1), draw(1, 6, 2), draw(6, 3)), {}


def _delta_rules(draw: Draw, tokens: int = _TOKENS) -> Calls:
    for normalizes in (True, False):
        q, k, v = draw(2, tokens, 3, 4) / 3, draw(2, tokens, 3, 4) / 3, 9 * draw(2, tokens, 3, 5)
        gates = (
            -(2 * draw(2, tokens, 3) - 2).exp(),
            2 * draw(2, tokens, 3).sigmoid() if normalizes else draw(2, tokens, 3).sigmoid(),
        )
        state = draw(2, 3, 4, 5) if normalizes or tokens == 1 else None
        yield (
            (q, k, v, *gates),
            {"initial_state": state, "output_final_state": normalizes, "use_qk_l2norm_in_kernel": normalizes},
        )


def _scans(draw: Draw) -> Calls:
    tensors = (
        draw(2, _TOKENS, 4, 5),
        draw(2, _TOKENS, 4),
        -draw(4).exp(),
        draw(2, _TOKENS, 2, 3),
        draw(2, _TOKENS, 2, 3),
    )
    options = {"D": draw(4), "dt_bias": draw(4), "initial_states": draw(2, 4, 5, 3), "dt_limit": (0.1, 2.0)}
    yield (*tensors, 16), options | {"dt_softplus": True, "return_final_states": True}
    yield (*tensors, 16), {}


def _scan_steps(draw: Draw) -> Calls:
    dt, A, D, bias = draw(2, 4, 1).expand(2, 4, 5), -draw(4, 1, 1).exp(), draw(4, 1), draw(4, 1)
    for options in ({"D": D.expand(4, 5), "dt_bias": bias.expand(4, 5), "dt_softplus": True}, {}):
        yield (draw(2, 4, 5, 3), draw(2, 4, 5), dt, A.expand(4, 5, 3), draw(2, 2, 3), draw(2, 2, 3)), options


class Hook(NamedTuple):
    kind: str
    stand_in: Callable[..., Any]
    calls: Callable[[Draw], Calls]


HOOKS = {
    "causal_conv1d_fn": Hook(CONV, stand_ins.convolve, _convolutions),
    "causal_conv1d_update": Hook(CONV, stand_ins.convolve_step, _convolution_steps),
    "torch_chunk_gated_delta_rule": Hook(LINEAR_ATTENTION, stand_ins.delta_rule, _delta_rules),
    "torch_recurrent_gated_delta_rule": Hook(
        LINEAR_ATTENTION, stand_ins.delta_step, lambda draw: _delta_rules(draw, 1)
    ),
    "mamba2_chunk_scan": Hook(LINEAR_ATTENTION, stand_ins.scan, _scans),
    "mamba2_selective_state_update": Hook(LINEAR_ATTENTION, stand_ins.scan_step, _scan_steps),
}


def has_other_recurrences(function: Any) -> bool:
    """Whether its model has any that we do not stand in for, and that might not keep documents apart."""
    names = inspect.unwrap(function).__globals__
    # torch.compile adds the modules that it has imported.
    return any(_is_others(name) for name, value in [*names.items()] if callable(value))


def has_only_our_recurrences(function: Any) -> bool:
    """A model that has none of the functions has written its recurrences out."""
    has_hooks = not HOOKS.keys().isdisjoint(inspect.unwrap(function).__globals__)
    return has_hooks and not has_other_recurrences(function)


def _is_others(name: str) -> bool:
    if name == _WHOLE_MIXER:
        return "mamba_ssm" in sys.modules
    return bool(_RECURRENT.search(name)) and name not in HOOKS and name not in _ROUND_HOOKS


def is_other_recurrence(function: Any) -> bool:
    return is_transformers(function) and _is_others(function.__name__)


def is_transformers(function: Any) -> bool:
    return inspect.isfunction(function) and (function.__module__ or "").startswith("transformers.models.")


def calls_a_recurrence(forward: Any) -> bool:
    """By name alone, in a model of transformers."""
    function = inspect.unwrap(forward)
    names = function.__code__.co_names if is_transformers(function) else ()
    return any(_RECURRENT.search(name) for name in names if name in function.__globals__)


def why_not_confirmed(function: Any, hook: Hook) -> str | None:
    """Of the plain PyTorch inside the function's decorators."""
    plain = inspect.unwrap(function)
    return _why_not_confirmed(plain, plain.__code__, hook)


@lru_cache(maxsize=256)
def _why_not_confirmed(function: Any, _code: object, hook: Hook) -> str | None:
    theirs, ours = (
        [(x.name, x.default) for x in inspect.signature(each).parameters.values() if x.kind != x.VAR_KEYWORD]
        for each in (function, hook.stand_in)
    )
    if theirs != ours[: len(theirs)] or not subclasses.CAN_ISOLATE:
        return f"{function.__name__} has other parameters than those that are known"
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32)

    def results(each: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        """With the arguments, as a step writes to one."""
        args = mapped(lambda x: x.clone() if x.is_contiguous() else x, Tensor, args)
        return [*tensors_in([each(*args, **kwargs), args])]

    with subclasses.isolated(), torch.device("cpu"), torch.no_grad(), use_backend("reference"):
        for call in hook.calls(draw):
            try:
                found, expected = (results(each, *call) for each in (hook.stand_in, function))
            except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
                return f"{function.__name__} raised {type(error).__name__} on a sample"
            if len(found) != len(expected) or not all(map(_is_close, found, expected)):
                return f"{function.__name__} gives other numbers"
    return None


def _is_close(ours: Tensor, theirs: Tensor) -> bool:
    is_alike = (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    return is_alike and bool((ours - theirs).norm() <= _TOLERANCE * theirs.norm())
