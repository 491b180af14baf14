"""Compiling every Triton kernel, as planned, for chips that are not present."""

from .results import FAILED, NOT_CHECKED, PASSED, Checked, Kernel, Target
from .run import check
