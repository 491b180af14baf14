"""The activations in plain PyTorch, written as models write them. This is their definition."""

import math

import torch
from torch import Tensor
from torch.nn import functional


def silu(x: Tensor) -> Tensor:
    return functional.silu(x)


def gelu(x: Tensor) -> Tensor:
    return functional.gelu(x)


def gelu_tanh(x: Tensor) -> Tensor:
    return functional.gelu(x, approximate="tanh")


def gelu_new(x: Tensor) -> Tensor:
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


def gelu_fast(x: Tensor) -> Tensor:
    return 0.5 * x * (1.0 + torch.tanh(x * 0.7978845608 * (1.0 + 0.044715 * x * x)))


def gelu_quick(x: Tensor) -> Tensor:
    return x * torch.sigmoid(1.702 * x)


def relu_squared(x: Tensor) -> Tensor:
    positive = functional.relu(x)
    return positive * positive  # A GPU's autocast would widen `square`.


def cat_activation(first: Tensor, x: Tensor, function: str = "gelu_tanh") -> Tensor:
    return torch.cat((first, UNARY[function](x)), dim=-1)


UNARY = {each.__name__: each for each in (silu, gelu, gelu_tanh, gelu_quick, relu_squared)}


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate) * up


def geglu(gate: Tensor, up: Tensor, approximate: str = "tanh") -> Tensor:
    return functional.gelu(gate, approximate=approximate) * up


def silu_and_mul(x: Tensor) -> Tensor:
    return swiglu(*_halves(x))


def mul_and_silu(x: Tensor) -> Tensor:
    up, gate = _halves(x)
    return swiglu(gate, up)


def gelu_and_mul(x: Tensor) -> Tensor:
    return geglu(*_halves(x), approximate="none")


def mul_and_gelu(x: Tensor) -> Tensor:
    up, gate = _halves(x)
    return geglu(gate, up, approximate="none")


def gelu_tanh_and_mul(x: Tensor) -> Tensor:
    return geglu(*_halves(x), approximate="tanh")


def fatrelu_and_mul(x: Tensor, threshold: float = 0.0) -> Tensor:
    gate, up = _halves(x)
    return functional.threshold(gate, threshold, 0.0) * up


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    half = x.shape[-1] // 2
    first, second = x.split([half, half], dim=-1)
    return first, second
