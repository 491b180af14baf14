"""The `linear` of a head behind what FSDP, ZeRO, tensor parallelism or Accelerate put on it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._compat import parallel
from ..._compat.modules import forward_hooks, is_watched, own_parameters
from ...ops._context import autocast_dtype, runs_directly
from ...ops._shards import is_distributed, local
from ...ops.loss.sharded import splits_classes
from ...runtime import KERNEL_DTYPES


class LinearCall(NamedTuple):
    tensors: tuple[Any, Any, Any]
    """The input, weight and bias."""
    copied: bool = False
    """The weight is a copy that nobody else has."""
    mesh: Any = None
    """They are DTensors sharded by class over this, and the result is gathered into a plain tensor."""
    output_dtype: torch.dtype | None = None


def wrapped_call(head: Any, input: Tensor) -> LinearCall | None:
    """What stands for `head(input)`, which must then not be called. None if it has to be."""
    if is_watched(type(head)) or parallel.has_backward_hooks(head):
        return None
    hooks = [hook for table in forward_hooks(head) for hook in table.values()]
    # Under ZeRO-3, asking for `head.weight` would gather it.
    if parallel.is_partitioned(weight := own_parameters(head).get("weight")):
        is_plain = type(weight) is nn.Parameter and "forward" not in vars(head) and parallel.are_zeros(hooks)
        return LinearCall(_gathered(head, input), copied=True) if is_plain and hooks else None
    if not runs_directly([local(head.weight), local(head.bias)]):  # A quantised one is a subclass.
        return None
    if "forward" in vars(head):
        return None if hooks else _dispatched(head, input) or _colwise(head, input, None)
    if hooks:
        return _fully_sharded(head, hooks, input) or _colwise(head, input, hooks)
    return LinearCall((input, head.weight, head.bias))


def with_copies(call: LinearCall) -> LinearCall:
    """The logits may be read after FSDP has resharded, or after a step on a DTensor, which has no watch."""
    input, weight, bias = call.tensors
    return call._replace(tensors=(input, _copy(weight), _copy(bias)), copied=True)


def _copy(tensor: Tensor | None) -> Tensor | None:
    """Under autocast it is the copy that `linear` would make anyway."""
    if tensor is None:
        return None
    cast = autocast_dtype(tensor) if tensor.dtype in KERNEL_DTYPES else None
    return tensor.to(cast or tensor.dtype, copy=True)


def _fully_sharded(head: Any, hooks: list[Any], input: Tensor) -> LinearCall | None:
    """A head that is its own FSDP2 unit, or in a small one with the last norm, as Accelerate arranges it."""
    policy = parallel.fsdp_policy(head, hooks)
    if policy is None or policy.output_dtype not in (None, policy.param_dtype):
        return None
    return LinearCall(_gathered(head, input), copied=True, output_dtype=policy.output_dtype)


def _gathered(head: Any, input: Tensor) -> Any:
    """The hooks run as ever, around a forward whose outputs are the operands. Backward starts from those."""
    vars(head)["forward"] = lambda input: (input.clone(), _copy(head.weight), _copy(head.bias))
    try:
        return head(input)
    finally:
        del vars(head)["forward"]


def _dispatched(head: Any, input: Tensor) -> LinearCall | None:
    """A head to whose device Accelerate's `device_map` moves the input."""
    hook = parallel.device_hook(head)
    if hook is None or hook.offload or hook.io_same_device or hook.no_grad:
        return None
    moved = input if hook.execution_device is None else input.to(hook.execution_device)
    return LinearCall((moved, head.weight, head.bias))


def _colwise(head: Any, input: Any, hooks: list[Any] | None) -> LinearCall | None:
    """torch's `ColwiseParallel(output_layouts=Replicate())`, or a `tp_plan`'s "colwise_gather_output"."""
    if not splits_classes(head.weight, head.bias):
        return None
    from torch.distributed.tensor import DTensor, Replicate

    if not (style := parallel.torch_colwise(hooks) if hooks else parallel.transformers_colwise(head)):
        return None
    (input_layout, output_layout, is_local), mesh = style, head.weight.device_mesh
    if not (is_local and output_layout.is_replicate() and (hooks or input_layout.is_replicate())):
        return None
    input = input if is_distributed(input) else DTensor.from_local(input, mesh, [input_layout])
    whole = input.redistribute(mesh, [Replicate()])
    return with_copies(LinearCall((whole, head.weight, head.bias), mesh=mesh))
