"""Counting a call's labels before its layers are queued, so that the loss need not wait for them."""

import sys
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.compiler import is_compiling

from ..._compat.versions import version_of
from ...ops._context import may_wait
from ...ops.loss.loop import IGNORED, AsyncCount, at_most

# These only shift and flatten their labels.
_LOSSES, _HOME = ("ForCausalLMLoss", "ForMaskedLMLoss"), "transformers.loss.loss_utils"


class Counted(NamedTuple):
    labels: Tensor
    version: object
    labelled: AsyncCount


def count_labels(labels: object) -> Counted | None:
    if is_compiling() or type(labels) is not Tensor or labels.is_inference() or not may_wait(labels):
        return None
    return Counted(labels, version_of(labels), AsyncCount(labels != IGNORED))


def loss_function_for(function: Any, counted: Counted | None) -> Any:
    """What to call in place of a model's `loss_function`."""
    if counted is None or getattr(function, "__name__", None) not in _LOSSES:
        return function
    is_known = getattr(function, "__globals__", None) is getattr(sys.modules.get(_HOME), "__dict__", 0)
    return partial(_bounded, function, counted) if is_known else function


def _bounded(function: Any, counted: Counted, /, *args: Any, **kwargs: Any) -> Any:
    labels = args[1] if len(args) > 1 else kwargs.get("labels")
    has_others = len(args) > 4 or kwargs.get("shift_labels") is not None or "ignore_index" in kwargs
    if has_others or labels is not counted.labels or version_of(labels) != counted.version:
        return function(*args, **kwargs)
    with at_most(counted.labelled):
        return function(*args, **kwargs)
