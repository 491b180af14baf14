"""The linear layer inside PEFT's wrappers of a head, and what their adapters would do to its logits now."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..._compat.adapters import adapters_switched_on
from ..._compat.modules import bare_copy, children, has_hooks, own_parameters
from ..._compat.subclasses import isolated
from ...ops.lora import Adapter
from ...ops.loss.term import Term
from ...runtime.program import PLAIN_TENSORS
from ..linear.peft import is_lora, lora_parts

_SAVED = "peft.utils.other", "ModulesToSaveWrapper"
_TOKENS_WRAPPER = "peft.utils.other", "TrainableTokensWrapper"
_TOKENS = "peft.tuners.trainable_tokens.layer", "TrainableTokensLayer"
_INNER = {_SAVED: "original_module", _TOKENS_WRAPPER: "token_adapter", _TOKENS: "base_layer"}
_WATCHED = "PEFT's wrapper of the head had a hook, a patch or a forward of its own"
_UNUSUAL = "the head's trainable tokens were not distinct rows of plain tensors, switched on and off together"
_UNCONFIRMED = "PEFT's layer for trainable tokens did more than replace rows of the head's weight"
_UNMERGES = "the call first had to unmerge the head's trainable tokens"
_NESTED = "the head had one kind of adapter inside another"
_RANK_UNIT = 8  # GEMMs are slow on rows that are not a multiple of 16 bytes.
_CONFIRMED: dict[object, bool] = {}

MakeTerm = Callable[[Tensor, Tensor, Tensor | None], Term]
"""From the input, weight and bias of the layer. It may draw random numbers, as the head's call would."""


class Unwrapped(NamedTuple):
    layer: Any
    make_term: MakeTerm | None = None
    reason: str | None = None
    """Why the head has to be called."""


def innermost(head: Any) -> Any:
    """The layer that PEFT has wrapped, whatever the state of its adapters."""
    name = "base_layer" if is_lora(head) else _INNER.get(_name_of(head))
    return innermost(children(head)[name]) if name and name in children(head) else head


def unwrap(head: Any) -> Unwrapped:
    """The layer that a call of `head` would reach now. Anything but PEFT's wrappers stands for itself."""
    if is_lora(head):
        if isinstance(parts := lora_parts(head), str):
            return Unwrapped(head, reason=f"the head had LoRA, and {parts}")
        return _around(parts[0], partial(_low_rank, parts[1]) if parts[1] else None)
    if (name := _name_of(head)) not in _INNER:
        return Unwrapped(head)
    if has_hooks(head) or _is_patched(head):
        return Unwrapped(head, reason=_WATCHED)
    if name == _TOKENS:
        return _unwrap_tokens(head)
    active = [head.active_adapter] if isinstance(head.active_adapter, str) else head.active_adapter
    if name == _SAVED:
        is_on = active and not head.disable_adapters and all(each in head.modules_to_save for each in active)
        return unwrap(head.modules_to_save[active[0]] if is_on else head.original_module)
    inner = unwrap(head.token_adapter)
    # Releases differ in whether a wrapper with no adapter still calls that layer.
    return Unwrapped(head, reason=_UNUSUAL) if inner.make_term and not active else inner


def _name_of(layer: object) -> tuple[str, str]:
    return type(layer).__module__, type(layer).__name__


def _is_patched(wrapper: Any) -> bool:
    """Whether a method on the way of a call is not the one that its class was defined with."""
    cls = type(wrapper)
    owners = [each for each in cls.__mro__ if each.__module__ == cls.__module__]
    for name in [name for each in owners for name in vars(each) if "forward" in name or "_weights" in name]:
        home = getattr(getattr(cls, name), "__globals__", {}).get("__name__")
        if home != cls.__module__ or name in vars(wrapper):
            return True
    return False


