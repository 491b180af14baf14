"""Linear layers on a few rows, with the norm before them and the gate or residual after, for `generate`."""

from torch import Tensor

from ...runtime import backends
from ...runtime.plan import Buffer, Plan
from .._checks import check_option, check_shape, check_tensor
from .._op import operator
from .._plans import planned
from . import reference
from .reference import GATES, MOST_ROWS, MOST_WEIGHTS

__all__ = ["MOST_ROWS", "MOST_WEIGHTS", "matvec"]


@operator(reference=reference.matvec, runs_anywhere=True)
def matvec(
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor],
    residual: Tensor | None,
    norm_weight: Tensor | None,
    eps: float,
    offset: float,
    casting: str,
    gate: str,
    overlaps: bool,
) -> list[Tensor]:
    """`rms_norm(x) @ weight.T + bias + residual` for each weight, rounded wherever eager code would.

    With a `gate`, the two weights are the gate's and up's, and give one result. It `overlaps` the kernel
    before it, where a chip can, if the caller knows that no recent kernel writes to any weight or bias.
    """
    results = [x.new_empty(len(x), len(each)) for each in weights[: 1 if gate else None]]
    _launch(x, weights, biases, residual, norm_weight, results, (eps, offset, casting), gate, overlaps)
    return results


@matvec.check
def _(
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor],
    residual: Tensor | None,
    norm_weight: Tensor | None,
    eps: float,
    offset: float,
    casting: str,
    gate: str,
    overlaps: bool,
) -> None:
    check_tensor("x", x, min_dims=2)
    check_shape("x", x, (len(x), width := x.shape[-1]), "a matrix")
    check_option("casting", casting, ("llama", "gemma"))
    check_option("gate", gate, ("", *GATES))
    if not 1 <= len(weights) <= MOST_WEIGHTS or len(biases) not in (0, len(weights)):
        raise ValueError(f"weights must have 1 to {MOST_WEIGHTS} matrices, and biases one for each or none")
    for weight in weights:
        check_tensor("weights", weight, like=x, min_dims=2)
        check_shape("weights", weight, (len(weights[0] if gate else weight), width), "as wide as x")
    if (gate and len(weights) != 2) or (residual is not None and len(weights) != (2 if gate else 1)):
        raise ValueError("weights must have two matrices for a gate, and give one result for a residual")
    wanted = [("biases", bias, (len(weight),)) for bias, weight in zip(biases, weights, strict=False)]
    for name, tensor, shape in (
        *wanted,
        ("residual", residual, (len(x), len(weights[0]))),
        ("norm_weight", norm_weight, (width,)),
    ):
        if tensor is not None:
            check_tensor(name, tensor, like=x, dtypes=[x.dtype])
            check_shape(name, tensor, shape, "to fit x and the weights")


def _has_kernel(x: Tensor, weights: list[Tensor], *_: object) -> bool:
    """There is none in C++."""
    is_alike = all(each.dtype == weights[0].dtype for each in weights)
    return is_alike and len(x) <= MOST_ROWS and (not x.is_cpu or backends.forced == "triton")


matvec.accepts(_has_kernel)  # type: ignore[arg-type]


@planned
def _launch(
    plan: Plan,
    x: Buffer,
    weights: list[Buffer],
    biases: list[Buffer],
    residual: Buffer | None,
    norm_weight: Buffer | None,
    results: list[Buffer],
    norm: tuple[float, float, str],
    gate: str,
    overlaps: bool,
) -> None:
    vectors = [each and plan.contiguous(each) for each in (x, norm_weight, residual)]
    dense_weights, dense_biases = [*map(plan.contiguous, weights)], [*map(plan.contiguous, biases)]
    overlaps = overlaps and not plan.copies  # A copy would be the kernel before.
    plan.kernels(__package__).run(plan, *vectors, dense_weights, dense_biases, results, norm, gate, overlaps)
