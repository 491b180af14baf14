"""`cap * tanh(x / cap)`, as a SYCL kernel for Intel GPUs."""

import torch

from ._ops import add_op_namespace_prefix
from ._sycl import kernels

__all__ = ["softcap"]

KERNELS = {torch.float32: kernels["softcap_fp32"], torch.float16: kernels["softcap_fp16"]}
WARPS = 8


@torch.library.custom_op(add_op_namespace_prefix("softcap"), mutates_args=(), device_types="xpu")
def softcap(x: torch.Tensor, cap: float) -> torch.Tensor:
    if x.dtype not in KERNELS:
        raise TypeError(f"x must be float32 or float16; got {x.dtype}")
    kernel, x = KERNELS[x.dtype], x.contiguous()
    out, work_items = torch.empty_like(x), WARPS * kernel.sub_group_size()
    kernel.launch(-(-x.numel() // work_items), x, out, x.numel(), cap, warps=WARPS)
    return out


def _keep(ctx, inputs, output):
    ctx.save_for_backward(inputs[0])
    ctx.cap = inputs[1]


def _gradient(ctx, grad):
    return grad / torch.cosh(ctx.saved_tensors[0].float() / ctx.cap).square(), None


softcap.register_fake(lambda x, cap: x.new_empty(x.shape))
softcap.register_autograd(_gradient, setup_context=_keep)
