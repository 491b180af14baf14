"""The operator's entry in the catalogue, whose tools take functions that write to no argument."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._samples import Entry, Maker, Sample, Workload
from . import State, reference, sample_tokens


def _on_copies(function: Callable[..., None]) -> Callable[..., tuple[Tensor, ...]]:
    def sample_tokens(
        logits: Tensor,
        noise: Tensor | None = None,
        seen: Tensor | None = None,
        ends: Tensor | None = None,
        bans_ends: bool = False,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
    ) -> tuple[Tensor, ...]:
        """Every third row has finished."""
        numbers = torch.arange(len(logits), device=logits.device)
        written = numbers * 0, (numbers % 3 < 2).long(), numbers.repeat(2, 2, 1)
        state = State(*written, None if seen is None else seen.clone(), numbers[:1].clone(), numbers.clone())
        noise, pad = None if noise is None else noise.detach(), None if ends is None else ends[0]
        filters = (top_k, top_p, min_p) != (0, 1, 0)
        function(
            logits.detach(),
            noise,
            state,
            ends,
            pad,
            filters,
            1,
            int(bans_ends),
            top_k,
            1.25,
            0.5,
            top_p,
            min_p,
        )
        return tuple(each for each in state if each is not None)

    return sample_tokens


def _sample(make: Maker, label: str, rows: int, size: int, has: str = "", **options: Any) -> Sample:
    """It `has` any of noise, a penalty and ends."""
    if "noise" in has:
        options["noise"] = make(rows, size, dtype=torch.float32).abs() + 1e-3
    if "penalty" in has:
        options["seen"] = make.integers(2, rows, size, dtype=torch.uint8)
    if "ends" in has:
        options["ends"] = make.integers(size, min(size // 2, 3))
    return Sample(label, (make(rows, size),), options)


def _samples(make: Maker) -> Iterator[Sample]:
    yield _sample(make, "plain", 2, 200)
    yield _sample(make, "ends", 3, 4, "penalty, ends")
    yield _sample(make, "noise", 3, 70, "noise, penalty, ends", bans_ends=True)
    yield _sample(make, "filters", 2, 333, "noise", top_k=4, top_p=0.8, min_p=0.1)
    yield _sample(make, "transposed", 9, 2).map(torch.t)


def _workload(rows: int, size: int, has: str = "", **options: Any) -> Workload:
    name = ", ".join(filter(None, (f"{rows} x {size}", has, *(f"{key}={x}" for key, x in options.items()))))
    return Workload(
        name,
        lambda make: _sample(make, "", rows, size, has, **options),
        rows * size,
        0,
        fixed_bytes=4 * rows * size * ("noise" in has),
    )


_SIZES = {
    "gpu": [_workload(1024, 128256, "noise")],
    "models": [
        _workload(1, 128256, "ends"),
        _workload(8, 151936, "noise, penalty, ends", top_k=20, top_p=0.95),
    ],
    "cpu": [_workload(8, 32000)],
    "token": [_workload(1, 1024)],
}
ENTRIES = (
    Entry(
        _on_copies(sample_tokens),
        _on_copies(reference.sample_tokens),
        _samples,
        _SIZES,
        differentiable=False,
        composite=True,
        many_tiles=lambda make: _sample(make, "", 5, 100, "noise", top_k=3),
    ),
)
