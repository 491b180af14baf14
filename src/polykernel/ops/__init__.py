"""The operators, as differentiable functions of tensors on any device."""

from .activation import (
    fatrelu_and_mul,
    geglu,
    gelu,
    gelu_and_mul,
    gelu_fast,
    gelu_new,
    gelu_quick,
    gelu_tanh,
    gelu_tanh_and_mul,
    mul_and_gelu,
    mul_and_silu,
    relu_squared,
    silu,
    silu_and_mul,
    swiglu,
)
from .attention import varlen_attention
from .clamped import clamped_swiglu
from .conv import causal_conv1d, causal_conv1d_step
from .divergence import linear_divergence
from .grouped_norm import group_norm
from .loss import LossStats, cross_entropy, linear_cross_entropy, linear_log_probs
from .modulation import gated_add, gated_add_modulate, modulate
from .moe import Routing, grouped_matmul, moe, route
from .mx import mx_dequantize, mx_quantize
from .norm import add_rms_norm, layer_norm, rms_norm
from .rope import rope
from .scan import gated_delta_rule, gated_delta_step, ssd_scan, ssd_step

__all__ = [
    "LossStats",
    "Routing",
    "add_rms_norm",
    "causal_conv1d",
    "causal_conv1d_step",
    "clamped_swiglu",
    "cross_entropy",
    "fatrelu_and_mul",
    "gated_add",
    "gated_add_modulate",
    "gated_delta_rule",
    "gated_delta_step",
    "geglu",
    "gelu",
    "gelu_and_mul",
    "gelu_fast",
    "gelu_new",
    "gelu_quick",
    "gelu_tanh",
    "gelu_tanh_and_mul",
    "group_norm",
    "grouped_matmul",
    "layer_norm",
    "linear_cross_entropy",
    "linear_divergence",
    "linear_log_probs",
    "modulate",
    "moe",
    "mul_and_gelu",
    "mul_and_silu",
    "mx_dequantize",
    "mx_quantize",
    "relu_squared",
    "rms_norm",
    "rope",
    "route",
    "silu",
    "silu_and_mul",
    "ssd_scan",
    "ssd_step",
    "swiglu",
    "varlen_attention",
]
