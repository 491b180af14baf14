"""The gated activations by name, for a caller who fuses one with the GEMM after it."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ...runtime.plan import Buffer, Plan
from .._op import OPERATORS
from .._plans import planned
from .layout import Formula, plan_backward


@dataclass(frozen=True)
class Gating:
    """Its tensors are the gate and up, or one that holds both."""

    operator: str
    formula: Formula
    options: tuple[str, ...] = ()

    def __call__(self, *tensors: Tensor) -> Tensor:
        result: Tensor = OPERATORS[self.operator](*tensors, *self.options)
        return result

    def gradients(self, grad: Tensor, *tensors: Tensor) -> list[Tensor]:
        backward = OPERATORS[f"{self.operator}_backward"]
        gradients: list[Tensor] = backward(grad, *tensors, *[True] * len(tensors), *self.options)
        return gradients

    def gradients_and_result(self, grad: Tensor, *tensors: Tensor) -> Sequence[Tensor]:
        """In one pass, on plain tensors outside autograd. The result comes last."""
        return _gradients_and_result(self.formula, grad, *tensors)


@planned
def _gradients_and_result(
    plan: Plan, formula: Formula, grad: Buffer, x: Buffer, up: Buffer | None = None
) -> list[Buffer]:
    d_x, d_up = plan.empty(x.shape, x.dtype), up and plan.empty(x.shape, x.dtype)
    result = plan.empty(grad.shape, grad.dtype)
    plan_backward(plan, formula, grad, x, up, d_x, d_up, result)
    return [d_x, d_up, result] if d_up else [d_x, result]


# By activation. The packed ones are by whether the gate is the first half, too.
SPLIT = {
    "silu": Gating("swiglu", Formula("silu")),
    "gelu": Gating("geglu", Formula("gelu"), ("none",)),
    "gelu_tanh": Gating("geglu", Formula("gelu_tanh"), ("tanh",)),
}
PACKED = {
    **{(name, True): Gating(f"{name}_and_mul", Formula(name, packed=True)) for name in SPLIT},
    ("silu", False): Gating("mul_and_silu", Formula("silu", packed=True, gate_first=False)),
    ("gelu", False): Gating("mul_and_gelu", Formula("gelu", packed=True, gate_first=False)),
}
