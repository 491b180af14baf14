"""The steps of one call of `generate`: which the model runs itself, and which are replayed."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._compat import generation
from ...recognize.formulas import Refusal
from . import host
from .cache import Earlier, length_of
from .forms import POSITIONS, Form, form_of
from .kept import Kept, Known, reason_of
from .runner import Runner, Step

WORTH_A_TRACE = 16  # Steps, in one call or several.
WORTH_A_TRACE_ON_HOST = 64


class Decoder:
    def __init__(self, model: Any, kept: Kept, steps: int, *, has_callbacks: bool) -> None:
        self._has_callbacks, self._lead = has_callbacks, 0
        self._storages: list[Any] = []  # A callback or another thread may take the weights from the model.
        self._model, self._kept, self._steps = model, kept, steps  # At most so many are left.
        self._known, self._taken, self._learns = Known(), 0, False
        self._runner: Runner | None = None
        self.refusal: str | None = None
        self.has_replayed = False

    @property
    def is_running(self) -> bool:
        return self._runner is not None

    @property
    def position(self) -> int:
        """The next step's highest."""
        return self._runner.cache.length + self._lead if self._runner else 0

    @property
    def moving_inputs(self) -> list[Any]:
        return self._runner.moving_inputs if self._runner else []

    @property
    def room(self) -> int:
        """The steps until the cache must grow."""
        return self._runner.cache.capacity - self._runner.cache.length if self._runner else 0

    def stops_for_a_change(self) -> bool:
        """Whether the user's code has changed the model since the latest step."""
        if not (self._runner and self._has_callbacks) or self._kept.still_holds(self._model, self._known):
            return False
        self.refusal = "the model was changed during the call"
        self.close(is_returned=True)
        return True

    def step(self, inputs: Mapping[str, Any], launched: Any) -> Any:
        """The model's outputs, which `launch` or `advance` may have given already."""
        self._taken, self._steps = self._taken + 1, self._steps - 1
        if self._taken == 1:
            self._attempt(self._start, inputs)
        if (outputs := launched or self.launch(inputs)) is not None and self._runner is not None:
            self._runner.cache.length += 1
            self.has_replayed = True
            return outputs
        # The first step has compiled the kernels, which runs foreign code.
        if not (self._learns and self._taken == 2 and (found := self._attempt(form_of, inputs))):
            return self._model(**inputs)
        trace = partial(self._trace, found[0], inputs, Earlier.of(found[1], found[0].recurrences.states))
        outputs = self._kept.learn(self._model, found[0], self._known, inputs, trace)
        self.refusal = self._known.refusal
        return outputs

    def launch(self, inputs: Mapping[str, Any]) -> Any:
        """None if the model must run this step. The outputs may be left unused."""
        return self._runner and self._attempt(self._runner.launch, self._model, inputs)

    def advance(self, tokens: Tensor | None) -> Any:
        return self._runner and self._attempt(self._runner.advance, tokens)

    def close(self, *, is_returned: bool) -> None:
        if (runner := self._runner) is not None:
            self._runner = None
            runner.close(gives_back=is_returned or generation.was_passed_in(runner.cache.source))
            self._kept.put_back(self._known, runner)

    def _attempt(self, action: Callable[..., Any], *args: Any) -> Any:
        try:
            return action(*args)
        except (Refusal, torch.OutOfMemoryError) as error:
            self.refusal = reason_of(error)
        self.close(is_returned=True)
        return None

    def _start(self, inputs: Mapping[str, Any]) -> None:
        form, cache = form_of(inputs)
        if self._has_callbacks and generation.was_passed_in(cache):
            raise Refusal("a callback of your own could read the cache that you passed in")
        if isinstance(positions := inputs.get(POSITIONS), Tensor):
            self._lead = max(int(positions.max()) - length_of(cache), 0)
        self._known = known = self._kept.look_up(self._model, form)
        if known.traced is None:
            known.wanted += self._steps + 1
            worth = WORTH_A_TRACE_ON_HOST if host.replays_on(form.device) else WORTH_A_TRACE
            self.refusal, self._learns = known.refusal, known.wanted >= worth * known.patience
        else:
            self._storages = known.traced.storages()
            self._runner = runner = self._kept.take(known) or Runner(known.traced)
            runner.open(cache, self._steps + 1)

    def _trace(self, form: Form, inputs: Mapping[str, Any], earlier: Earlier, outputs: Any) -> Step:
        runner = Runner(step := Step(form, outputs))
        runner.confirm(self._model, inputs, outputs, earlier, self._steps)
        self._runner, self._storages = runner, step.storages()
        return step
