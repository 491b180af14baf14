"""The operator's entry in the catalogue, whose tools take functions that write to no argument."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._context import autocast_dtype
from .._samples import Entry, Maker, Sample, Workload
from . import Rotary, decode_attention, reference


def _on_copies(attend: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, ...]]:
    def decode_attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        keys: Tensor,
        values: Tensor,
        position: Tensor,
        real: Tensor | None = None,
        cos: Tensor | None = None,
        sin: Tensor | None = None,
        q_weight: Tensor | None = None,
        k_weight: Tensor | None = None,
        sinks: Tensor | None = None,
        window: int = 0,
        offset: float = 0.0,
        interleaved: bool = False,
    ) -> tuple[Tensor, ...]:
        tables: list[Any] = [
            None if each is None else each.detach() for each in (sinks, cos, sin, q_weight, k_weight)
        ]
        rotary = Rotary._make([*tables[1:], 1e-6, offset, "gemma" if offset else "llama", interleaved])
        token, cache = (
            (each.detach() for each in (q, k, v)),
            [each.detach().clone() for each in (keys, values)],
        )
        dtype = autocast_dtype(q) or q.dtype
        return attend(
            *token, *cache, position, real, tables[0], window, q.shape[2] ** -0.5, dtype, rotary, False
        ), *cache

    return decode_attention


def _sample(
    make: Maker,
    label: str,
    shape: tuple[int, int, int, int],
    position: int,
    capacity: int,
    has: str = "",
    value_dim: int = 0,
    width: int = 0,
    **options: Any,
) -> Sample:
    """The `shape` is rows, heads, KV heads and dim. It `has` pads, norms, sinks or a rotary of `width`."""
    rows, heads, kv_heads, dim = shape
    dims = dim, value_dim or dim
    token = make(rows, heads, dim), *(make(rows, kv_heads, each) for each in dims)
    cache = (make(rows, kv_heads, capacity, each) for each in dims)
    if "pads" in has:
        options["real"] = make.integers(3, rows, position + 1)
    if "norms" in has:
        options |= {"q_weight": make(dim), "k_weight": make(dim)}
    if "sinks" in has:
        options["sinks"] = 3 * make(heads)
    if "rotary" in has:
        angles = make(1 if width else rows, width or dim)
        options |= {"cos": angles.cos(), "sin": angles.sin()}
    return Sample(label, (*token, *cache, torch.tensor([position], device=make.device)), options)


def _samples(make: Maker) -> Iterator[Sample]:
    yield _sample(make, "plain", (1, 4, 2, 16), 40, 64)
    yield _sample(make, "the first token", (2, 2, 2, 8), 0, 4, "rotary, sinks")
    yield _sample(make, "pads and norms", (2, 3, 1, 24), 37, 38, "pads, norms, rotary")
    yield _sample(make, "a ring", (1, 2, 1, 16), 75, 20, "pads, sinks, rotary", width=8, interleaved=True)
    yield _sample(make, "a window", (1, 2, 1, 12), 30, 32, "norms", value_dim=20, window=19, offset=1.0)
    yield _sample(make, "many heads", (1, 19, 1, 8), 5, 8, "rotary", width=4)
    sample = _sample(make, "transposed", (2, 2, 2, 8), 3, 4)
    yield sample.map(lambda x: x.transpose(0, 1) if x.dim() == 3 else x)


def _workload(rows: int, heads: int, dim: int, length: int, has: str = "rotary") -> Workload:
    """The copies move the cache twice, and attention once."""
    name = f"{rows} x ({heads}+8) x {dim}, {length} tokens, {has}, on copies"
    return Workload(
        name,
        lambda make: _sample(make, "", (rows, heads, 8, dim), length - 1, length, has),
        3 * rows * 16 * length * dim,
        0,
    )


_SIZES = {
    "gpu": [_workload(8, 32, 128, 32768)],
    "models": [
        _workload(1, 32, 64, 4096, "pads, rotary"),
        _workload(8, 16, 128, 512, "norms, rotary"),
        _workload(1, 16, 256, 512),
    ],
    "cpu": [_workload(1, 16, 64, 2048)],
    "token": [_workload(1, 16, 64, 64)],
}
ENTRIES = (
    Entry(
        _on_copies(decode_attention),
        _on_copies(reference.decode_attention),
        _samples,
        _SIZES,
        differentiable=False,
        composite=True,
        many_tiles=lambda make: _sample(make, "", (2, 2, 2, 8), 20, 24),
    ),
)
