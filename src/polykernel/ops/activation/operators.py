"""The three shapes of activation: of one tensor, of two halves of a tensor, and of separate gate and up."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...runtime.plan import Buffer, Plan
from .._checks import check_number, check_option, check_shape, check_tensor
from .._operator import Operator, Saved, pull_back, spread
from . import layout, reference, sycl

GELU_FUNCTIONS = {"tanh": "gelu_tanh", "none": "gelu"}


class _Activation(Operator):
    """Backward recomputes the activation, so only the inputs are saved."""

    package = __package__
    tensor_count = 1

    def __init__(self, name: str, function: str, tensors: str, options: str = "") -> None:
        self.name, self.function = name, function
        self.schema = f"({tensors}{options}) -> Tensor"
        needs = "".join(f", bool needs_{index}" for index in range(self.tensor_count))
        self.backward_arguments = f"Tensor grad, {tensors}{needs}{options}"
        self._reference = getattr(reference, name)
        self.sycl_source = sycl.SOURCE if function in sycl.FUNCTIONS else None

    def reference(self, *args: Any) -> Any:
        return self._reference(*args)

    def save(self, args: Sequence[Any], result: Any) -> Saved:
        return args[: self.tensor_count], args[self.tensor_count :]

    def differentiate(
        self,
        backward: Callable[..., Sequence[Tensor]],
        grads: Sequence[Any],
        saved: Saved,
        needs: Sequence[bool],
    ) -> Sequence[Tensor | None]:
        needs = needs[: self.tensor_count]
        return spread(backward(grads[0], *saved[0], *needs, *saved[1]), needs)

    def backward_reference(self, *args: Any) -> Sequence[Tensor]:
        grad, inputs, needs, options = self._split(args)
        return pull_back(lambda *tensors: self._reference(*tensors, *options), inputs, needs, grad)

    def _split(self, args: Sequence[Any]) -> tuple[Any, Sequence[Any], Sequence[bool], Sequence[Any]]:
        count = self.tensor_count
        return args[0], args[1 : 1 + count], args[1 + count : 1 + 2 * count], args[1 + 2 * count :]


class Unary(_Activation):
    def __init__(self, name: str, function: str) -> None:
        super().__init__(name, function, "Tensor x")

    def check(self, *args: Any) -> None:
        check_tensor("x", args[0])

    def outputs(self, *args: Any) -> list[Tensor]:
        return [torch.empty_like(args[0])]

    def work(self, plan: Plan, outputs: list[Buffer], *args: Any) -> layout.Forward:
        grid, (x, out) = layout.alike(plan, [args[0]], outputs)
        return layout.Forward(self.function, 0.0, grid, x, None, out)

    def backward_outputs(self, *args: Any) -> list[Tensor]:
        return [torch.empty_like(args[1])]

    def backward_work(self, plan: Plan, outputs: list[Buffer], *args: Any) -> layout.Backward:
        grid, (grad, x, dx) = layout.alike(plan, list(args[:2]), outputs)
        return layout.Backward(self.function, 0.0, grid, grad, x, None, dx, None)


class Packed(_Activation):
    def __init__(self, name: str, function: str, *, gate_first: bool = True) -> None:
        super().__init__(name, function, "Tensor x", ", float threshold" if function == "fatrelu" else "")
        self.gate_first = gate_first

    def check(self, *args: Any) -> None:
        x, *options = args
        check_tensor("x", x, min_dims=1)
        if x.shape[-1] % 2:
            raise ValueError(f"x must have an even last dimension, for two halves; got {tuple(x.shape)}")
        for threshold in options:
            check_number("threshold", threshold)

    def outputs(self, *args: Any) -> list[Tensor]:
        x = args[0]
        return [x.new_empty(*x.shape[:-1], x.shape[-1] // 2)]

    def work(self, plan: Plan, outputs: list[Buffer], *args: Any) -> layout.Forward:
        (x, *options), (out,) = args, outputs
        gate, up = layout.halves(plan, x, gate_first=self.gate_first)
        return layout.Forward(
            self.function, _threshold(options), layout.row_grid(out), gate, up, plan.rows(out)
        )

    def backward_outputs(self, *args: Any) -> list[Tensor]:
        return [args[1].new_empty(args[1].shape)]

    def backward_work(self, plan: Plan, outputs: list[Buffer], *args: Any) -> layout.Backward:
        grad, (x,), _, options = self._split(args)
        inputs = layout.halves(plan, x, gate_first=self.gate_first)
        gradients = layout.halves(plan, outputs[0], gate_first=self.gate_first)
        grid = layout.row_grid(grad)
        return layout.Backward(self.function, _threshold(options), grid, plan.rows(grad), *inputs, *gradients)


class Gated(_Activation):
    tensor_count = 2

    def __init__(self, name: str, function: str) -> None:
        options = ", str approximate" if function == "gelu" else ""
        super().__init__(name, function, "Tensor gate, Tensor up", options)

    def check(self, *args: Any) -> None:
        gate, up, *options = args
        check_tensor("gate", gate)
        check_tensor("up", up, like=gate)
        check_shape("up", up, gate.shape, "like gate")
        for approximate in options:
            check_option("approximate", approximate, GELU_FUNCTIONS)

    def kernels_accept(self, *args: Any) -> bool:
        return bool(args[0].dtype == args[1].dtype)

    def outputs(self, *args: Any) -> list[Tensor]:
        return [torch.empty_like(args[0], dtype=torch.promote_types(args[0].dtype, args[1].dtype))]

    def work(self, plan: Plan, outputs: list[Buffer], *args: Any) -> layout.Forward:
        grid, (gate, up, out) = layout.alike(plan, list(args[:2]), outputs)
        return layout.Forward(self._function(args[2:]), 0.0, grid, gate, up, out)

    def backward_outputs(self, *args: Any) -> list[Tensor]:
        _, (gate, _), needs, _ = self._split(args)
        return [torch.empty_like(gate) for need in needs if need]

    def backward_work(self, plan: Plan, outputs: list[Buffer], *args: Any) -> layout.Backward:
        grad, inputs, (needs_gate, needs_up), options = self._split(args)
        grid, (grad, gate, up, *gradients) = layout.alike(plan, [grad, *inputs], outputs)
        d_gate, d_up = gradients[0] if needs_gate else None, gradients[-1] if needs_up else None
        return layout.Backward(self._function(options), 0.0, grid, grad, gate, up, d_gate, d_up)

    def _function(self, options: Sequence[str]) -> str:
        return GELU_FUNCTIONS[options[0]] if options else self.function


def _threshold(options: Sequence[float]) -> float:
    return float(options[0]) if options else 0.0
