"""The update's entry in the catalogue, whose tools take functions that write to no argument."""

from collections.abc import Callable, Iterator

from torch import Tensor

from .._samples import Entry, Maker, Sample, Workload
from . import CHUNK, adamw_step, factors, reference, squared_norm

_FACTORS = factors(3, 0.1, 0.9, 0.95, 1e-8, 0.1, maximize=False)


def _on_copies(
    step: Callable[..., None], squared: Callable[..., Tensor]
) -> Callable[..., tuple[Tensor, ...]]:
    def adamw(
        param: Tensor,
        grad: Tensor,
        exp_avg: Tensor,
        exp_avg_sq: Tensor,
        *,
        clips: bool = False,
        stochastic: bool = False,
    ) -> tuple[Tensor, ...]:
        param, exp_avg, exp_avg_sq = (x.detach().clone() for x in (param, exp_avg, exp_avg_sq))
        scale = squared([grad.detach()]).rsqrt() if clips else None
        step([param], [grad.detach()], [exp_avg], [exp_avg_sq], [], scale, stochastic, 7, *_FACTORS)
        return param, exp_avg, exp_avg_sq

    return adamw


def _sample(make: Maker, label: str, *shape: int, **options: bool) -> Sample:
    return Sample(label, (make(*shape), make(*shape), make(*shape), make(*shape).abs_().add_(0.1)), options)


def _samples(make: Maker) -> Iterator[Sample]:
    yield _sample(make, "plain", 6, 64)
    yield _sample(make, "odd size", 3, 37)
    yield _sample(make, "one element", 1)
    yield _sample(make, "transposed", 24, 5).map(lambda x: x.T)
    yield _sample(make, "one element in", 81).map(lambda x: x[1:])
    yield _sample(make, "clipped", 3, 37, clips=True)
    yield _sample(make, "stochastic", 3, 37, stochastic=True)


def _workload(rows: int) -> list[Workload]:
    """The copies move 6 elements for each parameter, the update 7 and the norm 1."""

    def workload(label: str, moved: int, **options: bool) -> Workload:
        shape = f"{rows} x 4096, on copies{label}"
        return Workload(shape, lambda make: _sample(make, "", rows, 4096, **options), moved * rows * 4096, 0)

    return [
        workload("", 13),
        workload(", clipped", 14, clips=True),
        workload(", clipped, stochastic", 14, clips=True, stochastic=True),
    ]


ENTRIES = (
    Entry(
        _on_copies(adamw_step, squared_norm),
        _on_copies(reference.adamw_step, reference.squared_norm),
        _samples,
        {"gpu": _workload(32768), "models": _workload(4096), "cpu": _workload(512), "token": _workload(1)},
        differentiable=False,
        composite=True,
        many_tiles=lambda make: _sample(make, "", 3 * CHUNK + 5, clips=True),
    ),
)
