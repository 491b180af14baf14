"""A short prompt's pass as one graph. Filler after it, which no real token sees, rounds its length up."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...ops._context import autocast_dtype
from ...recognize.formulas import Refusal
from ..buckets import REPEATS
from . import cuda
from .cache import layers_of
from .confirming import require_close
from .forms import MASK, POSITIONS, TOKENS, Form, arguments_of, name_of_cache, position_limit
from .kept import Kept
from .program import Program, plainly
from .recurrences import is_recurrent
from .tracing import trace

_LAST = "logits_to_keep"
# Up to so many tokens in all rows, the host takes longer over a pass than an H100 does with Llama 8B.
_FEWEST_TOKENS, MOST_TOKENS = 64, 512


def read_prompt(model: Any, kept: Kept, inputs: Mapping[str, Any]) -> Any:
    """The model's outputs. It is traced once such prompts have come a few times."""
    try:
        form, rounded, key = _form_of(inputs, position_limit(model.config))
        known = kept.look_up(model, form)
        if (traced := known.traced) is not None:  # Read once, since another thread may be tracing it.
            runner = kept.take(known) or _Runner(traced, rounded)
            logits, *states = runner.run(rounded)
    except (Refusal, torch.OutOfMemoryError):
        return model(**inputs)
    if traced is None:
        known.wanted += 1
        if known.wanted < REPEATS * known.patience:
            return model(**inputs)
        empty = _copy_of(inputs[key], form.device)
        return kept.learn(
            model, form, known, inputs, partial(_Pass, model, form, rounded | {key: empty}, key)
        )
    length = inputs[TOKENS].shape[1]
    for index, (keys, values) in enumerate(zip(states[::2], states[1::2], strict=True)):
        inputs[key].update(keys[:, :, :length], values[:, :, :length], index)
    outputs = traced.output_type(logits=logits.clone(), **{traced.cache_key: inputs[key]})
    kept.put_back(known, runner)
    return outputs


def _form_of(inputs: Mapping[str, Any], limit: float) -> tuple[Form, dict[str, Any], str]:
    """With the inputs rounded up, and the name of their cache. Raises Refusal."""
    key, tokens = name_of_cache(inputs), inputs.get(TOKENS)
    tensors = {name: x for name, x in inputs.items() if isinstance(x, Tensor)}
    if (
        not key
        or type(tokens) is not Tensor
        or tokens.dim() != 2
        or tensors.keys() - {TOKENS, POSITIONS, MASK}
    ):
        raise Refusal("it has other inputs")
    (rows, length), cache = tokens.shape, inputs[key]
    # There is always filler, for the trace to try.
    size = max(1 << length.bit_length(), _FEWEST_TOKENS // rows)
    windows = [getattr(each, "sliding_window", None) or size + 1 for each in cache.layers]
    if (
        size > limit
        or rows * size > MOST_TOKENS
        or min(windows, default=0) <= size
        or any(map(is_recurrent, cache.layers))  # Filler would move their states.
        or any(layers_of(cache, tokens.device))
    ):
        raise Refusal("it is long, or follows other tokens")
    mask, is_usual = tensors.pop(MASK, None), type(inputs.get(_LAST)) is int and inputs[_LAST] == 1
    if (
        not is_usual
        or any(x.shape[1:] != (length,) for x in tensors.values())
        or not (mask is None or mask.all())
    ):
        raise Refusal("it has pads, or needs more logits")
    with plainly():
        places = torch.arange(size, device=tokens.device).clamp(max=length - 1)
        rounded = {name: x.index_select(1, places) for name, x in tensors.items()} | {
            _LAST: places[-1:].clone()
        }
    given = {name: x for name, x in inputs.items() if name != MASK} | rounded
    arguments = arguments_of(given, cache, tokens.device, 0)
    return (
        Form(
            (*arguments, ("layers", (*map(type, cache.layers),))), (), tokens.device, autocast_dtype(tokens)
        ),
        given,
        key,
    )


class _Pass:
    """Its program gives the logits, and then each layer's keys and values. Raises Refusal."""

    def __init__(self, model: Any, form: Form, inputs: Mapping[str, Any], key: str, outputs: Any) -> None:
        self.output_type, self.device = type(outputs), form.device
        self.cache_key = name_of_cache(outputs)
        if {*outputs} != {"logits", self.cache_key} or not all(
            layers_of(outputs[self.cache_key], form.device)
        ):
            raise Refusal("it gives more than logits, keys and values")

        kinds = [*map(type, inputs[key].layers)]

        def results(of: Any) -> list[Tensor]:
            if [*map(type, of[self.cache_key].layers)] != kinds:
                raise Refusal("it changes its cache's layers")
            return [of.logits, *(x for each in of[self.cache_key].layers for x in (each.keys, each.values))]

        def call() -> list[Tensor]:
            if (traced := model(**inputs))[self.cache_key] is not inputs[key]:
                raise Refusal("it makes a cache of its own")
            return results(traced)

        with plainly():
            self.program: Program = trace(call, _tensors_of(inputs))
        exact, runner, length = (
            results(outputs),
            _Runner(self, inputs),
            outputs[self.cache_key].get_seq_length(),
        )

        def real_parts(given: Mapping[str, Any]) -> list[Tensor]:
            logits, *states = runner.run(given)
            return [logits.clone(), *(each[:, :, :length].clone() for each in states)]

        found, tokens = real_parts(inputs), inputs[TOKENS].clone()
        tokens[:, length:] = tokens[:, length:] == 0
        if not all(map(torch.equal, found, real_parts({**inputs, TOKENS: tokens}))):
            raise Refusal("its tokens see those after them")
        for ours, theirs in zip(found, exact, strict=True):
            require_close(ours, theirs, is_half=form.autocast is not None or exact[1].element_size() < 4)

    def storages(self) -> list[Any]:
        return self.program.storages()


class _Runner:
    def __init__(self, traced: _Pass, inputs: Mapping[str, Any]) -> None:
        self._graph = cuda.Graph(traced.device)
        with plainly():
            self._inputs = {name: x.clone() for name, x in _tensors_of(inputs).items()}
            self._outputs = self._graph.capture(traced.program, self._inputs)

    def run(self, inputs: Mapping[str, Any]) -> list[Tensor]:
        for name, buffer in self._inputs.items():
            buffer.copy_(inputs[name])  # type: ignore[index]
        self._graph.replay()
        return self._outputs


def _copy_of(cache: Any, device: torch.device) -> Any:
    """A sliding layer's first write would move its window to the device, which no graph can do."""
    for layer in (cache := copy.deepcopy(cache)).layers:
        vars(layer).update({name: x.to(device) for name, x in vars(layer).items() if isinstance(x, Tensor)})
    return cache


def _tensors_of(inputs: Mapping[str, Any]) -> dict[object, Tensor]:
    return {name: x for name, x in inputs.items() if isinstance(x, Tensor)}
