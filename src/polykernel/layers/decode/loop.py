"""transformers' own sampling loop, as a copy that finds stand-ins for the model and the stop check."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._compat import generation
from ...runtime import KERNEL_DTYPES
from ..attention.masks import CURRENT
from ..decorators import with_globals
from . import cuda, host
from .callbacks import is_stock
from .decoder import Decoder
from .forms import MASK, POSITIONS, TOKENS, position_limit
from .kept import Kept
from .prompt import read_prompt
from .sampler import Options, Sampler, options_of

MAKE_INPUTS = "prepare_inputs_for_generation", generation.UPDATE
_STOCK = TOKENS, POSITIONS, MASK


def run_loop(
    loop: Any, model: Any, kept: Kept, decoder: Decoder, input_ids: Tensor, given: Mapping[str, Any]
) -> Any:
    stand_in = _Model(model, kept, decoder, _may_look_ahead(model, given["generation_config"]))
    lists = given["logits_processor"], given["stopping_criteria"]
    is_on_host = host.replays_on(model.device)  # It has no kernel that samples.
    options = None if is_on_host else options_of(*lists, given["generation_config"], input_ids)
    checks = (_HostStopChecks if is_on_host else _StopChecks)(
        stand_in, criteria := _Criteria(lists[1]), given.get("streamer"), options
    )
    copy = with_globals(loop, dict.fromkeys(generation.STOP_CHECKS, checks))
    return copy(stand_in, input_ids, **{**given, "stopping_criteria": criteria})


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
        self._is_stock = all(is_stock(getattr(model, name)) for name in MAKE_INPUTS)
        self._kept = kept
        self._arguments: dict[str, Any] = {}  # For the next inputs.
        self._catch_up: Any = None
        self._skipped = 0  # Updates of the arguments.
        self._inputs: Any = None  # Of the step that has been launched ahead.
        self._outputs: Any = None

    def __getattr__(self, name: str) -> Any:
        own = {generation.UPDATE: self._update, generation.PREFILL: self._read_prompt}
        return own[name] if name in own else getattr(self._model, name)

    def _read_prompt(self, *args: Any, **kwargs: Any) -> Any:
        before, CURRENT.is_prompt = CURRENT.is_prompt, True
        try:
            method = getattr(self._model, generation.PREFILL)
            if not is_stock(method) or host.replays_on(self._model.device):
                return method(*args, **kwargs)
            return method.__func__(_Reader(self._model, self._kept), *args, **kwargs)
        finally:
            CURRENT.is_prompt = before

    def _update(self, outputs: Any, kwargs: dict[str, Any], **options: Any) -> Any:
        update = partial(getattr(self._model, generation.UPDATE), outputs, kwargs, **options)
        if self._is_stock and self._decoder.is_running:  # It updates in place, and can catch up in one call.
            self._catch_up, self._skipped = update, self._skipped + 1
            return kwargs
        self._arguments.update(kwargs := update())
        return kwargs

    def prepare_inputs_for_generation(self, input_ids: Tensor, **arguments: Any) -> Any:
        self._drop_if_changed()
        if self._inputs is None:
            self._arguments = arguments
            self._prepare(input_ids)
        inputs, self._inputs = self._inputs, None
        return inputs

    def _drop_if_changed(self) -> None:
        if self._decoder.stops_for_a_change():
            self._inputs = self._outputs = None

    def _prepare(self, input_ids: Tensor) -> None:
        if self._skipped:
            self._arguments.update(self._catch_up(num_new_tokens=self._skipped))
            self._skipped = 0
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

    def run_on(
        self, options: Options, input_ids: Tensor, unfinished: Tensor, max_length: int, streamer: Any
    ) -> bool:
        """Take steps without the loop for as long as they need nothing of it. True if all rows have ended.

        The loop's own `input_ids` and `unfinished` change in place, so that it can go on from there.
        """
        decoder, left = self._decoder, max_length - input_ids.shape[1]
        if not (self._is_stock and self._catch_up and self._outputs is not None and options.still_hold()):
            return False
        logits, inputs = self._outputs.logits[:, -1], decoder.moving_inputs
        if (
            inputs[0].dtype != torch.int64
            or logits.dtype not in KERNEL_DTYPES
            or logits.device != input_ids.device
        ):
            return False
        sampler = Sampler(options, input_ids, unfinished, logits, inputs, min(left, decoder.room))
        is_watched, has_ended = streamer is not None or options.ends is not None, False
        try:
            while not has_ended:
                self._drop_if_changed()
                if self._outputs is None or not options.still_hold():
                    break
                decoder.step({}, self._outputs)
                self._inputs = self._outputs = None
                sampler.launch()
                self._skipped, left = self._skipped + 1, left - 1
                wait = cuda.waiting_for(logits.device) if is_watched else None
                if left and self._may_look_ahead(decoder.position):
                    self._outputs = decoder.advance(None)
                if wait:
                    wait()
                    tokens, goes_on = sampler.latest()
                    has_ended = not any(goes_on.tolist())
                    if streamer is not None:
                        streamer.put(tokens.clone())
            input_ids.data = torch.cat((input_ids, sampler.tokens()), 1)
        finally:
            cuda.waiting_for(logits.device)()  # The allocator does not know that the device uses the log.
        return has_ended or not left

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

    def __init__(self, model: _Model, criteria: _Criteria, streamer: Any, options: Options | None) -> None:
        self._model, self._criteria, self._streamer, self._options = model, criteria, streamer, options

    def is_supported(self, *_: Any, **__: Any) -> bool:
        return False

    def __call__(self, *_: Any) -> Any:
        check = partial(self._check)
        vars(check)["finish"] = lambda: 0  # No step is to be undone.
        return check

    def _check(self, unfinished: Tensor, tokens: Tensor, length: int) -> bool:
        news = unfinished[None] if self._streamer is None else torch.stack((unfinished, tokens))
        news, wait = cuda.to_host(news)
        input_ids: Any = self._criteria.input_ids
        if length < self._criteria.max_length:
            self._model.look_ahead(input_ids)
        wait()
        if self._streamer is not None:
            self._streamer.put(news[1].clone())
        if (has_ended := not any(news[0].tolist())) or self._options is None:
            return has_ended
        return self._model.run_on(
            self._options, input_ids, unfinished, self._criteria.max_length, self._streamer
        )


class _HostStopChecks(_StopChecks):
    """A step holds up the host, so it comes after the streamer and only if a row goes on."""

    def _check(self, unfinished: Tensor, tokens: Tensor, length: int) -> bool:
        if self._streamer is not None:
            self._streamer.put(tokens.cpu())
        input_ids: Any = self._criteria.input_ids
        if (goes_on := any(unfinished.tolist())) and length < self._criteria.max_length:
            self._model.look_ahead(input_ids)
        return not goes_on
