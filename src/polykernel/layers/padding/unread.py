"""A caller's word that it reads no output at a masked position, unless that or the next has a label."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple


class Unread(NamedTuple):
    labels: tuple[Any, ...]
    # The modules whose outputs go straight to that caller, each with the model whose entry counts the call.
    # Any other's may go to code that reads the pads.
    called: Mapping[Any, Any]


class _Current(threading.local):
    unread: Unread | None = None


_PROMISED = _Current()


def promised_for(module: object) -> Unread | None:
    return unread if (unread := _PROMISED.unread) is not None and module in unread.called else None


@contextmanager
def pads_unread(called: Mapping[Any, Any], *labels: Any) -> Iterator[None]:
    given = tuple(each for each in labels if each is not None)
    before, _PROMISED.unread = _PROMISED.unread, Unread(given, called)
    try:
        yield
    finally:
        _PROMISED.unread = before
