"""Timing a training step, a forward pass, and greedy decoding, in which each contender has its own cache."""

import inspect
import math
import statistics
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..memory import peak_bytes
from ..timing import EAGER, OURS, Call, Progress, RoundRobin, silent, throttled, wall_seconds
from .batches import Batch
from .contenders import Contender
from .models import trainable, unwrapped, weight_bytes
from .results import Decoding, Phase, Result, Training

BATCH_ROUNDS, MIN_DECODING_ROUNDS = (6, 60), 16
WARM_UP_TOKENS = 4  # Enough for a compiler to see that the cache's length varies.
CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")  # By model, and by version of transformers.


class Decoder:
    """Reads the prompt, which yields the first token, and then gives one more with each step."""

    def __init__(self, contender: Contender, prompt: Tensor) -> None:
        self.tokens: list[Tensor] = []
        self._model, self._input = contender.model, prompt
        self._arguments: dict[str, Any] = {"use_cache": True}
        self._input_name, inner = "input_ids", unwrapped(self._model)
        if "logits_to_keep" in inspect.signature(inner.forward).parameters:
            self._arguments["logits_to_keep"] = 1
        if inner.config.is_encoder_decoder:
            start = getattr(inner.config, "decoder_start_token_id", None) or 0
            self._input_name, self._input = "decoder_input_ids", prompt.new_full((1, 1), start)
        # The prompt is not timed, and so is not worth compiling for.
        with torch.compiler.set_stance("force_eager") if contender.compiled else nullcontext():
            if inner.config.is_encoder_decoder:
                self._arguments["encoder_outputs"] = inner.get_encoder()(input_ids=prompt)
            self.step()
        for cache in self._arguments.values():
            if contender.compiled and hasattr(type(cache), "update"):
                # Traced, the cache's list of layers would give every layer a graph of its own.
                cache.update = torch.compiler.disable(partial(type(cache).update, weakref.proxy(cache)))

    def step(self) -> None:
        output = self._model(**{self._input_name: self._input}, **self._arguments)
        token = output.logits[:, -1:].argmax(-1)
        self.tokens.append(token)
        cache = {name: value for name, value in output.items() if name in CACHE_ARGUMENTS}
        self._arguments.update(cache)
        self._input = token if cache else torch.cat((self._input, token), dim=1)


