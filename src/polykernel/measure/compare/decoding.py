"""Timing greedy decoding. The contenders take turns token by token, each with its own cache."""

import inspect
import weakref
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..clocks import wall_seconds
from ..memory import peak_bytes
from ..turns import EAGER, OURS, Contest, Progress, now_and_then
from .contenders import Contender
from .models import weight_bytes
from .phase import results_of
from .results import Decoding

FEWEST_ROUNDS = 16
WARM_UP_TOKENS = 4  # Enough for a compiler to see that the cache's length varies.
CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")  # By model, and by version of transformers.


class Decoder:
    """Reads the prompt, which yields the first token, and then gives one more with each step."""

    def __init__(self, contender: Contender, prompt: Tensor) -> None:
        self.tokens: list[Tensor] = []
        self._model, self._input = contender.model, prompt
        self._arguments: dict[str, Any] = {"use_cache": True}
        if "logits_to_keep" in inspect.signature(self._model.forward).parameters:
            self._arguments["logits_to_keep"] = 1
        # The prompt is not timed, and so is not worth compiling for.
        with torch.compiler.set_stance("force_eager") if contender.compiled else nullcontext():
            self.step()
        for cache in self._arguments.values():
            if contender.compiled and hasattr(type(cache), "update"):
                # Traced, the cache's list of layers would give every layer a graph of its own.
                cache.update = torch.compiler.disable(partial(type(cache).update, weakref.proxy(cache)))

    def step(self) -> None:
        output = self._model(input_ids=self._input, **self._arguments)
        token = output.logits[:, -1:].argmax(-1)
        self.tokens.append(token)
        cache = {name: value for name, value in output.items() if name in CACHE_ARGUMENTS}
        self._arguments.update(cache)
        self._input = token if cache else torch.cat((self._input, token), dim=1)


def time_decoding(
    contenders: Mapping[str, Contender],
    failures: Mapping[str, str],
    prompt: Tensor,
    steps: int,
    seconds: float,
    progress: Progress,
) -> Decoding:
    """`failures` are those of the rivals that could not be set up."""
    decoders: dict[str, Decoder] = {}
    scouts: dict[str, Decoder] = {}

    def rehearse(contender: Contender) -> None:
        decoder = Decoder(contender, prompt)
        for _ in range(min(steps, WARM_UP_TOKENS)):
            decoder.step()

    def turn(name: str) -> float:
        with contenders[name].active():
            return wall_seconds(decoders[name].step, 1, prompt.device)

    contest, peaks = Contest(EAGER, OURS), {}
    with torch.no_grad():
        for name, contender in contenders.items():
            progress(f"decoding: {'compiling' if contender.compiled else f'warming up {name}'}")
            contender.model.eval()
            with contest.attempt(name), contender.active():
                rehearse(contender)
                peaks[name] = peak_bytes(partial(rehearse, contender), prompt.device)
                decoders[name], scouts[name] = Decoder(contender, prompt), Decoder(contender, prompt)
        announce = now_and_then(progress, "decoding: timing step {}")

        def begin_round(number: int) -> None:
            announce(number)
            # cuDNN takes 50 ms to plan attention for each new length and layout, which contenders may share.
            for name in (name for name in scouts if name not in contest.failures):
                with contest.attempt(name), contenders[name].active():
                    scouts[name].step()

        times = contest.alternate(
            {name: partial(turn, name) for name in decoders},
            fewest=FEWEST_ROUNDS,
            most=steps,
            seconds=seconds,
            on_round=begin_round,
        )
    results = results_of(times, peaks, tokens=1, weights=weight_bytes(contenders[EAGER].model))
    same = torch.cat(decoders[OURS].tokens) == torch.cat(decoders[EAGER].tokens)
    return Decoding(
        speedup=results[OURS].speedup,
        rounds=len(times[OURS]),
        results=results,
        failures={**failures, **contest.failures},
        prompt_length=prompt.shape[1],
        tokens=len(same),
        matching_tokens=int(same.cpu().cumprod(0).sum()),
        same_tokens=bool(same.all()),
    )
