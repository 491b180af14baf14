"""Kinds of tensor, and the shortest ways to a tensor's memory."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import private, probe
from .modes import in_func_transform

# Any of torch's libraries that leads to its OpenMP runtime.
NATIVE_LIBRARY = private("torch._C:__file__", str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))

# What torch.export and AOTAutograd trace with. If they are unknown, they get the references.
TRACING_TENSORS: tuple[type, ...] = (
    private("torch._subclasses.fake_tensor:FakeTensor", type(None)),
    private("torch._subclasses.functional_tensor:FunctionalTensor", type(None)),
)


def _lacks_storage(tensor: Tensor) -> bool:
    try:
        tensor.untyped_storage()
    except RuntimeError:
        return tensor.layout is torch.strided
    return False


def _lacks_memory(tensor: Tensor) -> bool:
    if _lacks_storage(tensor):
        return True
    return not (
        tensor.is_meta or tensor.data_ptr() > tensor.storage_offset() * tensor.itemsize or not tensor.numel()
    )


def _empty_strided(device: torch.device, shape: Sequence[int], strides: Sequence[int], dtype: Any) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _to_local(tensor: Any) -> Tensor:
    with torch.no_grad():
        return tensor.to_local()  # type: ignore[no-any-return]


def _add_to_each(tensors: Sequence[Tensor], others: Sequence[Tensor]) -> None:
    for tensor, other in zip(tensors, others, strict=True):
        tensor.add_(other)


def _wait_and_assert(condition: Tensor, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


# The host does not wait. CUDA takes a message of up to 254 characters.
assert_on_device = private("torch:_assert_async", _wait_and_assert)
ASSERTS_WITHOUT_READING = assert_on_device is not _wait_and_assert
add_to_each = private("torch:_foreach_add_", _add_to_each)
is_zero_tensor: Callable[[Tensor], bool] = private("torch:Tensor._is_zerotensor", _lacks_memory)
# What `is_grads_batched` hands to backward.
is_batched_gradient: Callable[[Tensor], bool] = private(
    "torch._C._functorch:is_legacy_batchedtensor", _lacks_storage
)
# `torch.nn.functional.grouped_mm`, which is public from torch 2.10.
grouped_mm: Callable[..., Tensor] | None = private(
    "torch:_grouped_mm", getattr(torch.nn.functional, "grouped_mm", None)
)
_UNWRAPS = probe(
    "torch._C._functorch:get_unwrapped",
    lambda: (torch._C._functorch.get_unwrapped, torch._C._DisableFuncTorch),
)
_READS_SHARDS = probe("torch.distributed.tensor:DTensor._local_tensor", lambda: None)


def allocator(device: torch.device) -> Callable[..., Tensor]:
    """`empty(shape, strides, dtype)` for `device`, which must be the current one when it is called."""
    public = partial(_empty_strided, device)
    if device.type not in ("cpu", "cuda", "xpu"):
        return public
    # The allocators that torch.compile's own code uses skip the dispatcher, and half the cost with it.
    return private(f"torch._C._dynamo.guards:_empty_strided_{device.type}", public)


def current_queue(device_index: int) -> int:
    """The SYCL queue of an Intel GPU's current stream."""
    raw = getattr(torch._C, "_xpu_getCurrentRawStream", None)  # Only XPU builds have it.
    return int(raw(device_index) if raw else torch.xpu.current_stream(device_index).sycl_queue)


def read_values(tensor: Tensor) -> list[int] | None:
    """`tolist`, also under torch.func. None if there may be several sets of them, as under vmap."""
    if not in_func_transform():
        return tensor.tolist()
    if not _UNWRAPS:
        return None
    functorch = torch._C._functorch
    while functorch.is_functorch_wrapped_tensor(tensor) and not functorch.is_batchedtensor(tensor):
        tensor = functorch.get_unwrapped(tensor)
    with torch._C._DisableFuncTorch():  # In torch 2.9, `tolist` would wrap it again and then find no memory.
        return None if functorch.is_batchedtensor(tensor) else tensor.tolist()


def local_shard(tensor: Any) -> Tensor:
    """A DTensor's values on this rank, outside autograd."""
    part: Any = getattr(tensor, "_local_tensor", None) if _READS_SHARDS else None
    part = _to_local(tensor) if part is None else part
    return part.wait() if is_pending(part) else part  # type: ignore[no-any-return]


def is_pending(tensor: Tensor) -> bool:
    """Whether it is a collective's result, which waits and then hands any operator a plain tensor."""
    return type(tensor).__name__ == "AsyncCollectiveTensor"


@cache
def onednn_has_instructions(dtype: torch.dtype) -> bool:
    """For bf16 or fp16 products. If that cannot be told, they are left to torch."""
    if not (_TELLS_INSTRUCTIONS and torch.backends.mkldnn.is_available()):
        return bool(torch.backends.mkldnn.is_available())
    if dtype is torch.float16:
        return bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())
    # On any AVX-512 it claims bf16, and emulates the instructions if it must.
    emulates = (
        torch.backends.cpu.get_cpu_capability() == "AVX512" and not torch.cpu._is_avx512_bf16_supported()
    )
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported()) and not emulates


def _plain_linear(x: Tensor, weight: Tensor, bias: Tensor | None, *_: object) -> Tensor:
    return torch.nn.functional.linear(x, weight, bias)


_TELLS_INSTRUCTIONS = probe(
    "torch:ops.mkldnn._is_mkldnn_bf16_supported",
    lambda: (
        not torch.backends.mkldnn.is_available()
        or (
            torch.ops.mkldnn._is_mkldnn_bf16_supported,
            torch.ops.mkldnn._is_mkldnn_fp16_supported,
            torch.cpu._is_avx512_bf16_supported,
        )
    ),
)
# On the CPU, with no derivative: input, weight, bias, and an epilogue's name, scalars and algorithm.
onednn_linear: Any = _plain_linear  # Builds without oneDNN never get there.
if torch.backends.mkldnn.is_available():
    onednn_linear = private("torch:ops.mkldnn._linear_pointwise", _plain_linear)

scaled_mm: Any = private("torch:_scaled_mm", None)
