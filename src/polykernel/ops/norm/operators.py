"""rms_norm, add_rms_norm and layer_norm: three signatures over one forward and one backward."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...runtime.plan import Buffer, Plan
from .._checks import check_number, check_option, check_shape, check_tensor
from .._operator import Operator, Saved, pull_back, spread
from . import layout, reference

CASTINGS = ("llama", "gemma")
RMS_OPTIONS = "float eps, float offset, str casting"

Differentiator = Callable[..., Sequence[Tensor]]


class _Norm(Operator):
    package = __package__

    def __init__(self, name: str, tensors: str, options: str, results: str = "Tensor") -> None:
        self.name = name
        self.schema = f"({tensors}, {options}) -> {results}"
        self.backward_arguments = (
            "Tensor grad, Tensor? grad_total, Tensor x, Tensor? weight, Tensor? bias, "
            f"bool needs_x, bool needs_weight, bool needs_bias, {options}"
        )

    def formula(self, *options: Any) -> layout.Formula:
        eps, offset, casting = options
        return layout.Formula(float(eps), float(offset), rounds_first=casting == "llama")

    def normalise(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, *options: Any) -> Tensor:
        return reference.rms_norm(x, weight, *options)

    def backward_reference(self, *args: Any) -> Sequence[Tensor]:
        grad, grad_total, *inputs = args[:5]
        needs, options = args[5:8], args[8:]
        gradients = pull_back(lambda *tensors: self.normalise(*tensors, *options), inputs, needs, grad)
        if grad_total is not None and needs[0]:
            gradients[0] = gradients[0] + grad_total
        return gradients

    def backward_outputs(self, *args: Any) -> list[Tensor]:
        return [
            tensor.new_empty(tensor.shape) for tensor, need in zip(args[2:5], args[5:8], strict=True) if need
        ]

    def backward_work(self, plan: Plan, outputs: list[Buffer], *args: Any) -> layout.Backward:
        grad, grad_total, x, weight, _ = args[:5]
        dx, d_weight, d_bias = spread(outputs, args[5:8])
        return layout.Backward(
            self.formula(*args[8:]),
            *_extent(x),
            grad=plan.rows(grad),
            grad_total=plan.rows(grad_total) if grad_total and dx else None,
            x=plan.rows(x),
            weight=weight and plan.unit_stride(weight),
            dx=dx,
            d_weight=d_weight,
            d_bias=d_bias,
        )

    def _work(
        self, plan: Plan, outputs: list[Buffer], inputs: Sequence[Any], *options: Any
    ) -> layout.Forward:
        x, residual, weight, bias = inputs
        return layout.Forward(
            self.formula(*options),
            *_extent(x),
            x=plan.rows(x),
            residual=residual and plan.rows(residual),
            weight=weight and plan.unit_stride(weight),
            bias=bias and plan.unit_stride(bias),
            out=outputs[0],
            total=outputs[1] if residual else None,
        )


class RmsNorm(_Norm):
    def __init__(self) -> None:
        super().__init__("rms_norm", "Tensor x, Tensor? weight", RMS_OPTIONS)

    def check(self, *args: Any) -> None:
        _check_rms(*args)

    def reference(self, *args: Any) -> Any:
        return reference.rms_norm(*args)

    def outputs(self, *args: Any) -> list[Tensor]:
        x, weight, _, _, casting = args
        return [x.new_empty(x.shape, dtype=rms_dtype(x.dtype, weight, casting))]

    def work(self, plan: Plan, outputs: list[Buffer], *args: Any) -> layout.Forward:
        return self._work(plan, outputs, (args[0], None, args[1], None), *args[2:])

    def save(self, args: Sequence[Any], result: Any) -> Saved:
        return args[:2], args[2:]

    def differentiate(
        self, backward: Differentiator, grads: Sequence[Any], saved: Saved, needs: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        needs = needs[:2]
        return spread(backward(grads[0], None, *saved[0], None, *needs, False, *saved[1]), needs)


class AddRmsNorm(_Norm):
    def __init__(self) -> None:
        tensors = "Tensor x, Tensor residual, Tensor? weight"
        super().__init__("add_rms_norm", tensors, RMS_OPTIONS, "(Tensor, Tensor)")

    def check(self, *args: Any) -> None:
        x, residual, *rest = args
        _check_rms(x, *rest)
        check_tensor("residual", residual, like=x)
        check_shape("residual", residual, x.shape, "like x")

    def reference(self, *args: Any) -> Any:
        return reference.add_rms_norm(*args)

    def outputs(self, *args: Any) -> list[Tensor]:
        x, residual, weight, _, _, casting = args
        dtype = torch.promote_types(x.dtype, residual.dtype)
        return [
            x.new_empty(x.shape, dtype=rms_dtype(dtype, weight, casting)),
            x.new_empty(x.shape, dtype=dtype),
        ]

    def work(self, plan: Plan, outputs: list[Buffer], *args: Any) -> layout.Forward:
        return self._work(plan, outputs, (*args[:3], None), *args[3:])

    def save(self, args: Sequence[Any], result: Any) -> Saved:
        return (result[1], args[2]), args[3:]

    def constant_outputs(self, *args: Any) -> tuple[int, ...]:
        return () if args[0].requires_grad or args[1].requires_grad else (1,)

    def differentiate(
        self, backward: Differentiator, grads: Sequence[Any], saved: Saved, needs: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        d_total, d_weight = grads[1], None
        if grads[0] is not None:
            wanted = needs[0] or needs[1], needs[2]
            d_total, d_weight = spread(backward(*grads, *saved[0], None, *wanted, False, *saved[1]), wanted)
        return d_total if needs[0] else None, d_total if needs[1] else None, d_weight


class LayerNorm(_Norm):
    def __init__(self) -> None:
        super().__init__("layer_norm", "Tensor x, Tensor? weight, Tensor? bias", "float eps")

    def formula(self, *options: Any) -> layout.Formula:
        return layout.Formula(float(options[0]), centred=True)

    def normalise(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, *options: Any) -> Tensor:
        return reference.layer_norm(x, weight, bias, *options)

    def check(self, *args: Any) -> None:
        x, weight, bias, eps = args
        _check_common(x, weight, eps)
        _check_parameter("bias", bias, x)

    def reference(self, *args: Any) -> Any:
        return reference.layer_norm(*args)

    def outputs(self, *args: Any) -> list[Tensor]:
        return [args[0].new_empty(args[0].shape)]

    def work(self, plan: Plan, outputs: list[Buffer], *args: Any) -> layout.Forward:
        return self._work(plan, outputs, (args[0], None, args[1], args[2]), args[3])

    def save(self, args: Sequence[Any], result: Any) -> Saved:
        return args[:3], args[3:]

    def differentiate(
        self, backward: Differentiator, grads: Sequence[Any], saved: Saved, needs: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        needs = needs[:3]
        return spread(backward(grads[0], None, *saved[0], *needs, *saved[1]), needs)


def _extent(x: Buffer) -> tuple[int, int]:
    return x.numel // x.shape[-1], x.shape[-1]


def rms_dtype(dtype: torch.dtype, weight: Tensor | Buffer | None, casting: str) -> torch.dtype:
    return torch.promote_types(dtype, weight.dtype) if weight is not None and casting == "llama" else dtype


def _check_rms(x: Tensor, weight: Tensor | None, eps: float, offset: float, casting: str) -> None:
    _check_common(x, weight, eps)
    check_number("offset", offset)
    check_option("casting", casting, CASTINGS)


def _check_common(x: Tensor, weight: Tensor | None, eps: float) -> None:
    check_tensor("x", x, min_dims=1)
    _check_parameter("weight", weight, x)
    check_number("eps", eps, minimum=0.0)


def _check_parameter(name: str, value: Tensor | None, x: Tensor) -> None:
    if value is not None:
        check_tensor(name, value, like=x)
        check_shape(name, value, x.shape[-1:], "like the last dimension of x")
