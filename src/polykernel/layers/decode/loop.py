"""transformers' own `generate`, as a copy whose loop finds stand-ins for the model and the stop check."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..._compat import generation
from ...runtime import backends
from ..attention.masks import CURRENT
from ..decorators import redecorated, with_globals, wrapper_chain
from ..record import Outcome, Record, record_of
from . import cuda
from .callbacks import has_callbacks, is_librarys, is_stock
from .decoder import Decoder
from .forms import MASK, POSITIONS, TOKENS, position_limit
from .kept import KIND, Kept
from .prompt import read_prompt

_ENTRY = Outcome(KIND, True, "for greedy search and sampling in generate")
_OTHER_MODE = "it was beam search or assisted decoding"
_UNKNOWN = "this release of transformers, or this model, has a loop that is not known"
_IN_STEP = "its ranks must take their steps together"
_SHORT = "it was too short to be worth a capture"
_MAKE_INPUTS = "prepare_inputs_for_generation", generation.UPDATE
_STOCK = TOKENS, POSITIONS, MASK


def generate(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    theirs, record = type(model).generate, record_of(model)
    if not is_compiling() and record is not None and _is_wanted(model, record):
        try:
            inner = wrapper_chain(theirs)[-1]
        except LookupError:
            _count(record, _UNKNOWN)
        else:  # It takes its loop from the model's class, so no attribute of the instance could stand in.
            theirs = redecorated(
                theirs, with_globals(inner, {"getattr": partial(_look_up, type(model), record)})
            )
    return theirs(model, *args, **kwargs)


def _is_wanted(model: Any, record: Record) -> bool:
    if os.environ.get("POLYKERNEL_CUDA_GRAPHS") == "0" or backends.forced == "reference":
        return False
    is_mapped = record.request and any(map(record.request.why_not_built_in, ("attention", "linear")))
    return cuda.has_graphs(model.device) and not is_mapped


def _look_up(cls: type, record: Record, owner: object, name: str, *default: object) -> Any:
    found = getattr(owner, name, *default)
    if owner is not cls:
        return found
    if name == generation.LOOP and is_stock(found) and generation.is_known_loop(found):
        return wraps(found)(partial(_sample, found, record))
    _count(record, _UNKNOWN if name == generation.LOOP else _OTHER_MODE)
    return found


def _count(record: Record, reason: str | None) -> None:
    record.add(_ENTRY)
    if reason is None:
        record.calls[KIND] += 1
    else:
        reasons = record.fallbacks.setdefault(KIND, {})
        reasons[reason] = reasons.get(reason, 0) + 1


def _sample(loop: Any, record: Record, model: Any, input_ids: Tensor, /, **given: Any) -> Any:
    config, criteria = given["generation_config"], given["stopping_criteria"]
    is_known = criteria.max_length is not None and all(
        is_librarys(getattr(model, name)) for name in _MAKE_INPUTS
    )
    if given.get("synced_gpus") or not is_known:
        _count(record, _IN_STEP if is_known else _UNKNOWN)
        return loop(model, input_ids, **given)
    kept, steps = Kept.of(model, record), criteria.max_length - input_ids.shape[1] - 1
    callbacks = *given["logits_processor"], *criteria, given.get("streamer")
    decoder = Decoder(model, kept, steps, has_callbacks=has_callbacks(callbacks))
    stand_in = _Model(model, kept, decoder, _may_look_ahead(model, config))
    check = _StopChecks(stand_in, watched := _Criteria(criteria), given.get("streamer"))
    try:
        copy = with_globals(loop, dict.fromkeys(generation.STOP_CHECKS, check))
        return copy(stand_in, input_ids, **given | {"stopping_criteria": watched})
    finally:
        decoder.close(is_returned=config.return_dict_in_generate)
        _count(record, decoder.refusal or (None if decoder.has_replayed else _SHORT))


def _may_look_ahead(model: Any, config: Any) -> Callable[[int], bool]:
    """A step beyond the end must not index past a table of tokens or positions."""
    text, pad = model.config.get_text_config(decoder=True), config.pad_token_id
    limit = position_limit(model.config)
    has_token = not isinstance(pad, int) or 0 <= pad < getattr(text, "vocab_size", 0)
    return lambda length: has_token and length < limit


class _Reader:
    """The `self` of the prompt's pass."""

    def __init__(self, model: Any, kept: Kept) -> None:
        self._model, self._kept = model, kept

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, **inputs: Any) -> Any:
        return read_prompt(self._model, self._kept, inputs)