@dataclass(frozen=True)
class Timer:
    """Times each phase for `seconds`. `failures` are those of the rivals that could not be set up."""

    contenders: Mapping[str, Contender]
    failures: Mapping[str, str]
    seconds: float
    progress: Progress = silent

    def training(self, batch: Batch, optimizer: bool = False) -> Training:
        parameters = trainable(self.contenders[EAGER].model)
        # A rate of zero takes the same work, and leaves the shared weights as they were checked.
        adamw = torch.optim.AdamW(parameters, lr=0.0, fused=True) if optimizer else None

        def step(contender: Contender) -> object:
            if adamw is None:
                return torch.autograd.grad(batch.loss(contender.model), parameters, allow_unused=True)
            try:
                batch.loss(contender.model).backward()
                torch.nn.utils.clip_grad_norm_(parameters, 1.0)
                return adamw.step()
            finally:
                adamw.zero_grad()

        moments = 2 * sum(parameter.nbytes for parameter in parameters) if optimizer else 0
        phase = self._time_batch("training", batch, step, moments)
        return Training(**vars(phase), batch=batch.tokens.shape[0], length=batch.tokens.shape[1])

    def forward(self, batch: Batch) -> Phase:
        with torch.no_grad():
            return self._time_batch("forward", batch, lambda contender: contender.model(**batch.inputs))

    def decoding(self, prompt: Tensor, steps: int) -> Decoding:
        decoders: dict[str, Decoder] = {}

        def warm_up(contender: Contender) -> None:
            decoder = Decoder(contender, prompt)
            for _ in range(min(steps, WARM_UP_TOKENS)):
                decoder.step()

        def start(name: str) -> Call:
            decoders[name] = Decoder(self.contenders[name], prompt)
            return decoders[name].step

        with torch.no_grad():
            phase = self._time("decoding", prompt.device, 1, warm_up, start, (MIN_DECODING_ROUNDS, steps))
        same = torch.cat(decoders[OURS].tokens) == torch.cat(decoders[EAGER].tokens)
        return Decoding(
            **vars(phase),
            prompt_length=prompt.shape[1],
            tokens=len(same),
            matching_tokens=int(same.cpu().cumprod(0).sum()),
            same_tokens=bool(same.all()),
        )

    def _time_batch(
        self, phase: str, batch: Batch, step: Callable[[Contender], object], state_bytes: int = 0
    ) -> Phase:
        def start(name: str) -> Call:
            return partial(step, self.contenders[name])

        return self._time(
            phase, batch.tokens.device, batch.real_tokens, step, start, BATCH_ROUNDS, state_bytes
        )

    def _time(
        self,
        phase: str,
        device: torch.device,
        tokens: int,
        warm_up: Callable[[Contender], object],
        start: Callable[[str], Call],
        round_limits: tuple[int, int],
        state_bytes: int = 0,
    ) -> Phase:
        """`start` gives a contender's step, each call of which takes so many `tokens`."""
        rounds, peaks, steps, untimed = RoundRobin(EAGER, OURS), {}, {}, {}
        for name, contender in self.contenders.items():
            self.progress(f"{phase}: {'compiling' if contender.compiled else f'warming up {name}'}")
            contender.model.train(phase == "training")
            with rounds.attempt(name), contender.active():
                warm_up(contender)
                peaks[name] = peak_bytes(partial(warm_up, contender), device)
                # cuDNN takes 50 ms to plan attention for each new length, so a second decoder goes ahead.
                if phase == "decoding":
                    untimed[name] = start(name)
                steps[name] = start(name)
        announce = throttled(self.progress, f"{phase}: timing step {{}}")

        def timed(name: str) -> float:
            with self.contenders[name].active():
                return wall_seconds(steps[name], 1, device)

        def begin_round(number: int) -> None:
            announce(number)
            for name in (name for name in untimed if name not in rounds.failures):
                with rounds.attempt(name), self.contenders[name].active():
                    untimed[name]()

        timers = {name: partial(timed, name) for name in steps}
        times = rounds.run(timers, *round_limits, self.seconds, begin_round)
        weights = weight_bytes(self.contenders[EAGER].model)
        results = results_of(times, peaks, tokens=tokens, weights=weights + state_bytes)
        return Phase(results[OURS].speedup, len(times[OURS]), results, {**self.failures, **rounds.failures})


def results_of(
    times: Mapping[str, Sequence[float]], peaks: Mapping[str, int | None], *, tokens: int, weights: int
) -> dict[str, Result]:
    """A step takes `tokens`, and `peaks` leaves out the bytes of the `weights`."""
    results = {}
    for name, taken in times.items():
        # The steps of one round are adjacent in time, so their ratio is free of the machine's drift.
        ratios = [eager / own for eager, own in zip(times[EAGER], taken, strict=True)]
        seconds, peak = statistics.median(taken), peaks[name]
        results[name] = Result(
            seconds=seconds,
            tokens_per_second=tokens / seconds,
            speedup=statistics.median(ratios),
            speedup_interval=median_interval(ratios),
            peak_bytes=None if peak is None else peak + weights,
        )
    return results


def median_interval(values: Sequence[float]) -> tuple[float, float]:
    """The sign test's 95% interval for the median. With five values or fewer, their range."""
    count, ordered = len(values), sorted(values)
    dropped, tail = 0, 1 + count
    while 40 * tail <= 2**count:
        dropped += 1
        tail += math.comb(count, dropped + 1)
    return ordered[dropped], ordered[-1 - dropped]
