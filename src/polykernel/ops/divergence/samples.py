"""The divergence's entry in the catalogue."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._samples import Entry, Maker, Sample, Workload
from . import linear_divergence, reference


def _heads(make: Maker, *tokens: int, hidden: int = 16, classes: int = 50) -> tuple[Tensor, ...]:
    return make(*tokens, hidden), make(classes, hidden) / 2, make(*tokens, 24), make(classes, 24) / 3


def _mask(make: Maker, tokens: int) -> Tensor:
    return torch.arange(tokens, device=make.device) % 3 != 1


def _samples(make: Maker) -> Iterator[Sample]:
    yield Sample("plain", _heads(make, 2, 3, classes=64))
    yield Sample("one token", _heads(make), {"beta": 1.0})
    yield Sample("odd sizes", _heads(make, 5, hidden=13, classes=37), {"beta": 0.5})
    yield Sample("transposed", (make(16, 5).T, make(16, 24).T / 2, make(8, 5).T, make(8, 24).T))
    yield Sample("several chunks", _heads(make, 7), {"mask": _mask(make, 7), "workspace_bytes": 1500})
    yield Sample("no tokens", _heads(make, 0), {"reduction": "sum"})
    for beta in (0.0, 0.3, 1.0):
        biases = {"linear_bias": make(50), "teacher_bias": make(50), "mask": _mask(make, 9)}
        yield Sample(f"everything, beta {beta}", _heads(make, 9), {**_OPTIONS, **biases, "beta": beta})


_OPTIONS: dict[str, Any] = {"temperature": 1.5, "reduction": "sum", "return_entropy": True}
_OPTIONS |= {"logit_scale": 0.7, "teacher_logit_scale": 1.3, "softcap": 3.0, "teacher_softcap": 5.0}


def _workload(tokens: int, hidden: int, classes: int, **options: Any) -> Workload:
    def build(make: Maker) -> Sample:
        heads = ((make(tokens, hidden).mul_(hidden**-0.5), make(classes, hidden)) for _ in range(2))
        return Sample("", tuple(each for head in heads for each in head), options)

    shape, read = f"{tokens} x {hidden} x {classes}", (tokens + classes) * hidden
    label = "all options" if len(options) > 1 else f"beta {options.get('beta', 0)}"
    return Workload(f"{shape}, {label}", build, 2 * read, 3 * read, 2, _gemms)


def _gemms(sample: Sample, backward: bool) -> Callable[[], object]:
    """The GEMMs alone, into memory that is already there."""
    x, weight, teacher_input, teacher_weight = sample.args
    logits, d_input, d_weight = x @ weight.T, torch.empty_like(x), torch.empty_like(weight)

    def multiply() -> None:
        torch.mm(teacher_input, teacher_weight.T, out=logits)
        torch.mm(x, weight.T, out=logits)
        if backward:
            torch.mm(logits, weight, out=d_input)
            torch.mm(logits.T, x, out=d_weight)

    return multiply


_llama = partial(_workload, 8192, 4096, 128256)
_SIZES = {
    "gpu": [_llama(beta=beta) for beta in (0.0, 0.5, 1.0)],
    "models": [_workload(8192, 1024, 151936), _llama(beta=0.5, **_OPTIONS)],
    "cpu": [_workload(512, 576, 49152)],
    "token": [_workload(1, 576, 4096)],
}
ENTRIES = (
    Entry(
        linear_divergence,
        reference.linear_divergence,
        _samples,
        _SIZES,
        trained_keywords=("linear_bias", "teacher_bias"),
        composite=True,
        many_tiles=lambda make: Sample("", _heads(make, 3, hidden=8, classes=4200), {"beta": 0.5}),
    ),
)
