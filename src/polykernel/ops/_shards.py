"""Operators on DTensors. Where each rank's part can be done alone, the kernels run on that part."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

_UNARY = ("silu", "gelu", "gelu_tanh", "gelu_new", "gelu_fast", "gelu_quick")
_PACKED = ("silu_and_mul", "mul_and_silu", "gelu_and_mul", "gelu_tanh_and_mul", "fatrelu_and_mul")


def _any_axis(axis: int, args: Sequence[Any]) -> bool:
    return True


def _rows(axis: int, args: Sequence[Any]) -> bool:
    return bool(axis != args[0].dim() - 1)


def _heads(axis: int, args: Sequence[Any]) -> bool:
    q, k, cos, _, unsqueeze_dim = args[:5]
    return bool(q.dim() == k.dim() == cos.dim() + 1 and axis == unsqueeze_dim % q.dim())


# How many leading arguments are split alike, as the results then are, and along which axes they may be.
_RULES: dict[str, tuple[int, Callable[[int, Sequence[Any]], bool]]] = {
    **dict.fromkeys(_UNARY, (1, _any_axis)),
    **dict.fromkeys(("swiglu", "geglu"), (2, _any_axis)),
    **dict.fromkeys(("rms_norm", "layer_norm", *_PACKED), (1, _rows)),
    "add_rms_norm": (2, _rows),
    "rope": (2, _heads),
}


def is_distributed(value: object) -> bool:
    """Whether it is a DTensor, without the second that importing that class takes."""
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")


def whole(tensor: Any) -> Any:
    return tensor.full_tensor() if is_distributed(tensor) else tensor


def local(tensor: Any) -> Any:
    """This rank's values, outside autograd if it is a DTensor."""
    if not is_distributed(tensor):
        return tensor
    part = tensor._local_tensor
    return part.wait() if is_pending(part) else part


def is_pending(tensor: Tensor) -> bool:
    """Whether it is a collective's result, which waits and then hands any operator a plain tensor."""
    return type(tensor).__name__ == "AsyncCollectiveTensor"


def splits_cleanly(name: str, args: Sequence[Any]) -> bool:
    """Whether these are DTensors of which the operator needs only this rank's part."""
    tensors: list[Any] = [arg for arg in args if isinstance(arg, Tensor)]
    if name not in _RULES or not all(is_distributed(tensor) for tensor in tensors):
        return False
    from torch.distributed.tensor import Shard

    (count, may_split), mesh, placements = _RULES[name], args[0].device_mesh, args[0].placements
    parts: dict[int, int] = {}
    for index, placement in enumerate(placements):
        if type(placement) is Shard and may_split(placement.dim, args):
            parts[placement.dim] = parts.get(placement.dim, 1) * mesh.size(index)
        elif not placement.is_replicate():
            return False
    split, whole = tensors[:count], tensors[count:]
    return (
        all(tensor.device_mesh == mesh for tensor in tensors)
        and all(tensor.placements == placements for tensor in split)
        and all(tensor.shape[axis] % parts[axis] == 0 for tensor in split for axis in parts)
        and all(placement.is_replicate() for tensor in whole for placement in tensor.placements)
    )


def call_on_shards(name: str, call: Callable[..., Any], args: Sequence[Any]) -> Any:
    """`call(*args)`, for arguments that split cleanly."""
    from torch.distributed.tensor import DTensor, Partial

    count, mesh, placements = _RULES[name][0], args[0].device_mesh, args[0].placements
    # A weight's gradient is the sum of those from each rank's rows.
    summed = [placement if placement.is_replicate() else Partial() for placement in placements]
    result = call(
        *(arg.to_local() for arg in args[:count]),
        *(arg.to_local(grad_placements=summed) if is_distributed(arg) else arg for arg in args[count:]),
    )
    if isinstance(result, Tensor):
        return DTensor.from_local(result, mesh, placements)
    return tuple(DTensor.from_local(part, mesh, placements) for part in result)
