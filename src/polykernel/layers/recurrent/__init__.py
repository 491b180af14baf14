"""The causal convolutions, gated delta rules and Mamba 2 scans of transformers' hybrid models."""

from .documents import is_packed
from .recognition import HOOKS, has_other_recurrences, why_not_confirmed
from .stand_ins import CONV, LINEAR_ATTENTION
