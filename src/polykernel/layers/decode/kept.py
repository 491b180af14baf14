"""What a model keeps from one `generate` to the next, and whether that still holds for it."""

import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any
from weakref import ref

import torch
from torch import nn

from ..._compat import generation, subclasses
from ..._compat.modes import has_function_modes, intercepted
from ..._compat.modules import GRADIENT_HOOKS, is_compiled, is_watched
from ...recognize.formulas import Refusal
from ..record import Record, record_of, uncounted
from ..stack.purity import Trace
from ..stack.snapshot import Names, State, clear_lists, process_settings
from .forms import Form

KIND = "decoding"
NO_MEMORY = "the device's memory was too full"
_BACK_OFF, _MOST_VERSIONS, _MOST_FORMS, _MOST_RUNNERS = 16, 3, 16, 6
# `generate`'s own, or swapped by PEFT and TRL in each call.
_UNREAD = {*GRADIENT_HOOKS, "generation_config", "prepare_inputs_for_generation"}
_UNREAD |= {*generation.OWN_ATTRIBUTES}


@dataclass(eq=False)
class Known:
    """About one form of call: what was traced, or else why not and when to try again."""

    traced: Any = None
    names: Names | None = None
    state: State | None = None
    refusal: str | None = None
    wanted: int = 0
    patience: int = 1


@dataclass(eq=False)
class _Version:
    """The model with one set of attributes, hooks and weights' addresses."""

    state: State
    settings: object
    forms: dict[Form, Known] = field(default_factory=dict)


class Kept:
    def __init__(self, model: nn.Module) -> None:
        self.versions, self._lock = (versions := list[_Version]()), threading.Lock()
        self.copies: Any = None  # Of its modules, for torch.compile.
        self._uncaptured: State | None = None
        self._unknown: dict[Form, Known] = {}  # They count the calls for which no version has anything.
        self._idle = idle = list[tuple[Known, Any]]()
        self._witnesses = [ref(model, partial(clear_lists, versions, idle))]

    @classmethod
    def of(cls, model: nn.Module, record: Record) -> "Kept":
        return record.resources.get(KIND) or record.resources.setdefault(KIND, cls(model))  # type: ignore[no-any-return]

    def look_up(self, model: nn.Module, form: Form) -> Known:
        """Raises Refusal."""
        if intercepted() or has_function_modes() or is_watched(nn.Module) or subclasses.MISSING:
            raise Refusal("a mode or a global hook was in force")
        version = self._version_of(model, form) if any(form in each.forms for each in self.versions) else None
        known = version.forms.get(form) if version else None
        if known and (
            not known.names
            or (all(each is not None for each in known.traced.storages()) and known.names.hold())
        ):
            return known
        with self._lock:
            self._unknown = _with(self._unknown, form, known := self._unknown.get(form) or Known())
        return known

    def learn(
        self,
        model: nn.Module,
        form: Form,
        known: Known,
        inputs: Mapping[str, Any],
        trace: Callable[[Any], Any],
    ) -> Any:
        """The model's own call, followed to see whose Python runs. Then `trace` gets its outputs."""
        if sys.getprofile():
            known.refusal = "a profiler was running"
            return model(**inputs)
        version = self._version_of(model, form) or _Version(state_of(model), process_settings(form.device))
        if version.state.refusal:
            known.refusal, known.wanted, known.patience = version.state.refusal, 0, known.patience * _BACK_OFF
            return model(**inputs)
        python = Trace(trusts_our_reads=True)
        if any(map(is_compiled, model.modules())):
            outputs, python.refusal = model(**inputs), "a part of it is compiled"
        else:
            with python.following():
                outputs = model(**inputs)
        known.state = version.state
        known.refusal, known.wanted, known.patience = None, 0, known.patience * _BACK_OFF
        try:
            if python.refusal or not version.state.holds(model):
                raise Refusal(python.refusal or "its step changes its attributes")
            with uncounted([record for module in model.modules() if (record := record_of(module))]):
                known.traced, known.names = trace(outputs), Names(python.functions, model.modules())
        except (Refusal, torch.OutOfMemoryError) as error:
            known.refusal = reason_of(error)
        with self._lock:
            self._unknown.pop(form, None)
            # The graphs and caches go when the weights leave the device, as in `model.cpu()`.
            self._witnesses[1:] = [
                ref(weight, partial(clear_lists, self._idle)) for weight in _first_storage(model)
            ]
            version.forms = _with(version.forms, form, known)
            self.versions[:] = [*(each for each in self.versions if each is not version), version][
                -_MOST_VERSIONS:
            ]
        return outputs

    def still_holds(self, model: nn.Module, known: Known) -> bool:
        """Within a call."""
        with self._lock:
            is_same = known.state is not None and known.state.holds(model)
        return is_same and known.names is not None and known.names.hold() and not is_watched(nn.Module)

    def leave_to_compiler(self, model: nn.Module) -> None:
        """Calls with a static cache, for as long as the model stays as it is."""
        self._uncaptured = state_of(model)

    def is_left_to_compiler(self, model: nn.Module) -> bool:
        with self._lock:
            return self._uncaptured is not None and self._uncaptured.holds(model)

    def take(self, known: Known) -> Any:
        """A runner, which serves one thread at a time; or None."""
        with self._lock:
            place = next((place for place, (owner, _) in enumerate(self._idle) if owner is known), None)
            return None if place is None else self._idle.pop(place)[1]

    def put_back(self, known: Known, runner: Any) -> None:
        with self._lock:
            self._idle[:] = [*self._idle, (known, runner)][-_MOST_RUNNERS:]

    def _version_of(self, model: nn.Module, form: Form) -> _Version | None:
        with self._lock:
            settings = process_settings(form.device)
            alike = [each for each in self.versions if each.settings == settings]
            found = next((each for each in alike if each.state.is_untouched()), None)
            if found is None and alike:
                now = state_of(model)
                found = next((each for each in alike if each.state.adopt(now)), None)
            return found


def state_of(model: nn.Module) -> State:
    return State(model, _UNREAD)


def _first_storage(model: nn.Module) -> list[Any]:
    with subclasses.without_subclass_hooks():
        return [each.untyped_storage() for each in islice(model.parameters(), 1)]


def reason_of(error: BaseException) -> str:
    return str(error) if isinstance(error, Refusal) else NO_MEMORY


def _with(forms: dict[Form, Known], form: Form, known: Known) -> dict[Form, Known]:
    return dict([*(forms | {form: known}).items()][-_MOST_FORMS:])
