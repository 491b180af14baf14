"""bitsandbytes' 4-bit linear layers. The library is looked at only if the user has imported it."""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compat.modules import own_parameters
from ..._compat.subclasses import CAN_ISOLATE, isolated, without_subclass_hooks
from ...ops.nf4 import GROUP, unpack
from ...runtime import KERNEL_DTYPES, backends

BLOCKS = frozenset(2**power for power in range(5, 13))
_tables: dict[tuple[object, ...], Tensor | None] = {}


class QuantizedWeight(NamedTuple):
    """A frozen matrix, as its layer had it when it was asked."""

    shape: tuple[int, int]
    """Outputs, inputs."""
    dtype: torch.dtype
    """In which bitsandbytes multiplies, without autocast."""
    tensors: tuple[Tensor, ...]
    """The codes and the scales. With double quantisation, also the scales' table, scales and offset."""
    kind: str
    block: int

    def to(self, dtype: torch.dtype) -> Tensor:
        """The dense matrix, in new memory and outside autograd."""
        if dtype is not self.dtype and (self.dtype is not torch.float32 or dtype not in KERNEL_DTYPES):
            return self.to(self.dtype).to(dtype)  # As bitsandbytes' is rounded before autocast sees it.
        table = table_for(self.tensors[0].device, self.kind, self.block, len(self.tensors) > 2, dtype)
        return _by_library(self, dtype) if table is None else _by_kernel(self, table, dtype)


def table_for(
    device: torch.device, kind: str, block: int, is_nested: bool, dtype: torch.dtype
) -> Tensor | None:
    """The values of a format's codes. None where bitsandbytes must unpack it."""
    key = device, backends.forced, kind, block, is_nested, dtype
    # The comparison waits for the device.
    if (
        key not in _tables
        and CAN_ISOLATE
        and not (device.type == "cuda" and torch.cuda.is_current_stream_capturing())
    ):
        with isolated():
            _tables[key] = _confirmed_table(device, kind, block, is_nested, dtype)
    return _tables.get(key)


def is_4bit(layer: object) -> bool:
    """Whether its class has the library's own forward of `Linear4bit`, which a patch would replace."""
    modules = sys.modules.get("bitsandbytes.nn.modules")
    if modules is None or not isinstance(layer, getattr(modules, "Linear4bit", ())):
        return False
    forward, product = type(layer).forward, modules.bnb.matmul_4bit  # type: ignore[attr-defined]
    return (
        getattr(forward, "__globals__", None) is modules.__dict__
        and forward.__qualname__ == "Linear4bit.forward"
        and getattr(product, "__globals__", {}).get("__package__") == "bitsandbytes.autograd"
    )


def quantized_weight(layer: Any, x: Tensor) -> QuantizedWeight | None:
    """None unless its class's forward is `linear(x.to(weight.dtype), weight, bias).to(x.dtype)`, and no more.

    The layer's first call may set its compute type and cast its bias, and so change the answer.
    """
    if not is_4bit(layer):
        return None
    own, parameters = layer.__dict__, own_parameters(layer)
    weight, bias = parameters.get("weight"), parameters.get("bias", False)
    if type(weight) is not sys.modules["bitsandbytes.nn.modules"].Params4bit or bias is False:
        return None
    state = weight.__dict__.get("quant_state")
    if state is None or not own.get("compute_type_is_set") or state.__dict__.get("packing_format_for_cpu"):
        return None
    if x.is_cpu and own.get("support_avx512bf16_for_cpu") and not (layer.training or x.requires_grad):
        return None  # The call would repack the weight.
    dtype, shape, block = own.get("compute_dtype") or x.dtype, state.shape, state.blocksize
    if dtype not in KERNEL_DTYPES or (bias is not None and bias.dtype is not dtype):
        return None
    if len(shape) != 2 or not (x.dim() and x.numel()) or x.shape[-1] != shape[1]:
        return None
    if block not in BLOCKS or state.quant_type not in ("nf4", "fp4"):
        return None
    tensors = _tensors(weight, state, shape[0] * shape[1], x.device)
    return tensors and QuantizedWeight((shape[0], shape[1]), dtype, tensors, state.quant_type, block)  # type: ignore[return-value]


def _tensors(weight: Any, state: Any, count: int, device: torch.device) -> tuple[Tensor, ...] | None:
    """If they are whole, which FSDP's shards are not, and laid out as `quantize_4bit` leaves them."""
    with without_subclass_hooks():
        if weight.requires_grad:
            return None
        packed = weight.detach()
    if type(packed) is not Tensor or packed.shape[1:] != (1,) or not packed.is_contiguous():
        return None
    if packed.dtype is not torch.uint8:
        packed = packed.view(torch.uint8)
    scales, blocks = state.absmax, -(-count // state.blocksize)
    if packed.numel() != (count + 1) // 2 or scales.shape != (blocks,) or packed.device != device:
        return None
    if not state.nested:
        tensors = packed, *(numbers := (scales,))
    elif (
        (outer := state.state2).blocksize == GROUP and scales.dtype is torch.uint8 and scales.device == device
    ):
        tensors = packed, scales, *(numbers := (outer.code, outer.absmax, state.offset))  # type: ignore[assignment]
    else:
        return None
    for each in numbers:
        if type(each) is not Tensor or each.dtype is not torch.float32 or each.device != device:
            return None
        if each.requires_grad:
            return None
    return tensors


def _by_kernel(weight: QuantizedWeight, table: Tensor, dtype: torch.dtype) -> Tensor:
    packed, scales, *nested = weight.tensors
    return unpack(packed, table, scales, *(nested or (None, None, None)), *weight.shape, weight.block, dtype)  # type: ignore[arg-type, call-arg]


def _by_library(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    functional = sys.modules["bitsandbytes.functional"]
    packed, scales, *nested = weight.tensors
    options = {"blocksize": weight.block, "quant_type": weight.kind, "dtype": dtype}
    if nested:
        table, group_scales, offset = nested
        outer = functional.QuantState(group_scales, code=table, blocksize=GROUP, dtype=torch.float32)
        options |= {"state2": outer, "offset": offset}
    state = functional.QuantState(scales, shape=torch.Size(weight.shape), **options)
    dense: Tensor = functional.dequantize_4bit(packed.view(-1, 1), state)
    return dense.reshape(weight.shape)  # It transposes a matrix of one byte.


def _confirmed_table(
    device: torch.device, kind: str, block: int, is_nested: bool, dtype: torch.dtype
) -> Tensor | None:
    """The values that bitsandbytes gives the codes on this device, if the kernel then gives its bits."""
    if backends.choose_backend(device, [dtype], unpack.name).backend != "triton":
        return None
    generator = torch.Generator().manual_seed(0)

    def numbers(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)

    def octets(count: int) -> Tensor:
        return torch.randint(256, (count,), generator=generator, dtype=torch.uint8, device="cpu").to(device)

    # bitsandbytes ignores the table in a layer's state. Its own is read from the codes 0 to 15.
    codes = torch.arange(1, 256, 34, device=device).to(torch.uint8).repeat(4)
    one = torch.ones(1, dtype=torch.float32, device=device)
    table = _by_library(QuantizedWeight((1, 64), dtype, (codes, one), kind, 64), torch.float32)[0, :16]
    blocks = GROUP + 2
    nested = octets(blocks), numbers(256), numbers(2), numbers()
    tensors = octets(blocks * block // 2), *(nested if is_nested else [numbers(blocks)])
    sample = QuantizedWeight((blocks, block), dtype, tensors, kind, block)
    return table if torch.equal(_by_kernel(sample, table, dtype), _by_library(sample, dtype)) else None
