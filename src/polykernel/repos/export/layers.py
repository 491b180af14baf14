"""The exported layers: those of `kernels-community/activation`, and transformers' RMS norms.

Each `forward` is bound to the module that it replaces, and reads that module's attributes.
"""

from typing import Any

from torch import Tensor, nn

from ... import ops

__all__ = [
    "FastGELU",
    "FatreluAndMul",
    "Gelu",
    "GeluAndMul",
    "GeluTanh",
    "GeluTanhAndMul",
    "MulAndSilu",
    "NewGELU",
    "QuickGELU",
    "RMSNorm",
    "RMSNormZeroCentered",
    "Silu",
    "SiluAndMul",
]


class _Layer(nn.Module):
    can_torch_compile = True
    has_backward = True


class RMSNorm(_Layer):
    """For the modules that transformers marks as "RMSNorm"."""

    weight: Tensor
    variance_epsilon: float

    def forward(self, hidden_states: Tensor) -> Tensor:
        return ops.rms_norm(hidden_states, self.weight, self.variance_epsilon)


class RMSNormZeroCentered(_Layer):
    """For those that it marks as "RMSNormZeroCentered", which scale by `1 + weight`."""

    weight: Tensor
    eps: float

    def forward(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight, self.eps, offset=1.0, casting="gemma")


class Silu(_Layer):
    def forward(self, x: Tensor) -> Tensor:
        return ops.silu(x)


class Gelu(_Layer):
    def forward(self, x: Tensor) -> Tensor:
        return ops.gelu(x)


class GeluTanh(_Layer):
    def forward(self, x: Tensor) -> Tensor:
        return ops.gelu_tanh(x)


class NewGELU(_Layer):
    def forward(self, x: Tensor) -> Tensor:
        return ops.gelu_new(x)


class FastGELU(_Layer):
    def forward(self, x: Tensor) -> Tensor:
        return ops.gelu_fast(x)


class QuickGELU(_Layer):
    def forward(self, x: Tensor) -> Tensor:
        return ops.gelu_quick(x)


class SiluAndMul(_Layer):
    def forward(self, x: Tensor) -> Tensor:
        return ops.silu_and_mul(x)


class MulAndSilu(_Layer):
    def forward(self, x: Tensor) -> Tensor:
        return ops.mul_and_silu(x)


class GeluAndMul(_Layer):
    def forward(self, x: Tensor) -> Tensor:
        return ops.gelu_and_mul(x)


class GeluTanhAndMul(_Layer):
    def forward(self, x: Tensor) -> Tensor:
        return ops.gelu_tanh_and_mul(x)


class _TakesThreshold(type):
    """A layer that replaces another may have no `__init__`, but this one is also made with an argument."""

    def __call__(cls, threshold: float = 0.0) -> Any:
        layer = super().__call__()
        layer.threshold = threshold
        return layer


class FatreluAndMul(_Layer, metaclass=_TakesThreshold):
    threshold: float

    def forward(self, x: Tensor) -> Tensor:
        return ops.fatrelu_and_mul(x, self.threshold)
