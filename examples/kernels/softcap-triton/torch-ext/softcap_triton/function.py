import torch
from torch import Tensor

from ._ops import add_op_namespace_prefix


@torch.library.custom_op(add_op_namespace_prefix("softcap"), mutates_args=())
def softcap(x: Tensor, cap: float) -> Tensor:
    x = x.contiguous()
    if x.is_cpu:
        return (cap * torch.tanh(x.float() / cap)).to(x.dtype)
    from .kernel import launch  # A machine with no GPU may have no Triton.

    with torch.accelerator.device_index(x.device.index):
        return launch(x, cap)


softcap.register_fake(lambda x, cap: x.new_empty(x.shape))


def _save(ctx, inputs, output):
    x, ctx.cap = inputs
    ctx.save_for_backward(x)


def _backward(ctx, grad):
    (x,) = ctx.saved_tensors
    return grad / torch.cosh(x.float() / ctx.cap).square(), None


softcap.register_autograd(_backward, setup_context=_save)
