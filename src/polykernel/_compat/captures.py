"""Keeping other threads from waiting for the device while a CUDA graph is captured.

CUDA fails such a wait, and the capture with it, whatever its mode. So for that long, torch's private
functions that wait are replaced by ones that first wait for the capture.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from . import private

_WAITS = ("_cuda_synchronize", "_accelerator_synchronizeDevice") if torch.version.cuda else ()
_NAMES = [name for name in _WAITS if private(f"torch._C:{name}", None)]
_frames: Callable[[], dict[int, Any]] = private("sys:_current_frames", dict)
_CALLERS = {each.synchronize.__code__ for each in (torch.cuda, torch.accelerator)}
_LOCK = threading.RLock()
_PAUSE, _MOST_PAUSES = 0.001, 50


@contextmanager
def capturing() -> Iterator[None]:
    """For one thread at a time."""
    with _LOCK:
        theirs = {name: getattr(torch._C, name) for name in _NAMES}
        vars(torch._C).update({name: partial(_afterwards, each) for name, each in theirs.items()})
        try:
            # A thread may be between torch's function and the driver. One that has arrived does no harm.
            for _ in range(_MOST_PAUSES):
                if not any(frame.f_code in _CALLERS for frame in _frames().values()):
                    break
                time.sleep(_PAUSE)
            yield
        finally:
            vars(torch._C).update(theirs)


def _afterwards(wait: Callable[..., object], *args: object) -> object:
    with _LOCK:
        return wait(*args)
