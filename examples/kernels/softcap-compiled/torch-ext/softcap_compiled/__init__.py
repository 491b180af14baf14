"""`cap * tanh(x / cap)`, as a compiled kernel: C++ for the CPU, and CUDA."""

import torch

from ._ops import add_op_namespace_prefix, ops

__all__ = ["softcap"]


def softcap(x: torch.Tensor, cap: float) -> torch.Tensor:
    return ops.softcap(x, cap)


def _keep(ctx, inputs, output):
    ctx.save_for_backward(inputs[0])
    ctx.cap = inputs[1]


def _gradient(ctx, grad):
    return grad / torch.cosh(ctx.saved_tensors[0].float() / ctx.cap).square(), None


# The first lets torch.compile trace the operator, and the second lets a model train through it.
torch.library.register_fake(add_op_namespace_prefix("softcap"), lambda x, cap: x.new_empty(x.shape))
torch.library.register_autograd(add_op_namespace_prefix("softcap"), _gradient, setup_context=_keep)
