"""The operator. Backward recomputes the activation, so only the input is saved."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ...runtime.plan import Buffer, Plan
from .._checks import check_number, check_tensor
from .._operator import Operator, Saved, pull_back
from . import reference
from .layout import Work, work_of


class ClampedSwiglu(Operator):
    name = "clamped_swiglu"
    package = __package__
    schema = "(Tensor x, float alpha, float limit) -> Tensor"
    backward_arguments = "Tensor grad, Tensor x, float alpha, float limit"

    def check(self, *args: Any) -> None:
        x, alpha, limit = args
        check_tensor("x", x, min_dims=1)
        if x.shape[-1] % 2:
            raise ValueError(f"x must have an even last dimension, for its pairs; got {tuple(x.shape)}")
        check_number("alpha", alpha)
        check_number("limit", limit, minimum=0)

    def reference(self, *args: Any) -> Any:
        return reference.clamped_swiglu(*args)

    def outputs(self, *args: Any) -> list[Tensor]:
        x = args[0]
        return [x.new_empty(*x.shape[:-1], x.shape[-1] // 2)]

    def work(self, plan: Plan, outputs: list[Buffer], *args: Any) -> Work:
        x, alpha, limit = args
        return work_of(plan, x, outputs[0], None, alpha, limit)

    def save(self, args: Sequence[Any], result: Any) -> Saved:
        return args[:1], args[1:]

    def differentiate(
        self,
        backward: Callable[..., Sequence[Tensor]],
        grads: Sequence[Any],
        saved: Saved,
        needs: Sequence[bool],
    ) -> Sequence[Tensor | None]:
        return backward(grads[0], *saved[0], *saved[1])

    def backward_reference(self, *args: Any) -> Sequence[Tensor]:
        grad, x, *options = args
        return pull_back(lambda x: reference.clamped_swiglu(x, *options), [x], [True], grad)

    def backward_outputs(self, *args: Any) -> list[Tensor]:
        return [args[1].new_empty(args[1].shape)]

    def backward_work(self, plan: Plan, outputs: list[Buffer], *args: Any) -> Work:
        grad, x, alpha, limit = args
        return work_of(plan, x, grad, outputs[0], alpha, limit)
