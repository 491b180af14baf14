"""The causal convolutions, gated delta rules and Mamba 2 scans of transformers' hybrid models."""

from .recognition import HOOKS, why_not_confirmed
from .stand_ins import CONV, LINEAR_ATTENTION
