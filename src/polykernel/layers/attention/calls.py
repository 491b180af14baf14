"""What stands in for a function of transformers' attention interface, when its mask is one of ours."""

import sys
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from ...ops._context import autocast_dtype
from ...ops.attention.documents import attend, attend_on_device, has_flash
from ..calls import count_call, count_fallback, replayed
from .layout import DeviceLayout, Layout, Part, blind_queries_give_zeros
from .masks import AttendingMask, meaning_of, sdpa_is_patched
from .packing import gather, scatter

KIND = "attention"

_SDPA = "transformers.integrations.sdpa_attention"
_DENSE = "its mask was dense, as in decoding or with a prefix, image blocks or a 4-D mask"
_NOT_SDPA = "its attention function is not transformers' SDPA"
_DROPOUT = "its dropout must draw the same numbers"
_EXTRAS = "it has a bias, a cap or sinks, or its tensors are not of the mask's shape"
_IRREGULAR = "a masked position needed a part of its row, or a window spanned masked positions"
_BLIND = "a masked position saw no key, for which this device's SDPA has a result of its own"
_SHORT = "its rows were too short to gain"
# Of the options that SDPA reads, these are dealt with here. It ignores `is_causal` if it has a mask.
_HANDLED = ("scaling", "dropout", "is_causal")
# On an accelerator, the length from which a launch or a copy for each document costs less than a mask.
_LONG = 512

_Tensors = tuple[Tensor, Tensor, Tensor]


def attention_for(module: nn.Module, function: Any, mask: object) -> Any:
    """What to call in place of `function`."""
    if is_compiling():
        count_fallback(module, KIND, "compiled")
        return function
    if mask is None:  # SDPA is at its fastest already.
        return function
    if isinstance(mask, AttendingMask) and mask.made is None:
        return partial(mask.attend, module, function)
    if (meaning := replayed(module, KIND, meaning_of(mask))) is None:
        count_fallback(module, KIND, _DENSE)
        return function
    if isinstance(meaning.layout, DeviceLayout):
        return partial(_in_graph, module, function, meaning.layout)
    return partial(_attention, module, function, meaning.layout)


def _attention(
    module: nn.Module,
    function: Any,
    layout: Layout,
    /,
    owner: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> Any:
    packing = layout.packing
    with nullcontext() if packing is None else packing.running(in_layer=False):
        reason = replayed(
            module, "documents", _obstacle(function, owner, layout, (query, key, value), options)
        )
        if reason is None:
            count_call(module, KIND)
            return _by_documents(layout, query, key, value, options.get("scaling")), None
        count_fallback(module, KIND, reason)
        if packing is None:
            return function(owner, query, key, value, layout.dense, **options)
        output, *rest = function(
            owner, *map(packing.unpack_heads, (query, key, value)), layout.dense, **options
        )
        return packing.pack(output), *rest


def _in_graph(
    module: nn.Module,
    function: Any,
    layout: DeviceLayout,
    /,
    owner: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> Any:
    reason = _why_not_plain(function, owner, layout, (query, key, value), options)
    if reason or not has_flash(query, key, value):
        dense = layout.in_place_of_documents(reason or "its attention has no flash kernel, as in fp32")
        return function(owner, query, key, value, dense, **options)
    count_call(module, KIND)
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    output = attend_on_device(q, k, v, layout.cu_seqlens, layout.sees, options.get("scaling"))
    return output.contiguous()[None], None


def why_not_sdpa(function: Any, mask_dtype: torch.dtype, options: dict[str, Any]) -> str | None:
    """Why it is not just SDPA of its tensors and its scale."""
    is_sdpa = getattr(function, "__globals__", None) is getattr(sys.modules.get(_SDPA), "__dict__", 0)
    if not is_sdpa or mask_dtype != torch.bool or sdpa_is_patched():
        return _NOT_SDPA
    if options.get("dropout"):
        return _DROPOUT
    if any(name not in _HANDLED and _is_read(function, name, value) for name, value in options.items()):
        return _EXTRAS
    return None


def _why_not_plain(
    function: Any, owner: Any, layout: Layout | DeviceLayout, tensors: _Tensors, options: dict[str, Any]
) -> str | None:
    if reason := why_not_sdpa(function, layout.dtype, options):
        return reason
    (q, k, v), shape = tensors, layout.shape
    if any(type(x) is not Tensor or x.dim() != 4 or (x.shape[0], x.shape[2]) != shape for x in tensors):
        return _EXTRAS
    groups = getattr(owner, "num_key_value_groups", 1)
    if not (q.shape[1] == k.shape[1] * groups == v.shape[1] * groups and q.device == layout.device):
        return _EXTRAS
    return None


def _obstacle(
    function: Any, owner: Any, layout: Layout, tensors: _Tensors, options: dict[str, Any]
) -> str | None:
    if reason := _why_not_plain(function, owner, layout, tensors, options):
        return reason
    (q, k, v), packing = tensors, layout.packing
    if (parts := layout.parts) is None:
        return _IRREGULAR
    if layout.has_blind_queries and not blind_queries_give_zeros(q.device, autocast_dtype(q) or q.dtype):
        return _BLIND
    if q.is_cpu or parts[0].keys.longest >= _LONG:
        return None
    copies = packing is None and parts[0].key_index is not None
    return _SHORT if copies or not has_flash(q, k, v) else None


def _is_read(function: Any, name: str, value: object) -> bool:
    """SDPA takes any keyword, and looks at those that its code names."""
    code = function.__code__
    return value is not None and value is not False and (name in code.co_varnames or name in code.co_consts)


def _by_documents(layout: Layout, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    assert layout.parts
    first, *others = layout.parts
    output: Tensor = _of_part(first, q, k, v, scale)
    if first.query_index is not None:
        output = scatter(output, first.query_index, (len(q),))
    for part in others:
        assert part.query_index is not None
        output = output.index_copy_(0, part.query_index, _of_part(part, q, k, v, scale))
    return output.contiguous().view(query.shape[0], -1, *output.shape[1:])


def _of_part(part: Part, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    if part.query_index is not None:
        q = gather(q, part.query_index)
    if part.key_index is not None:
        k, v = gather(k, part.key_index), gather(v, part.key_index)
    return attend(q, k, v, part.queries, part.keys, part.sees, scale)
