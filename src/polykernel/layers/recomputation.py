"""Making the recomputation of a non-reentrant checkpoint take the same branches as its forward.

Both passes must save the same tensors, though a hook, a mode or a setting may be in force in only one. So
each answer that depends on such state is recorded in forward, and given again in the recomputation.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from .._compat.autograd import saved_tensors_hooks
from .._compat.checkpoint import wrap_recomputation
from ..runtime import backends

# By subject and question, each with the backend that was forced then.
_Answers = dict[tuple[int, str], list[tuple[Any, str | None]]]

PASS = "_polykernel_pass"  # An attribute of the hook that packs a pass's saved tensors: its `settle`.


class Unasked(NamedTuple):
    """Stands for the answer `ask(*args)`, which a recomputation does not need."""

    ask: Callable[..., Any]
    args: tuple[Any, ...]


def _asked(answer: Any) -> Any:
    return answer.ask(*answer.args) if type(answer) is Unasked else answer


def start_recording(pack: Any) -> Callable[[tuple[int, str], Any], Any] | None:
    """None unless `pack` is the hook of a checkpoint's forward."""
    answers: _Answers = defaultdict(list)
    if not wrap_recomputation(pack, partial(_recompute, answers)):
        return None

    def settle(key: tuple[int, str], answer: Any) -> Any:
        answer = _asked(answer)
        answers[key].append((answer, backends.forced))
        return answer

    setattr(pack, PASS, settle)
    return settle


def _recompute(answers: _Answers, function: Callable[..., None], /, *args: Any) -> None:
    remaining = {key: iter(given) for key, given in answers.items()}
    set_aside: list[str | None] = []

    def settle(key: tuple[int, str], answer: Any) -> Any:
        if key not in remaining or (recorded := next(remaining[key], None)) is None:
            return _asked(answer)
        if recorded[1] != backends.forced:  # The reference saves other tensors than a kernel does.
            set_aside.append(backends.forced)
            backends.forced = recorded[1]
        return recorded[0]

    setattr(saved_tensors_hooks(True)[0], PASS, settle)
    try:
        function(*args)
    finally:
        if set_aside:
            backends.forced = set_aside[0]
