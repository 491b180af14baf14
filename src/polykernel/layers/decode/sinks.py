"""Whether a model's eager attention is softmax attention with sinks, as GPT-OSS's is. It goes by numbers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..._compat import subclasses
from ...ops.decode_attention import NO_ROTARY, reference

_SINKS, _SLOTS, _TOLERANCE = "s_aux", 24, 1e-2  # TF32 may be on.
_SIZES = 0.0, 1.0, 8.0  # Of each row's query: the sinks show best in the first, and a cap in the last.


def sinks_of(
    function: Any, owner: Any, q: Tensor, values: Tensor, scale: float, options: Mapping[str, Any]
) -> Tensor | None:
    sinks, home = options.get(_SINKS), getattr(function, "__globals__", {}).get("__name__", "")
    if (
        not isinstance(sinks, Tensor)
        or sinks.shape != q.shape[1:2]
        or not home.startswith("transformers.models.")
    ):
        return None
    if not subclasses.CAN_ISOLATE or any(
        x for name, x in options.items() if name == "dropout" or "cap" in name
    ):
        return None
    (_, heads, _, dim), (_, kv_heads, _, value_dim), rows = q.shape, values.shape, len(_SIZES)
    with subclasses.isolated(), torch.no_grad():
        generator = torch.Generator(q.device).manual_seed(0)
        shapes = (heads, 1, dim), (kv_heads, _SLOTS, dim), (kv_heads, _SLOTS, value_dim), (1, 1, _SLOTS)
        query, k, v, numbers = (
            torch.randn(rows, *shape, generator=generator, dtype=torch.float32, device=q.device)
            for shape in shapes
        )
        query, numbers[..., -1] = query * query.new_tensor(_SIZES).view(-1, 1, 1, 1), 1
        mask = (numbers < 0) * torch.finfo(torch.float32).min
        theirs = function(owner, query, k, v, mask.float(), **options)[0]
        token, position = (x[:, :, -1] for x in (query, k, v)), torch.full((1,), _SLOTS - 1, device=q.device)
        arguments: tuple[Any, ...] = *token, k.clone(), v.clone(), position, numbers[:, 0, 0] >= 0, sinks
        ours = reference.decode_attention(*arguments, 0, scale, torch.float32, NO_ROTARY, False)[:, None]  # type: ignore[call-arg]
        if ours.shape != theirs.shape:
            return None
        errors, sizes = (x.flatten(1).norm(dim=1) for x in (ours - theirs, ours))
        return sinks if (errors <= _TOLERANCE * sizes).all() else None