class _Model:
    """The loop's `self`. It launches the next step before the loop knows whether there is one.

    Where transformers' own methods make the inputs, it skips them and moves the positions on in place.
    """

    def __init__(
        self, model: Any, kept: Kept, decoder: Decoder, may_look_ahead: Callable[[int], bool]
    ) -> None:
        self._model, self._decoder, self._may_look_ahead = model, decoder, may_look_ahead
        self._is_stock = all(is_stock(getattr(model, name)) for name in _MAKE_INPUTS)
        self._kept = kept
        self._arguments: dict[str, Any] = {}  # For the next inputs.
        self._skipped: list[Callable[..., Any]] = []
        self._inputs: Any = None  # Of the step that has been launched ahead.
        self._outputs: Any = None

    def __getattr__(self, name: str) -> Any:
        own = {generation.UPDATE: self._update, generation.PREFILL: self._read_prompt}
        return own[name] if name in own else getattr(self._model, name)

    def _read_prompt(self, *args: Any, **kwargs: Any) -> Any:
        before, CURRENT.is_prompt = CURRENT.is_prompt, True
        try:
            method = getattr(self._model, generation.PREFILL)
            if not is_stock(method):
                return method(*args, **kwargs)
            return method.__func__(_Reader(self._model, self._kept), *args, **kwargs)
        finally:
            CURRENT.is_prompt = before

    def _update(self, outputs: Any, kwargs: dict[str, Any], **options: Any) -> Any:
        update = partial(getattr(self._model, generation.UPDATE), outputs, kwargs, **options)
        if self._is_stock and self._decoder.is_running:  # It updates in place, and can catch up in one call.
            self._skipped.append(update)
            return kwargs
        self._arguments.update(kwargs := update())
        return kwargs

    def prepare_inputs_for_generation(self, input_ids: Tensor, **arguments: Any) -> Any:
        if self._decoder.stops_for_a_change():
            self._inputs = self._outputs = None
        if self._inputs is None:
            self._arguments = arguments
            self._prepare(input_ids)
        inputs, self._inputs = self._inputs, None
        return inputs

    def _prepare(self, input_ids: Tensor) -> None:
        if self._skipped:
            self._arguments.update(self._skipped[-1](num_new_tokens=len(self._skipped)))
            self._skipped.clear()
        self._inputs = self._model.prepare_inputs_for_generation(input_ids, **self._arguments)
        self._is_stock &= all(name in _STOCK for name, x in self._inputs.items() if isinstance(x, Tensor))

    def look_ahead(self, input_ids: Tensor) -> None:
        if not (self._decoder.is_running and self._may_look_ahead(self._decoder.position)):
            return
        if self._is_stock and (outputs := self._decoder.advance(input_ids[:, -1])) is not None:
            self._inputs, self._outputs = {}, outputs
        else:
            self._prepare(input_ids)
            self._outputs = self._decoder.launch({**self._inputs, "return_dict": True})

    def __call__(self, **inputs: Any) -> Any:
        outputs, self._outputs = self._outputs, None
        return self._decoder.step(inputs, outputs)


class _Criteria(list[Any]):
    """It notes the sequences, which the stop check does not get."""

    def __init__(self, criteria: Any) -> None:
        super().__init__(criteria)
        self._criteria, self.max_length, self.input_ids = criteria, criteria.max_length, None

    def __call__(self, input_ids: Any, *args: Any, **kwargs: Any) -> Any:
        self.input_ids = input_ids
        return self._criteria(input_ids, *args, **kwargs)


class _StopChecks:
    """It stands for transformers' classes. The host learns of each token while the device makes the next."""

    def __init__(self, model: _Model, criteria: _Criteria, streamer: Any) -> None:
        self._model, self._criteria, self._streamer = model, criteria, streamer

    def is_supported(self, *_: Any, **__: Any) -> bool:
        return False

    def __call__(self, *_: Any) -> Any:
        check = partial(self._check)
        vars(check)["finish"] = lambda: 0  # No step is to be undone.
        return check

    def _check(self, unfinished: Tensor, tokens: Tensor, length: int) -> bool:
        news = unfinished[None] if self._streamer is None else torch.stack((unfinished, tokens))
        news, wait = cuda.to_host(news)
        if length < self._criteria.max_length:
            self._model.look_ahead(self._criteria.input_ids)  # type: ignore[arg-type]
        wait()
        if self._streamer is not None:
            self._streamer.put(news[1].clone())
        return not any(news[0].tolist())
