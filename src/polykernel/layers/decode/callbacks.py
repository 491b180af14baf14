"""Whose code a call of `generate` runs. It goes by globals, since `functools.wraps` copies `__module__`."""

from collections.abc import Iterable
from typing import Any

from ..binding import GENERATION

_LIBRARIES = "transformers.", "peft.", "trl.", "torch."
_CALLS_THE_USERS = "PrefixConstrainedLogitsProcessor"


def is_librarys(method: Any) -> bool:
    return all(each.startswith(_LIBRARIES) for each in _homes(method))


def is_stock(method: Any) -> bool:
    """Whether it is that of transformers' `GenerationMixin`."""
    return is_librarys(method) and _homes(method)[-1] == GENERATION


def has_callbacks(given: Iterable[object]) -> bool:
    """Whether any of these processors, criteria, streamers or layers may run the user's code."""
    classes = (type(each) for each in given if each is not None)
    return any(
        not cls.__module__.startswith(_LIBRARIES) or cls.__name__ == _CALLS_THE_USERS for cls in classes
    )


def _homes(function: Any) -> list[str]:
    """Its Python module, and those of the functions that it wraps."""
    inner = _homes(function.__wrapped__) if hasattr(function, "__wrapped__") else []
    return [getattr(function, "__globals__", {}).get("__name__", ""), *inner]
