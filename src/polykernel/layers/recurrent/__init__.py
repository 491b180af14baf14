"""The causal convolutions, gated delta rules and Mamba 2 scans of transformers' hybrid models."""

from .documents import CURRENT, KEYWORD
from .masks import Decoder, batch_behind, is_recurrent_mask_function, recurrent_mask_function_for
from .mixers import Unseparated
from .recognition import (
    HOOKS,
    calls_a_recurrence,
    has_only_our_recurrences,
    has_other_recurrences,
    is_other_recurrence,
    why_not_confirmed,
)
from .stand_ins import CONV, LINEAR_ATTENTION
from .survey import has_attention
