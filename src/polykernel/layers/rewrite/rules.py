"""The list of fusions."""

from typing import Any

from ..recurrent import CONV, LINEAR_ATTENTION
from .activation import ACTIVATION_RULES
from .attention import AttentionCall, MaskFunction
from .gated import GatedMul
from .group_norm import GroupNormSilu
from .head import Head, LossFunction
from .joined_rope import JoinedRope
from .lone_linear import LoneLinear
from .modulation import GatedAdd, Modulation
from .norm_call import NormCall
from .normed_rope import NormedRope
from .qkv import Qkv
from .recurrence import RecurrenceCall
from .residual import ResidualAdd, ResidualFork
from .rope import RopeCall, WrittenOutRope
from .shared import SharedInput
from .widened_norm import WidenedNorm

# An earlier rule has the first claim to a node.
RULES: list[Any] = [Head, GatedMul, RopeCall, Modulation, ResidualAdd, NormedRope]
RULES += ResidualFork, SharedInput, Qkv, GatedAdd, GroupNormSilu, WidenedNorm
RULES += JoinedRope, WrittenOutRope
RULES += AttentionCall, MaskFunction, LossFunction, RecurrenceCall, NormCall
RULES += *ACTIVATION_RULES, LoneLinear
MAPPED_RULES: dict[str, type] = {"gated_mlp": GatedMul, "rope": RopeCall, "loss": Head}
MAPPED_RULES |= {"attention": AttentionCall, "padding": MaskFunction, "modulation": Modulation}
MAPPED_RULES |= dict.fromkeys((CONV, LINEAR_ATTENTION), RecurrenceCall)
