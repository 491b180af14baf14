"""Activations, plain and gated.

A gated activation rounds where eager PyTorch does: activation in fp32, round, multiply, round.
`out=` takes a tensor to write into. As in PyTorch, it does not support autograd.
"""

from torch import Tensor

from .._context import widens_under_autocast
from . import operators
from .destination import write_into
from .layout import Formula
from .operators import of_one_tensor

_SILU = of_one_tensor("silu", Formula("silu"))
_GELU = of_one_tensor("gelu", Formula("gelu"))
_GELU_TANH = of_one_tensor("gelu_tanh", Formula("gelu_tanh"))
_GELU_NEW = of_one_tensor("gelu_new", Formula("gelu_tanh"))
_GELU_FAST = of_one_tensor("gelu_fast", Formula("gelu_tanh"))
_GELU_QUICK = of_one_tensor("gelu_quick", Formula("gelu_quick"))
_RELU_SQUARED = of_one_tensor("relu_squared", Formula("relu_squared"))
_SILU_AND_MUL = of_one_tensor("silu_and_mul", Formula("silu", packed=True))
_MUL_AND_SILU = of_one_tensor("mul_and_silu", Formula("silu", packed=True, gate_first=False))
_GELU_AND_MUL = of_one_tensor("gelu_and_mul", Formula("gelu", packed=True))
_MUL_AND_GELU = of_one_tensor("mul_and_gelu", Formula("gelu", packed=True, gate_first=False))
_GELU_TANH_AND_MUL = of_one_tensor("gelu_tanh_and_mul", Formula("gelu_tanh", packed=True))


def silu(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`x * sigmoid(x)`."""
    return _SILU(x) if out is None else write_into(_SILU, out, x)


def gelu(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """GELU with the error function."""
    return _GELU(x) if out is None else write_into(_GELU, out, x)


def gelu_tanh(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """GELU with the tanh approximation."""
    return _GELU_TANH(x) if out is None else write_into(_GELU_TANH, out, x)


def gelu_new(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """GPT-2's spelling of `gelu_tanh`. It uses `pow`, so under a GPU's autocast the result is fp32."""
    if out is not None:
        return write_into(_GELU_NEW, out, x)
    return _GELU_NEW(x.float() if widens_under_autocast(x) else x)


def gelu_fast(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`gelu_tanh` with its polynomial factored."""
    return _GELU_FAST(x) if out is None else write_into(_GELU_FAST, out, x)


def gelu_quick(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`x * sigmoid(1.702 * x)`."""
    return _GELU_QUICK(x) if out is None else write_into(_GELU_QUICK, out, x)


def relu_squared(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`relu(x) * relu(x)`."""
    return _RELU_SQUARED(x) if out is None else write_into(_RELU_SQUARED, out, x)


def silu_and_mul(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`silu(first) * second`, for the two halves of the last dimension.

    >>> import torch
    >>> silu_and_mul(torch.tensor([0.0, 20.0, 3.0, 2.0]))
    tensor([ 0., 40.])
    """
    return _SILU_AND_MUL(x) if out is None else write_into(_SILU_AND_MUL, out, x)


def mul_and_silu(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`first * silu(second)`, for the two halves of the last dimension."""
    return _MUL_AND_SILU(x) if out is None else write_into(_MUL_AND_SILU, out, x)


def gelu_and_mul(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`gelu(first) * second`, for the two halves of the last dimension."""
    return _GELU_AND_MUL(x) if out is None else write_into(_GELU_AND_MUL, out, x)


def mul_and_gelu(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`first * gelu(second)`, for the two halves of the last dimension."""
    return _MUL_AND_GELU(x) if out is None else write_into(_MUL_AND_GELU, out, x)


def gelu_tanh_and_mul(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`gelu_tanh(first) * second`, for the two halves of the last dimension."""
    return _GELU_TANH_AND_MUL(x) if out is None else write_into(_GELU_TANH_AND_MUL, out, x)


def fatrelu_and_mul(x: Tensor, threshold: float = 0.0, *, out: Tensor | None = None) -> Tensor:
    """`first * second` where `first > threshold`, else zero, for the two halves of the last dimension."""
    if out is None:
        return operators.fatrelu_and_mul(x, threshold)
    return write_into(operators.fatrelu_and_mul, out, x, threshold)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`. Backward recomputes the activation instead of storing it."""
    return operators.swiglu(gate, up)


def geglu(gate: Tensor, up: Tensor, approximate: str = "tanh") -> Tensor:
    """`gelu(gate) * up`. `approximate` is "tanh" or "none", as in `torch.nn.functional.gelu`."""
    return operators.geglu(gate, up, approximate)


def cat_activation(first: Tensor, x: Tensor, function: str = "gelu_tanh") -> Tensor:
    """`torch.cat((first, function(x)), dim=-1)`, with no tensor in between. `kernelize` uses it."""
    return operators.cat_activation(first, x, function)
