"""`out=` for the activations of one tensor."""

import torch
from torch import Tensor

from ...runtime.program import signature
from .._checks import as_python, check_shape, check_tensor
from .._context import own_operator, runs_directly
from .._op import Operator
from .._plans import capture, new_cache, remember
from . import layout
from .operators import FORMULAS

_WRITERS = new_cache()


def write_into(operator: Operator[..., Tensor], out: Tensor, x: Tensor, *threshold: float) -> Tensor:
    args, formula = (x, *map(as_python, threshold)), FORMULAS[operator.name]
    operator.validate(*args)
    check_tensor("out", out, like=x)
    if out.dtype != x.dtype:
        raise TypeError(f"out must have x's dtype, {x.dtype}; got {out.dtype}")
    shape = (*x.shape[:-1], x.shape[-1] // 2) if formula.packed else x.shape
    check_shape("out", out, shape, "like the result")
    if torch.is_grad_enabled() and (x.requires_grad or out.requires_grad):
        raise ValueError("out= does not support autograd, but x or out requires a gradient")
    if not (runs_directly((x, out)) and _writable(out, x)) or own_operator(operator.name, args):
        return out.copy_(operator(*args))
    if (backend := operator.backend(*args)) == "reference":
        return out.copy_(operator(*args))
    formula = formula._replace(threshold=float(*map(as_python, threshold)))
    if (writer := _WRITERS.get(key := signature((formula, x, out), backend))) is None:
        writer, _ = capture(lambda x, out: layout.forward(formula, x, None, out), (x, out), backend)
        remember(_WRITERS, key, writer)
    torch.autograd.graph.increment_version(out)
    writer(x, out)
    return out


def _writable(out: Tensor, x: Tensor) -> bool:
    """Whether a kernel may write into `out`: it is contiguous, and is `x` itself or apart from it."""
    if not out.is_contiguous() or (out.is_inference() and not torch.is_inference_mode_enabled()):
        return False
    if out.data_ptr() == x.data_ptr() and out.shape == x.shape and x.is_contiguous():
        return True
    return _end(out) <= x.data_ptr() or _end(x) <= out.data_ptr()


def _end(tensor: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.element_size()
