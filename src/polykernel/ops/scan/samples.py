"""The recurrences' entries in the catalogue, whose tools take functions that write to no argument."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from .. import scan
from .._samples import Entry, Maker, Sample, Workload
from . import reference
from .reference import SSD, Options

Shape = tuple[int, ...]  # The rows, any tokens, the keys' heads, the values' heads, and their dims.


def _documents(make: Maker, shape: Shape, lengths: tuple[int, ...], state: Shape) -> dict[str, Tensor]:
    found = {"cu_seqlens": torch.tensor([0, *accumulate(lengths)], device=make.device)} if lengths else {}
    numbers = make(len(lengths) or shape[0], *state, dtype=torch.float32) if state else None
    return found | ({} if numbers is None else {"initial_state": numbers})


def _delta(
    make: Maker,
    label: str,
    shape: Shape,
    lengths: tuple[int, ...] = (),
    has_state: bool = False,
    **options: Any,
) -> Sample:
    *leading, key_heads, heads, dim, value_dim = shape
    q, k = (
        make(*leading, key_heads, dim) / (1 if options.get("normalize_qk") else dim**0.5) for _ in range(2)
    )
    g, beta = -(2 * make(*leading, heads, dtype=torch.float32) - 3).exp(), make(*leading, heads).sigmoid()
    options |= _documents(make, shape, lengths, (heads, dim, value_dim) if has_state else ())
    return Sample(label, (q, k, make(*leading, heads, value_dim), g, beta), options)


def _ssd(
    make: Maker,
    label: str,
    shape: Shape,
    lengths: tuple[int, ...] = (),
    has_state: bool = False,
    is_plain: bool = False,
) -> Sample:
    *leading, groups, heads, dim, value_dim = shape
    options: dict[str, Any] = (
        {} if is_plain else {"D": make(heads), "dt_bias": make(heads) - 2, "dt_softplus": True}
    )
    options |= _documents(make, shape, lengths, (heads, value_dim, dim) if has_state else ())
    dt, A = make(*leading, heads), -make(heads, dtype=torch.float32).exp()
    matrices = (make(*leading, groups, dim) / dim**0.25 for _ in range(2))
    return Sample(
        label, (make(*leading, heads, value_dim), dt.abs() + 0.1 if is_plain else dt, A, *matrices), options
    )


def _transposed(sample: Sample) -> Sample:
    return sample.map(lambda x: x.mT.contiguous().mT if x.dim() > 1 else x)


def _delta_samples(make: Maker) -> Iterator[Sample]:
    yield _delta(make, "plain", (1, 21, 2, 2, 8, 8), normalize_qk=True)
    yield _delta(make, "a state and groups", (2, 19, 2, 4, 12, 20), has_state=True, scale=0.5)
    yield _delta(make, "documents", (1, 40, 1, 3, 8, 8), (17, 0, 1, 22), has_state=True, normalize_qk=True)
    yield _transposed(_delta(make, "transposed", (2, 9, 2, 2, 4, 6)))
    yield _delta(make, "no tokens", (2, 0, 1, 1, 4, 4), has_state=True)


def _ssd_samples(make: Maker) -> Iterator[Sample]:
    yield _ssd(make, "plain", (1, 21, 4, 8, 8, 8), is_plain=True)
    yield _ssd(make, "documents", (1, 35, 1, 16, 12, 6), (18, 0, 17), has_state=True)
    yield _transposed(_ssd(make, "transposed", (2, 9, 2, 8, 4, 6), is_plain=True))


def _on_a_copy(step: Callable[..., Tensor], name: str) -> Callable[..., tuple[Tensor, Tensor]]:
    def stepping(*args: Tensor, initial_state: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
        return step(*args, state := initial_state.detach().clone(), **options).detach(), state.detach()

    stepping.__name__ = name
    return stepping


def _delta_step(*tensors: Any, normalize_qk: bool = False) -> Tensor:
    options = Options(True, normalize_qk, tensors[0].shape[2] ** -0.5)
    return reference.step(*tensors[:5], None, tensors[5], options)  # type: ignore[call-arg]


def _ssd_step(*tensors: Any, D: Tensor, dt_bias: Tensor, dt_softplus: bool) -> Tensor:
    x, dt, A, B, C, state = tensors
    dt = reference.time_steps(dt, dt_bias, dt_softplus, (0, torch.inf))
    return reference.step(C, B, x, dt * A, dt, D, state.mT, SSD)


def _step_samples(sample: Callable[..., Sample], make: Maker, **options: Any) -> Iterator[Sample]:
    yield sample(make, "plain", (2, 2, 4, 16, 16), has_state=True, **options)
    yield _transposed(sample(make, "transposed", (3, 1, 3, 10, 21), has_state=True))


def _workloads(
    sample: Callable[..., Sample], shapes: dict[str, Any], **options: Any
) -> dict[str, list[Workload]]:
    def workload(shape: Shape) -> Workload:
        *leading, key_heads, heads, dim, value_dim = shape
        name = f"{' x '.join(map(str, leading))} x ({key_heads} x {dim}, {heads} x {value_dim})"
        tokens, row = (
            leading[0] * (leading[1] if leading[1:] else 1),
            2 * (key_heads * dim + heads * value_dim),
        )
        states = 0 if leading[1:] else 16 * tokens * heads * dim * value_dim
        return Workload(
            name,
            partial(sample, label="", shape=shape, **options),
            tokens * row,
            2 * tokens * row - tokens * heads * value_dim,
            fixed_bytes=states,
        )

    return {size: [*map(workload, each)] for size, each in shapes.items()}


_DELTA = {
    "gpu": [(1, 8192, 16, 32, 128, 128)],
    "models": [(4, 2048, 16, 16, 128, 128), (2, 2048, 30, 30, 96, 192)],
}
_DELTA |= {"cpu": [(1, 1024, 16, 16, 128, 128)], "token": [(1, 1, 16, 16, 128, 128)]}
_SSD = {"gpu": [(1, 8192, 8, 128, 128, 64)], "models": [(4, 2048, 1, 48, 128, 64)]}
_SSD |= {"cpu": [(1, 1024, 1, 24, 128, 64)], "token": [(1, 1, 1, 24, 128, 64)]}
_STEPS = {
    "gpu": [(256, 16, 32, 128, 128)],
    "models": [(1, 8, 64, 128, 64)],
    "cpu": [(8, 16, 16, 128, 128)],
    "token": [(1, 16, 16, 128, 128)],
}
_STEP_ENTRIES: tuple[Any, ...] = (
    (scan.gated_delta_step, _delta_step, _delta, {"normalize_qk": True}),
    (scan.ssd_step, _ssd_step, _ssd, {}),
)
ENTRIES = (
    Entry(
        scan.gated_delta_rule,
        reference.gated_delta_rule,
        _delta_samples,
        _workloads(_delta, _DELTA, normalize_qk=True),
        trained_keywords=("initial_state",),
        composite=True,
        many_tiles=lambda make: _delta(make, "", (1, 20, 2, 4, 8, 8), (3, 17)),
    ),
    Entry(
        scan.ssd_scan,
        reference.ssd_scan,
        _ssd_samples,
        _workloads(_ssd, _SSD),
        trained_keywords=("D", "dt_bias", "initial_state"),
        composite=True,
    ),
    *(
        Entry(
            _on_a_copy(step, step.__name__),
            _on_a_copy(plain, step.__name__),
            partial(_step_samples, sample, **options),
            _workloads(sample, _STEPS, has_state=True, **options),
            differentiable=False,
            composite=True,
            many_tiles=partial(sample, label="", shape=(3, 1, 2, 4, 4), has_state=True),
        )
        for step, plain, sample, options in _STEP_ENTRIES
    ),
)
