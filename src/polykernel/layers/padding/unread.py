"""A caller's word that it reads no output at a masked position, unless that or the next has a label."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple


class Unread(NamedTuple):
    labels: tuple[Any, ...]
    owners: Sequence[Any]  # Models whose entries count the calls of their decoders.


class _Current(threading.local):
    unread: Unread | None = None


PROMISED = _Current()


@contextmanager
def pads_unread(*labels: Any, owners: Sequence[Any] = ()) -> Iterator[None]:
    given = tuple(each for each in labels if each is not None)
    before, PROMISED.unread = PROMISED.unread, Unread(given, owners)
    try:
        yield
    finally:
        PROMISED.unread = before