def _around(base: Any, make_term: MakeTerm | None) -> Unwrapped:
    inner = unwrap(base)
    if make_term is None or inner.reason:
        return inner
    return Unwrapped(base, make_term) if inner.layer is base else Unwrapped(base, reason=_NESTED)


def _low_rank(adapters: Sequence[Adapter], x: Tensor, *_: object) -> Term:
    """All adapters side by side, with a bias as one more rank. The columns are a copy, and outlast a step."""
    rows, columns = [], []
    for down, up, bias, scale, dropout in adapters:
        x = x.to(down.dtype)
        narrow = functional.linear(functional.dropout(x, dropout) if dropout else x, down)
        rows.append(narrow * scale)
        columns.append(up.to(narrow.dtype))
        if bias is not None:
            rows.append(narrow.new_full((*x.shape[:-1], 1), scale))
            columns.append(bias.to(narrow.dtype)[:, None])
    if spare := -sum(each.shape[1] for each in columns) % _RANK_UNIT:
        for parts in (rows, columns):
            parts.append(parts[0].new_zeros(*parts[0].shape[:-1], spare))
    return Term(torch.cat(rows, -1), torch.cat(columns, -1))


def _unwrap_tokens(layer: Any) -> Unwrapped:
    base, deltas = layer.base_layer, layer.trainable_tokens_delta
    active = [] if layer.disable_adapters else [name for name in layer.active_adapters if name in deltas]
    if layer.merged and not active:
        return Unwrapped(layer, reason=_UNMERGES)
    if layer.merged or not active:
        return Unwrapped(base)
    weights, indices = [deltas[name] for name in active], [layer.token_indices[name] for name in active]
    classes, parameters = [int(index) for each in indices for index in each], own_parameters(base)
    if (
        "weight" not in parameters
        or any(type(weight) not in PLAIN_TENSORS for weight in weights)
        or [*map(len, weights)] != [*map(len, indices)]
        or not 0 < len(classes) == len({*classes})
        or not 0 <= min(classes) <= max(classes) < len(parameters["weight"])
    ):
        return Unwrapped(layer, reason=_UNUSUAL)
    if (key := (type(layer), has_bias := parameters.get("bias") is not None)) not in _CONFIRMED:
        _CONFIRMED[key] = _replaces_rows(layer, has_bias)
    if not _CONFIRMED[key]:
        return Unwrapped(layer, reason=_UNCONFIRMED)
    return Unwrapped(base, partial(_replaced, weights, classes))


def _replaced(
    weights: Sequence[Tensor], classes: list[int], x: Tensor, weight: Tensor, bias: Tensor | None
) -> Term:
    columns = torch.tensor(classes, device="cpu").to(x.device, non_blocking=True)
    rows = torch.cat([each.to(weight.device, weight.dtype) for each in weights])
    return Term(functional.linear(x, rows, None if bias is None else bias[columns]), columns)


def _replaces_rows(layer: Any, has_bias: bool) -> bool:
    """By numbers, on a small copy with two adapters. Some releases leave the bias out."""
    with isolated(), torch.no_grad():
        generator, small = torch.Generator("cpu").manual_seed(0), bare_copy(layer)

        def random(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu"))

        x, deltas = random(3, 4), {"a": random(2, 4), "b": random(1, 4)}
        small.base_layer = base = nn.Linear(4, 6, bias=has_bias, device="meta")
        base.weight, bias = random(6, 4), random(6) if has_bias else None
        base.register_parameter("bias", bias)
        small.trainable_tokens_delta = nn.ParameterDict(deltas)
        vars(small).update(adapters_switched_on([*deltas]), token_indices={"a": [4, 1], "b": [2]})
        term = _replaced([*deltas.values()], [4, 1, 2], x, base.weight, bias)
        expected = term.applied(functional.linear(x, base.weight, bias))
        try:
            return bool(torch.allclose(type(layer).forward(small, x), expected))
        except (AttributeError, KeyError, RuntimeError, TypeError):
            return False
