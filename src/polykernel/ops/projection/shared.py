"""Several linear layers on one input. Its gradient is summed by the products themselves."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._library import autograd_apply
from .conditions import is_ordinary_backward
from .linear import apply_linear, autocast_dtype, cast, rows_of

# Making an input again costs a launch. For a smaller one, whose step waits for the host, that is too dear.
FEWEST_REMADE_ELEMENTS = 1 << 24


class Recipe:
    """`make(*tensors, *options)` gives a tensor again, cheaply, from what autograd keeps anyway."""

    def __init__(self, make: Callable[..., Tensor], tensors: Sequence[Any], options: Sequence[Any]) -> None:
        self.make, self.tensors, self.options = make, tensors, options


def offer_recipe(
    first_output: Tensor, make: Callable[..., Tensor], tensors: Sequence[Any], options: Sequence[Any]
) -> Recipe | None:
    """Let `project_shared` remake this output of an operator, for as long as the caller keeps the result.

    That must be no longer than its own forward: FSDP may have freed its weights when other modules'
    backward runs.
    """
    if first_output.numel() < FEWEST_REMADE_ELEMENTS or not hasattr(first_output.grad_fn, "__dict__"):
        return None
    recipe = Recipe(make, tensors, options)
    vars(first_output.grad_fn)["recipe"] = weakref.ref(recipe)
    return recipe


def project_shared(x: Tensor, parameters: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    """`linear(x, weight, bias)` for each weight and bias, which alternate in `parameters`."""
    offer = getattr(x.grad_fn, "recipe", None)
    recipe = offer() if offer and x.output_nr == 0 and x._version == 0 else None
    if dtype := autocast_dtype(x):
        x, parameters = x.to(dtype), cast(parameters, dtype)
    outputs: tuple[Tensor, ...] = _apply(recipe, x, *parameters)
    return outputs


def _forward(ctx: Any, recipe: Recipe | None, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
    weights = parameters[::2]
    sources = () if not any(ctx.needs_input_grad[2::2]) else recipe.tensors if recipe else (x,)
    ctx.save_for_backward(*weights, *sources)
    ctx.set_materialize_grads(False)
    ctx.call = (recipe.make, recipe.options, x.shape) if recipe else (None, (), x.shape)
    return tuple(map(apply_linear, [x] * len(weights), weights, parameters[1::2]))


def _backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    (make, options, shape), saved, needs = ctx.call, ctx.saved_tensors, ctx.needs_input_grad
    weights, sources = saved[: len(grads)], saved[len(grads) :]
    in_place, d_x = is_ordinary_backward(grads), None
    if sources:
        x = rows_of(make(*sources, *options).to(weights[0].dtype) if make else sources[0])
    gradients: list[Tensor | None] = []
    for grad, weight, needs_weight, needs_bias in zip(grads, weights, needs[2::2], needs[3::2], strict=True):
        if grad is None:
            gradients += (None, None)
            continue
        grad = rows_of(grad)
        gradients += (torch.mm(grad.t(), x) if needs_weight else None, grad.sum(0) if needs_bias else None)
        if d_x is None:
            d_x = torch.mm(grad, weight)
        else:
            d_x = d_x.addmm_(grad, weight) if in_place else torch.addmm(d_x, grad, weight)
    return None, None if d_x is None else d_x.view(shape), *gradients


_apply = autograd_apply("shared_projection", _forward, _backward)
