"""Confirming by numbers that a stand-in of ours computes what a trainer's own function does."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._compat.subclasses import isolated, tree_leaves
from ...runtime import use_backend

ROWS, LENGTH, WIDTH, CLASSES = 2, 5, 8, 24
_TOLERANCE = 1e-4


class Numbers:
    """A small random case, the same for both functions."""

    def __init__(self) -> None:
        self._generator = torch.Generator("cpu").manual_seed(0)
        self.leaves: list[Tensor] = []

    def constant(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")

    def variable(self, *shape: int) -> Tensor:
        self.leaves.append(self.constant(*shape).requires_grad_())
        return self.leaves[-1]

    def labels(self) -> Tensor:
        labels = torch.randint(CLASSES, (ROWS, LENGTH), generator=self._generator, device="cpu")
        return labels.masked_fill(self.constant(ROWS, LENGTH) > 0.5, -100)


def why_not_alike(trial: Callable[[Any, Numbers], Any], ours: Any, theirs: Any) -> str | None:
    """`trial` calls either function. Its results and their gradients must agree."""
    try:
        with isolated(), torch.enable_grad(), torch.device("cpu"), use_backend("reference"):
            actual, expected = (_outcome(trial, each) for each in (ours, theirs))
            is_alike = len(actual) == len(expected) and all(map(_is_close, actual, expected))
    except Exception as error:  # Whatever another release of the library raises.
        return f"a trial of its loss raised {type(error).__name__}"
    return None if is_alike else "a trial of its loss gave other numbers than ours"


def _outcome(trial: Callable[[Any, Numbers], Any], function: Any) -> Sequence[Any]:
    results = tree_leaves(trial(function, numbers := Numbers()))
    variables = [each for each in results if isinstance(each, Tensor) and each.requires_grad]
    total: Any = sum((each * numbers.constant(*each.shape)).sum() for each in variables)
    return *results, *torch.autograd.grad([total], numbers.leaves)


def _is_close(ours: Any, theirs: Any) -> bool:
    if not (isinstance(ours, Tensor) and isinstance(theirs, Tensor)):
        return type(ours) is type(theirs) and bool(ours == theirs)
    is_alike = (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    return is_alike and bool((ours.double() - theirs.double()).norm() <= _TOLERANCE * theirs.double().norm())
