"""One call of `generate`: which of its steps the model runs itself, and what a model keeps between calls."""

import sys
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn

from ..._compat import generation, subclasses
from ..._compat.modes import has_function_modes, intercepted
from ..._compat.modules import GRADIENT_HOOKS, is_compiled, is_watched
from ...recognize.formulas import Refusal
from ..record import Record, record_of, uncounted
from ..stack.purity import Trace
from ..stack.snapshot import Names, State, process_settings
from .cache import sliding_states
from .forms import Form, form_of
from .runner import Runner, Step

KIND = "decoding"
WORTH_A_CAPTURE = 16  # Steps, in one call or several.
_BACK_OFF, _MOST_VERSIONS, _MOST_FORMS = 16, 3, 16
_NO_MEMORY = "the device's memory was too full"
# `generate`'s own, or swapped by PEFT and TRL in each call.
_UNREAD = {
    *GRADIENT_HOOKS,
    "generation_config",
    "prepare_inputs_for_generation",
    "_prepare_encoder_decoder_kwargs_for_generation",
}


@dataclass(eq=False)
class _Known:
    """About one form of call."""

    step: Step | None = None
    idle: list[Runner] = field(default_factory=list)  # Each serves one thread at a time.
    refusal: str | None = None
    wanted: int = 0
    needed: int = WORTH_A_CAPTURE


@dataclass(eq=False)
class _Version:
    """The model with one set of attributes, hooks and weights' addresses."""

    state: State
    settings: object
    forms: dict[Form, _Known] = field(default_factory=dict)


class _Kept:
    def __init__(self, model: nn.Module) -> None:
        self.versions, self.lock = (versions := list[_Version]()), threading.Lock()
        self.wanted = 0  # Steps since the latest attempt, of calls for which nothing was known.
        self._witness = ref(model, lambda _: versions.clear())  # A state holds the model's children.

    def version_of(self, model: nn.Module, settings: object) -> _Version | None:
        with self.lock:
            alike = [each for each in self.versions if each.settings == settings]
            found = next((each for each in alike if each.state.is_untouched()), None)
            if found is None and alike:
                now = State(model, _UNREAD)
                found = next((each for each in alike if each.state.adopt(now)), None)
            return found

    def add(self, version: _Version, form: Form, known: _Known) -> None:
        with self.lock:
            version.forms = dict([*version.forms.items(), (form, known)][-_MOST_FORMS:])
            self.versions[:] = [*(each for each in self.versions if each is not version), version][
                -_MOST_VERSIONS:
            ]

    def leave_only_the_cache_of(self, runner: Runner) -> None:
        with self.lock:
            for known in (known for version in self.versions for known in version.forms.values()):
                for other in known.idle:
                    if other is not runner:
                        other.release()


class Decoder:
    def __init__(self, model: Any, record: Record, steps: int) -> None:
        self._model, self._steps = model, steps  # At most so many are left.
        self._kept: _Kept = record.resources.get(KIND) or record.resources.setdefault(KIND, _Kept(model))
        self._known, self._taken, self._learns = _Known(), 0, False
        self._runner: Runner | None = None
        self.refusal: str | None = None
        self.has_replayed = False

    @property
    def is_running(self) -> bool:
        return self._runner is not None

    @property
    def length(self) -> int:
        return self._runner.cache.length if self._runner else 0

    def step(self, inputs: Mapping[str, Any], launched: Any) -> Any:
        """The model's outputs, which `launch` may have given already."""
        self._taken, self._steps = self._taken + 1, self._steps - 1
        if self._taken == 1:
            self._attempt(self._start, inputs)
        if (outputs := launched or self.launch(inputs)) is not None and self._runner is not None:
            self._runner.cache.length += 1
            self.has_replayed = True
            return outputs
        if self._learns and self._taken == 2:  # The first has compiled the kernels, which runs foreign code.
            return self._learn(inputs)
        return self._model(**inputs)

    def launch(self, inputs: Mapping[str, Any]) -> Any:
        """None if the model must run this step. It can be left unused."""
        return self._runner and self._attempt(self._runner.launch, self._model, inputs)

    def advance(self, tokens: Tensor) -> Any:
        return self._runner and self._attempt(self._runner.advance, tokens)

    def close(self, *, is_returned: bool) -> None:
        if (runner := self._runner) is None:
            return
        self._runner = None
        runner.close(gives_back=is_returned or generation.was_passed_in(runner.cache.source))
        self._kept.leave_only_the_cache_of(runner)
        with self._kept.lock:
            self._known.idle.append(runner)

    def _attempt(self, action: Any, *args: Any) -> Any:
        try:
            return action(*args)
        except Refusal as refusal:
            self.refusal = str(refusal)
        except torch.OutOfMemoryError:
            self.refusal = _NO_MEMORY
        self.close(is_returned=True)
        return None

    def _start(self, inputs: Mapping[str, Any]) -> None:
        if intercepted() or has_function_modes() or is_watched(nn.Module) or subclasses.MISSING:
            raise Refusal("a mode or a global hook was in force")
        (form, cache), kept = form_of(inputs), self._kept
        version = kept.version_of(self._model, process_settings(form.device))
        known = version.forms.get(form) if version else None
        if known is None or (known.step and not known.step.is_current()):
            kept.wanted += self._steps + 1
            self._learns = kept.wanted >= WORTH_A_CAPTURE
        elif known.step is None:
            self._known, self.refusal = known, known.refusal
            known.wanted += self._steps + 1
            self._learns = known.wanted >= known.needed
        else:
            with kept.lock:
                self._known, self._runner = known, known.idle.pop() if known.idle else Runner(known.step)
            self._runner.open(inputs, cache, self._steps + 1)

    def _learn(self, inputs: Mapping[str, Any]) -> Any:
        """The model's own step, followed to see whose Python runs, and then traced and confirmed."""
        model, trace = self._model, Trace(trusts_our_reads=True)
        if (found := self._attempt(form_of, inputs)) is None or sys.getprofile():
            self.refusal = self.refusal or "a profiler was running"
            return model(**inputs)
        (form, cache), known, self.refusal = found, self._known, None
        version = self._kept.version_of(model, settings := process_settings(form.device))
        version, before = version or _Version(State(model, _UNREAD), settings), sliding_states(cache)
        if any(map(is_compiled, model.modules())):
            outputs, trace.refusal = model(**inputs), "a part of it is compiled"
        else:
            with trace.following():
                outputs = model(**inputs)
        self.refusal = trace.refusal or (
            None if version.state.holds(model) else "its step changes its attributes"
        )
        if self.refusal is None:
            with uncounted([record for module in model.modules() if (record := record_of(module))]):
                step = Step(form, outputs, Names(trace.functions, model.modules()))
                runner = Runner(step)
                if self._attempt(runner.confirm, model, inputs, outputs, before, self._steps):
                    known.step, self._runner = step, runner
        known.refusal, known.wanted, known.needed = self.refusal, 0, known.needed * _BACK_OFF
        self._kept.wanted = 0
        self._kept.add(version, form, known)
        return outputs
