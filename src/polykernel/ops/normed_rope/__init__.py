"""The RMS norm of each query and key head, and their rotation, in one pass. `kernelize` uses it."""

from torch import Tensor

from . import joined, operators
from .layout import Options


def rms_norm_rope(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    eps: float = 1e-6,
    offset: float = 0.0,
    casting: str = "llama",
    unsqueeze_dim: int = 1,
    interleaved: bool = False,
) -> tuple[Tensor, Tensor]:
    """`rope(rms_norm(q, q_weight), rms_norm(k, k_weight), cos, sin)`."""
    options = Options(eps, offset, casting, unsqueeze_dim, interleaved)
    return operators.rms_norm_rope(operators.Operands(q, k, q_weight, k_weight, cos, sin), options)


def joined_rms_norm_rope(
    x: Tensor,
    weight: Tensor,
    more: Tensor | None,
    more_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float = 1e-6,
    offset: float = 0.0,
    casting: str = "llama",
    unsqueeze_dim: int = 1,
    interleaved: bool = False,
    alternating: bool = False,
) -> Tensor:
    """`rope_one` of `rms_norm(x, weight)`, after whose tokens come those of `rms_norm(more, more_weight)`."""
    operands = joined.Operands(x, weight, more, more_weight, cos, sin)
    options = Options(eps, offset, casting, unsqueeze_dim, interleaved)
    return joined.joined_rms_norm_rope(operands, options, alternating)
