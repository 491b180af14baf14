"""A `Group` of linear layers as one autograd node.

The node saves its tensors before the outputs are computed. A checkpoint's recomputation stops once the last
tensor is saved, and so never makes a layer's last GEMM.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, is_grad_enabled, no_grad

from ..._compat.autograd import not_compiled, saved_tensors_hooks
from ..._compat.engine import keeps_graph, wanted_gradients
from ..._compat.unused_outputs import pass_over_unused
from .._context import dense
from .._gradients import autograd_function, pull_back, spread
from ..lora import Masks
from .conditions import is_plain_backward
from .core import Group
from .linear import rows_of

Later = list[Callable[[], None]]


def project_group(group: Group, x: Tensor) -> Sequence[Tensor]:
    """Each layer's output, for an `x` of the group's dtype."""
    if not is_grad_enabled():
        outputs, _, write = start(group, x)
        write()
        return outputs
    later: Later = []
    return finished(_apply(x, group, later, *group.variables), later, [group])  # type: ignore[no-any-return]


def finished(result: Any, later: Later, groups: Sequence[Group] = ()) -> Any:
    with no_grad():
        later.pop()()
    for group in groups:
        group.after_forward()
    return result


def start(group: Group, x: Tensor) -> tuple[list[Tensor], list[Any], Callable[[], None]]:
    """The outputs, what backward needs beside `x`, and the function that gives the outputs their values."""
    rows, outputs = rows_of(x), group.empty_outputs(x.shape[:-1], x)
    narrow = group.narrow(rows, masks := group.draw(rows.shape[0], x))
    return outputs, [*narrow, *masks], partial(group.write, [*map(rows_of, outputs)], rows, narrow)


def hold(ctx: Any, *groups: Group) -> None:
    """Under hooks, as a checkpoint's, autograd does not look at versions either."""
    ctx.groups = groups
    for group in groups if any(ctx.needs_input_grad) and not saved_tensors_hooks(False) else ():
        group.note_versions()


def let_go(ctx: Any) -> None:
    """A loss that is kept keeps its nodes, which after backward must keep no weight."""
    for group in ctx.groups:
        group.release()
    if not keeps_graph():
        ctx.groups = ctx.mlp = None


def _forward(ctx: Any, x: Tensor, group: Group, later: Later, *_: Any) -> tuple[Tensor, ...]:
    (outputs, state, write), ctx.shape = start(group, x), x.shape
    later.append(write)
    hold(ctx, group)
    ctx.save_for_backward(x if group.reads_input else None, *state)
    ctx.set_materialize_grads(False)
    return tuple(outputs)


@not_compiled
def _backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
    grads, needs = dense(grads), wanted_gradients(ctx)
    if not (used := [grad for grad in grads if grad is not None]):
        return (None,) * len(needs)
    (x, *state), (group,) = ctx.saved_tensors, ctx.groups
    narrow, masks = state[: group.products.count], state[group.products.count :]
    group.check_versions()
    if is_plain_backward(grads):
        matrices = [grad if grad is None else rows_of(grad) for grad in grads]
        d_narrow = group.products.narrow_gradients(matrices)
        rows = x if x is None else rows_of(x)
        found = group.variable_gradients(matrices, rows, narrow, d_narrow, masks, needs[3:])
        if (d_x := used[0].new_empty(ctx.shape) if needs[0] else None) is not None:
            group.write_input_gradient(rows_of(d_x), matrices, d_narrow, masks)
    else:
        x = group.zeros(ctx.shape) if x is None else x
        d_x, *found = by_reference(partial(_reference, group, masks), [x], [group], needs, grads)
    let_go(ctx)
    gradients = d_x, None, None, *found
    if len(used) < len(grads):
        pass_over_unused(ctx, gradients, ctx.needs_input_grad)
    return gradients


def _reference(group: Group, masks: Masks, x: Tensor, *variables: Any) -> list[Tensor]:
    return group.reference(x, masks, variables)


def by_reference(
    function: Callable[..., Any],
    inputs: Sequence[Tensor],
    groups: Sequence[Group],
    needs: Sequence[bool],
    grads: Sequence[Any],
) -> Sequence[Any]:
    """Autograd's gradients of a node's `inputs`, and of the variables that follow two other arguments."""
    tensors = [*inputs, *(each for group in groups for each in group.variables)]
    needs = [*needs[: len(inputs)], *needs[len(inputs) + 2 :]]
    return spread(pull_back(function, tensors, needs, *grads, allow_unused=True), needs)


_apply = autograd_function("grouped_projection", _forward, _backward)
