"""transformers' own processors and criteria, where one operator does all that they would."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf
from operator import is_
from typing import Any

import torch
from torch import Tensor

from ..._compat import generation
from ...ops.sampling import State, sample_tokens
from . import cuda
from .callbacks import is_librarys

_FILTER = {"filter_value": -inf, "min_tokens_to_keep": 1}
_UNUSED = dict.fromkeys(("logits_indices", "cu_seq_lens_q"))
# In the operator's order: each class's options, and the values that any other attribute must have.
_PROCESSORS: dict[str, tuple[set[str], dict[str, Any]]] = {
    "RepetitionPenaltyLogitsProcessor": ({"penalty", "prompt_ignore_length"}, _UNUSED),
    "MinLengthLogitsProcessor": ({"min_length", "eos_token_id"}, {}),
    "MinNewTokensLengthLogitsProcessor": ({"prompt_length_to_skip", "min_new_tokens", "eos_token_id"}, {}),
    "TemperatureLogitsWarper": ({"temperature"}, {}),
    "TopKLogitsWarper": ({"top_k"}, _FILTER),
    "TopPLogitsWarper": ({"top_p"}, _FILTER),
    "MinPLogitsWarper": ({"min_p"}, _FILTER),
}
_CRITERIA: dict[str, tuple[set[str], dict[str, Any]]] = {
    "MaxLengthCriteria": ({"max_length", "max_position_embeddings"}, {}),
    "EosTokenCriteria": ({"eos_token_id"}, {}),
}


@dataclass(frozen=True)
class Options:
    still_hold: Callable[[], bool]
    """A streamer or another thread may change a processor or a criterion."""
    samples: bool
    ends: Tensor | None
    pad: Tensor | None
    least_length: int
    ignored: Tensor | int
    """In each row, the first tokens, which the penalty passes over."""
    penalty: float = 1.0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


def options_of(processors: Any, criteria: Any, config: Any, input_ids: Tensor) -> Options | None:
    """None if transformers' own code must choose the tokens."""
    device = input_ids.device
    wants_scores = config.return_dict_in_generate and (config.output_scores or config.output_logits)
    if wants_scores or not (_are_known(processors, _PROCESSORS) and _are_known(criteria, _CRITERIA)):
        return None
    if not config.do_sample and any(type(each).__name__.endswith("Warper") for each in processors):
        return None
    ends = next((each.eos_token_id for each in criteria if "eos_token_id" in vars(each)), None)
    if ends is not None and ends.device != device:  # Its criterion would move it, and so seem to change.
        return None
    pad, given = generation.pad_of(config), {name: x for each in processors for name, x in vars(each).items()}
    if ends is not None and (pad is None or pad.dim() or not ends.dtype == pad.dtype == torch.int64):
        return None
    banned = [each.eos_token_id.to(device) for each in processors if "eos_token_id" in vars(each)]
    if not all(each is ends or (ends is not None and each.equal(ends)) for each in banned):
        return None
    ignored = 0 if (ignored := given.get("prompt_ignore_length")) is None else ignored
    ignored = ignored.to(device)[:, None] if isinstance(ignored, Tensor) else ignored
    if (ignored.max() if isinstance(ignored, Tensor) else ignored) > input_ids.shape[1]:
        return None
    least = max(
        given.get("min_length", 0), given.get("prompt_length_to_skip", 0) + given.get("min_new_tokens", 0)
    )
    numbers = {
        name: given[name] for name in ("penalty", "temperature", "top_k", "top_p", "min_p") if name in given
    }
    pad = None if ends is None or pad is None else pad.to(device)
    return Options(
        _watching(processors, criteria), bool(config.do_sample), ends, pad, least, ignored, **numbers
    )


def _watching(*lists: Any) -> Callable[[], bool]:
    def read() -> list[Any]:
        return [x for given in lists for each in given for x in (each, *vars(each).values())]

    before = read()
    return lambda: len(now := read()) == len(before) and all(map(is_, now, before))


def _are_known(given: Any, known: dict[str, tuple[set[str], dict[str, Any]]]) -> bool:
    names = [type(each).__name__ for each in given]
    if names != [name for name in known if name in names] or not all(
        is_librarys(type(x).__call__) for x in (given, *given)
    ):
        return False
    for each, (options, fixed) in zip(given, (known[name] for name in names), strict=True):
        others = {name: x for name, x in vars(each).items() if name not in options}
        if not options <= vars(each).keys() or any(
            isinstance(x, Tensor) or fixed.get(name, ...) != x for name, x in others.items()
        ):
            return False
    return True


class Sampler:
    """For a run of steps. It writes the next step's inputs, and tells the host through a log."""

    def __init__(
        self,
        options: Options,
        input_ids: Tensor,
        unfinished: Tensor,
        logits: Tensor,
        inputs: Sequence[Any],
        steps: int,
    ) -> None:
        """The `inputs` are the step's tokens, its position and its position ids."""
        (rows, size), (tokens, *positions) = logits.shape, inputs
        self._options, self._logits, self._length, self._made = options, logits, input_ids.shape[1], 0
        self._noise = logits.new_empty(rows, size, dtype=torch.float32) if options.samples else None
        self._log, log = cuda.shared_with_host((steps, 2, rows), logits.device)
        seen = None
        if options.penalty != 1:
            is_counted = torch.arange(self._length, device=logits.device) >= options.ignored
            places = input_ids.where(is_counted, size).clamp(max=size)
            seen = (
                logits.new_zeros(rows, size + 1, dtype=torch.uint8)
                .scatter_(1, places, 1)[:, :size]
                .contiguous()
            )
        self._state = State(tokens.view(-1), unfinished, log, seen, *positions)
        self._top_k = options.top_k if options.top_k < size else 0
        self._filters = bool(self._top_k or options.top_p < 1 or options.min_p)

    def launch(self) -> None:
        """With the random numbers that `torch.multinomial` would take."""
        options, step = self._options, self._made
        noise = None if self._noise is None else self._noise.exponential_()
        bans_ends = int(self._length + step < options.least_length)
        numbers = (
            float(options.penalty),
            float(options.temperature),
            float(options.top_p),
            float(options.min_p),
        )
        tensors = self._logits, noise, self._state, options.ends, options.pad
        sample_tokens(*tensors, self._filters, step, bans_ends, self._top_k, *numbers)
        self._made += 1

    def latest(self) -> Tensor:
        """Its tokens and which rows go on, once the device has come that far."""
        return self._log[self._made - 1]

    def tokens(self) -> Tensor:
        """On the device, after any launch."""
        return self._state.log[: self._made, 0].T
