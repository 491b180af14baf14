"""Checking and timing a kernelized model against the untouched one."""

from .results import Check, Comparison, Phase
from .run import RIVALS, compare
