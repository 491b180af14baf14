"""The code outside polykernel that made the current call."""

import sys
import warnings
from types import FrameType

_PACKAGE = __name__.partition(".")[0]


def calling_frame() -> tuple[FrameType, int]:
    """With the number of frames between it and whoever asks."""
    frame, depth = sys._getframe(1), 0
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == _PACKAGE:
        frame, depth = frame.f_back, depth + 1
    return frame, depth


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=calling_frame()[1] + 1)
