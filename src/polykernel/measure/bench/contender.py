"""One implementation of an operator, bound to its inputs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...ops.catalogue import Place, Sample, is_variable
from ..clocks import Call


class Contender:
    """Calls `function`, and with `upstream` gradients its backward too.

    The arguments at `needs` get a gradient. A function that `overwrites` its inputs or its upstream
    gradients works on copies, which `refresh` fills again.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        sample: Sample,
        upstream: Sequence[Tensor] = (),
        needs: Sequence[Place] = (),
        *,
        overwrites: bool = False,
    ) -> None:
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._overwrites = overwrites
        self._upstream = [self._own(gradient) for gradient in upstream]
        sample = sample.map(self._own)
        self._leaves = [sample.arguments[place].requires_grad_() for place in needs if upstream]
        self._forward = partial(function, *sample.args, **sample.kwargs)

    @property
    def call(self) -> Call:
        """What is timed. Forward alone has no Python of ours around it."""
        return self._forward_and_backward if self._upstream else self._forward

    def results(self) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs and gradients of one call on fresh inputs."""
        self.refresh()
        outputs, gradients = self._forward_and_backward() if self._upstream else (self._forward(), ())
        outputs = [outputs] if isinstance(outputs, Tensor) else outputs
        return [output.detach() for output in outputs], list(gradients)

    def refresh(self) -> None:
        for copy, original in self._copies:
            copy.copy_(original)

    def stayed_finite(self) -> bool:
        return all(bool(copy.isfinite().all()) for copy, _ in self._copies)

    def _forward_and_backward(self) -> tuple[Any, Sequence[Tensor]]:
        outputs = self._forward()
        variables = outputs if isinstance(outputs, Tensor) else list(filter(is_variable, outputs))
        return outputs, torch.autograd.grad(variables, self._leaves, self._upstream)

    def _own(self, tensor: Tensor) -> Tensor:
        if self._overwrites:
            self._copies.append((tensor.clone(), tensor))
            return self._copies[-1][0].detach()
        return tensor.detach()
