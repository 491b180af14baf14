"""What derivatives are made of."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._compat.autograd import fast_apply, not_compiled
from .._compat.subclasses import without_subclass_hooks

Item = TypeVar("Item")


@not_compiled
def pull_back(
    function: Callable[..., Any],
    inputs: Sequence[Tensor | None],
    needs: Sequence[bool],
    *grads: Tensor | None,
    allow_unused: bool = False,
) -> list[Tensor]:
    """Autograd's gradients of `function(*inputs)` for the inputs that need one. An unused output has None."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        aliases = [x if x is None or not need else _alias(x) for x, need in zip(inputs, needs, strict=True)]
        wanted = [alias for alias, need in zip(aliases, needs, strict=True) if need and alias is not None]
        result = function(*aliases)
        outputs = zip([result] if isinstance(result, Tensor) else result, grads, strict=False)
        used, upstream = zip(*((output, grad) for output, grad in outputs if grad is not None), strict=True)
        return list(
            torch.autograd.grad(used, wanted, upstream, create_graph=create_graph, allow_unused=allow_unused)
        )


def leaves_of(output: Tensor) -> set[int]:
    """The ids of the tensors that its backward would give a gradient."""
    with without_subclass_hooks():
        nodes, waiting = set(), [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [each for each, _ in node.next_functions]
    return {id(node.variable) for node in nodes if hasattr(node, "variable")}


def spread(gradients: Sequence[Item], needs: Sequence[bool]) -> Sequence[Item | None]:
    """The gradients that were asked for, with None in the places of the others."""
    if len(gradients) == len(needs):
        return gradients
    remaining = iter(gradients)
    return [next(remaining) if need else None for need in needs]


def autograd_function(
    name: str, forward: Callable[..., Any], backward: Callable[..., Any]
) -> Callable[..., Any]:
    """The `apply` of an autograd function, for eager calls outside torch.func."""
    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return fast_apply(type(name.title().replace("_", ""), (torch.autograd.Function,), members))


class ByName:
    """Matches a backward operator's parameters with forward's. Any others get None or False."""

    def __init__(self, forward: Sequence[str], tensor_count: int, backward: Sequence[str]) -> None:
        self._forward, self._count, self._backward = forward, tensor_count, backward
        # A tensor's flag has its name or its position.
        self._flags = [
            f"needs_{index if f'needs_{index}' in backward else name}"
            for index, name in enumerate(forward[: self._count])
        ]
        known = ["grad", *forward, *self._flags]
        places = (known.index(n) if n in known else -1 - n.startswith("needs_") for n in backward)
        self._pick = itemgetter(*places)

    def run(
        self, backward: Callable[..., Any], needs: Sequence[bool], options: Sequence[Any], *tensors: Any
    ) -> Any:
        """`tensors` are the incoming gradient and forward's."""
        gradients = backward(*self._pick((*tensors, *options, *needs, False, None)))
        return gradients if len(gradients) == len(needs) else spread(gradients, needs)

    def reference(self, forward: Callable[..., Any], *args: Any) -> list[Tensor]:
        given = dict(zip(self._backward, args, strict=True))
        inputs = [given[name] for name in self._forward]
        tensors, options = inputs[: self._count], inputs[self._count :]
        needs = [given.get(flag, True) for flag in self._flags]
        return pull_back(lambda *tensors: forward(*tensors, *options), tensors, needs, given["grad"])


def _alias(tensor: Tensor) -> Tensor:
    """It keeps two inputs apart even when they are one tensor, or one was computed from the other."""
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()
