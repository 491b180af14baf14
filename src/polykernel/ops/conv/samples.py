"""The convolution's entries in the catalogue, whose tools take functions that write to no argument."""

from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from .._samples import Entry, Maker, Sample, Workload
from . import causal_conv1d, causal_conv1d_step, reference

_SILU = {"activation": "silu"}


def _sample(make: Maker, label: str, x: Tensor, taps: int, *lengths: int, **options: Any) -> Sample:
    bounds = {"cu_seqlens": torch.tensor([0, *accumulate(lengths)], device=make.device)} if lengths else {}
    return Sample(label, (x, make(x.shape[-1], taps) / 2, make(x.shape[-1])), options | bounds)


def _samples(make: Maker) -> Iterator[Sample]:
    yield _sample(make, "plain", make(2, 70, 16), 4, **_SILU)
    yield Sample("no bias", (make(2, 2, 37), make(37, 3)))
    yield _sample(make, "documents", make.padded(1, 80, 24, after=8), 4, 2, 0, 67, 11, **_SILU)
    states = {"return_final_state": True, **_SILU}
    yield _sample(make, "a state", make(2, 2, 16), 4, initial_state=make(2, 3, 16), **states)
    yield _sample(
        make, "documents' states", make(1, 9, 16), 3, 1, 0, 8, initial_state=make(3, 2, 16), **states
    )
    yield _sample(make, "transposed", make(2, 24, 5).mT, 2)
    yield _sample(make, "a long filter", make(1, 12, 8), 9)
    yield _sample(make, "no tokens", make(2, 0, 8), 4)


def _on_a_copy(step: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, Tensor]]:
    def causal_conv1d_step(
        x: Tensor, weight: Tensor, bias: Tensor, state: Tensor, activation: str | None = None
    ) -> tuple[Tensor, Tensor]:
        return step(
            x, state := state.detach().clone(), weight, bias, activation=activation
        ).detach(), state.detach()

    return causal_conv1d_step


def _plain_step(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor, activation: str | None) -> Tensor:
    return reference.step(x, state, weight, bias, activation is not None)


def _step_samples(make: Maker) -> Iterator[Sample]:
    yield _sample(make, "plain", make(2, 140), 4, state=make(2, 3, 140), **_SILU)
    yield _sample(make, "transposed", make(3, 20), 4, state=make(3, 20, 4).mT)


def _workload(*shape: int) -> Workload:
    def build(make: Maker) -> Sample:
        state = {} if len(shape) == 3 else {"state": make(*shape, 4).mT}
        return _sample(make, "", make(*shape), 4, **_SILU, **state)

    count = torch.Size(shape).numel()
    return Workload(" x ".join(map(str, shape)), build, count * (2 if len(shape) == 3 else 18), 3 * count)


_SIZES = {"gpu": (8, 4096, 8192), "models": (4, 2048, 6144), "cpu": (1, 1024, 6144), "token": (1, 1, 6144)}
ENTRIES = (
    Entry(
        causal_conv1d,
        reference.causal_conv1d,
        _samples,
        {size: [_workload(*shape)] for size, shape in _SIZES.items()},
        trained_keywords=("initial_state",),
        composite=True,
        many_tiles=lambda make: _sample(make, "", make(4, 3, 8), 4, **_SILU),
    ),
    Entry(
        _on_a_copy(causal_conv1d_step),
        _on_a_copy(_plain_step),
        _step_samples,
        {size: [_workload(*shape[1:])] for size, shape in _SIZES.items()},
        differentiable=False,
        composite=True,
        many_tiles=lambda make: _sample(make, "", make(4, 8), 4, state=make(4, 3, 8)),
    ),
)
