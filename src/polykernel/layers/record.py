"""What `kernelize` leaves on a module. It travels with the module, so copies and parts report correctly."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from ..recognize import Formula
from .calls import CLOCK
from .forwards import Recipe
from .mapping import Request
from .rewrite import Wrapper
from .stored import Stored

ATTRIBUTE = "_polykernel"


@dataclass(frozen=True)
class Outcome:
    """One decision about a module."""

    kind: str
    replaced: bool
    reason: str = ""
    built_in: bool = True
    by_a_call: bool = False  # Not by `kernelize`, so a model that has just been loaded lacks it.


@dataclass
class Record(Stored):
    outcomes: list[Outcome]
    notes: list[tuple[str, str]]  # Remarks for the entries of submodules, by attribute name.
    formula: Formula | None = None  # Set where a built-in layer runs.
    recipe: Recipe | None = None
    function: Callable[..., Any] | None = None  # Made from the recipe.
    request: Request | None = None
    had_kernels: bool = False  # When it was pickled.
    # By the kind of entry: how often the kernel ran, how often it fell back and why, and why it just did.
    calls: dict[str, int] = field(init=False, default_factory=lambda: defaultdict(int))
    fallbacks: dict[str, dict[str, int]] = field(init=False, default_factory=dict)
    latest_fallbacks: dict[str, str] = field(init=False, default_factory=dict)
    since: int = field(init=False, default_factory=CLOCK)
    # Whether the pads may be dropped, by the model's settings and the form of a call.
    proofs: dict[Any, Any] = field(init=False, default_factory=dict)
    # The values of `training` under which a program has read the logits of a call that dropped them.
    logits_read_in: set[bool] = field(init=False, default_factory=set)
    # What told of PEFT's changes, when the model was last searched for new LoRA layers.
    adopted: list[int] = field(init=False, default_factory=list)
    # Pinned memory and CUDA graphs, which go with the record and are not copied.
    resources: dict[Any, Any] = field(init=False, default_factory=dict)

    @property
    def has_kernels(self) -> bool:
        return any(outcome.replaced and not outcome.by_a_call for outcome in self.outcomes)

    def add(self, outcome: Outcome) -> None:
        if outcome not in self.outcomes:
            self.outcomes.append(outcome)

    def wrap(self, wrapper: Wrapper) -> None:
        recipe = self.recipe if isinstance(self.recipe, tuple) else ()
        self.recipe = recipe if wrapper in recipe else (*recipe, wrapper)

    def count_fallback(self, kind: str, reason: str) -> None:
        reasons = self.fallbacks.setdefault(kind, {})
        reasons[reason] = reasons.get(reason, 0) + 1

    def total(self, kind: str) -> int:
        return self.calls.get(kind, 0) + sum(self.fallbacks.get(kind, {}).values())

    def __deepcopy__(self, memo: dict[int, Any]) -> "Record":
        return replace(self, formula=copy.deepcopy(self.formula, memo))

    def __getstate__(self) -> tuple[Any, ...]:
        return self.request, self.has_kernels

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        Record.__init__(self, [], [], request=state[0], had_kernels=state[1])


def record_of(module: nn.Module) -> Record | None:
    return vars(module).get(ATTRIBUTE)


def counters_of(records: Sequence[Record]) -> list[dict[str, int]]:
    return [each for record in records for each in (record.calls, *record.fallbacks.values())]


@contextmanager
def uncounted(records: Sequence[Record]) -> Iterator[None]:
    """For calls that the program did not ask for."""
    counters = counters_of(records)
    counts, kinds = [*map(dict, counters)], [{*each.fallbacks} for each in records]
    try:
        yield
    finally:
        for counter, before in zip(counters, counts, strict=True):
            counter.clear()
            counter.update(before)
        for record, known in zip(records, kinds, strict=True):
            record.fallbacks = {kind: each for kind, each in record.fallbacks.items() if kind in known}
