"""AdamW's update of many tensors in one launch, and their norm in another. `polykernel.optim` uses them."""

import torch
from torch import Tensor

from ...runtime.plan import Buffer, Plan, Scalar
from .._op import operator
from .._plans import RuntimeFloat, RuntimeInt, planned
from . import reference
from .reference import Moments
from .table import CHUNK as CHUNK
from .table import tabulate


def factors(
    step: float, lr: float, beta1: float, beta2: float, eps: float, weight_decay: float, maximize: bool
) -> tuple[float, float, float, float, float, float, float, float]:
    """The operator's scalars for step number `step`, from float64 arithmetic."""
    decay, grad_weight = 1.0 - lr * weight_decay, beta1 - 1.0 if maximize else 1.0 - beta1
    correction, step_size = (1.0 - beta2**step) ** -0.5, lr / (1.0 - beta1**step)
    return decay, beta1, grad_weight, beta2, 1.0 - beta2, correction, eps, step_size


@operator(reference=reference.adamw_step, mutates=["params", *Moments._fields])
def adamw_step(
    params: list[Tensor],
    grads: list[Tensor],
    exp_avg: list[Tensor],
    exp_avg_sq: list[Tensor],
    max_exp_avg_sq: list[Tensor],
    scale: Tensor | None,
    stochastic: bool,
    seed: RuntimeInt,
    decay: RuntimeFloat,
    beta1: RuntimeFloat,
    grad_weight: RuntimeFloat,
    beta2: RuntimeFloat,
    square_weight: RuntimeFloat,
    correction: RuntimeFloat,
    eps: RuntimeFloat,
    step_size: RuntimeFloat,
) -> None:
    """`scale` is one fp32 number that multiplies the gradients. `seed` is below 2^31."""
    scalars = [seed, decay, beta1, grad_weight, beta2, square_weight, correction, eps, step_size]
    _launch([params, grads, exp_avg, exp_avg_sq, max_exp_avg_sq], scale, stochastic, scalars)


def _are_alike(params: list[Tensor], *others: object) -> bool:
    """Whether each parameter's tensors are one run of memory, in the same order and dtype."""
    lists = [each for each in others if isinstance(each, list) and each]
    return all(
        (param.is_contiguous() or param.permute(param.dim_order()).is_contiguous())
        and all(_layout(tensor) == _layout(param) and tensor.dtype == params[0].dtype for tensor in tensors)
        for param, *tensors in zip(params, *lists, strict=True)
    )


@operator(reference=reference.squared_norm)
def squared_norm(tensors: list[Tensor]) -> Tensor:
    return _squares_by_chunk(tensors).sum()


@squared_norm.fake
def _(tensors: list[Tensor]) -> Tensor:
    return tensors[0].new_empty((), dtype=torch.promote_types(tensors[0].dtype, torch.float32).to_real())


adamw_step.accepts(_are_alike)  # type: ignore[arg-type]
squared_norm.accepts(lambda tensors: not tensors[0].is_complex() and _are_alike(tensors))


def _layout(x: Tensor) -> object:
    return x.device, x.shape, [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]


@planned
def _launch(
    plan: Plan, lists: list[list[Buffer]], scale: Buffer | None, stochastic: bool, scalars: list[Scalar]
) -> None:
    stochastic &= lists[0][0].dtype == torch.bfloat16
    plan.kernels(__package__).run(plan, tabulate(plan, lists), scale, stochastic, scalars)


@planned
def _squares_by_chunk(plan: Plan, tensors: list[Buffer]) -> Buffer:
    table = tabulate(plan, [tensors])
    plan.kernels(__package__).run_squares(plan, table, sums := plan.empty((table.chunks,), torch.float32))
    return sums
