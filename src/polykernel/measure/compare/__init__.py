"""Checking and timing a kernelized model against the untouched one."""

from .results import Check, Comparison, Job, Phase
from .run import RIVALS, compare
