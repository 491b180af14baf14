"""A gated MLP of `Group`s as one autograd node, which saves neither the product nor, in tiles, its factors.

As in `grouped`, a checkpoint's recomputation stops before the last projection. With tiles it stops before all
three, and so backward's own recomputation of the factors costs nothing more.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled

from ..._compat.autograd import not_compiled
from ..._compat.engine import wanted_gradients
from .._context import dense
from .._gradients import autograd_function
from ..activation.gating import Gating
from ..lora import FusedProducts, Masks
from .conditions import is_plain_backward
from .core import Group
from .grouped import Later, by_reference, finished, hold, let_go
from .linear import rows_of

_MOST_RANK_WITH_DROPOUT = 16  # Beyond it, the fused backward spills.


class Mlp(NamedTuple):
    first: Group | None  # Of the gate and up. With None, the inputs are those factors themselves.
    gating: Gating
    last: Group
    tile: int = 0  # The tokens that go through all of it at a time, if not all.
    is_fused: bool = False  # Whether the activation's kernels add the adapters' products on both its sides.

    @property
    def groups(self) -> list[Group]:
        return [self.last] if self.first is None else [self.first, self.last]


def can_fuse(first: Group, last: Group) -> bool:
    """The fused backward never stores the activation, which a last weight's gradient would need."""
    before, after, weight = first.products, last.products, last.variables[0]
    if not (isinstance(before, FusedProducts) and isinstance(after, FusedProducts)):
        return False
    is_alike = (before.sizes.rank, before.sizes.dtype) == (after.sizes.rank, after.sizes.dtype)
    fits = after.sizes.rank <= _MOST_RANK_WITH_DROPOUT or not last.has_dropout
    return is_alike and fits and len(first.members) == 2 and (weight is None or not weight.requires_grad)


def run_mlp(mlp: Mlp, *inputs: Tensor) -> Tensor:
    """For inputs of the groups' dtype."""
    later: Later = []
    if not is_grad_enabled():
        return finished(_start(mlp, inputs, later)[0], later)  # type: ignore[no-any-return]
    variables = [*mlp.first.variables, *mlp.last.variables] if mlp.first else mlp.last.variables
    return finished(_apply(*inputs, mlp, later, *variables), later, mlp.groups)  # type: ignore[no-any-return]


def _start(mlp: Mlp, inputs: Sequence[Tensor], later: Later) -> tuple[Tensor, list[Any]]:
    """The empty output; and the first group's narrow products, all masks, and any factors."""
    (first, _, last, tile, is_fused), x = mlp, inputs[0]
    count, factors, state = x.shape[:-1].numel(), [*inputs], []
    if first is not None and tile:
        factors, state = [], [*[None] * first.products.count, *first.draw(count, x)]
    elif first is not None:
        rows, factors = rows_of(x), first.empty_outputs((count,), x)
        state = [*(narrow := first.narrow(rows, masks := first.draw(count, x))), *masks]
        first.write(factors, rows, () if is_fused else narrow)
    (output,), masks = last.empty_outputs(x.shape[:-1], x), last.draw(count, x)
    saved = [*state, *masks, *(factors if first is not None else ())]
    later.append(partial(_write, mlp, rows_of(output), inputs, saved))
    return output, saved


class _Tile(NamedTuple):
    rows: slice
    x: Any
    narrow: Sequence[Tensor]
    first_masks: Masks
    factors: list[Tensor]
    last_masks: Masks


def _tiles(mlp: Mlp, inputs: Sequence[Tensor], saved: list[Any]) -> Iterator[_Tile]:
    first, size = mlp.first, mlp.tile
    narrow, first_masks, last_masks, factors = _unpacked(mlp, saved)
    saved.clear()  # So that the caller can free the factors.
    if first is None or not size:
        factors = factors or [*map(rows_of, inputs)]
        yield _Tile(slice(None), first and rows_of(inputs[0]), narrow, first_masks, factors, last_masks)
        return
    whole = rows_of(inputs[0])
    for begin in range(0, len(whole), size):
        x = whole[rows := slice(begin, begin + size)]
        masks = [[each if each is None else each[rows] for each in of] for of in (first_masks, last_masks)]
        factors = first.empty_outputs(x.shape[:1], x)
        own = first.narrow(x, masks[0], is_tile=True)
        first.write(factors, x, () if mlp.is_fused else own)
        yield _Tile(rows, x, own, masks[0], factors, masks[1])


def _unpacked(mlp: Mlp, saved: list[Any]) -> tuple[list[Any], ...]:
    count, masks = (mlp.first.products.count, len(mlp.first.members)) if mlp.first else (0, 0)
    end = count + masks + len(mlp.last.members)
    return saved[:count], saved[count : count + masks], saved[count + masks : end], saved[end:]


def _write(mlp: Mlp, output: Tensor, inputs: Sequence[Tensor], saved: list[Any]) -> None:
    for tile in _tiles(mlp, inputs, saved):
        if mlp.last.write_gated(rows := output[tile.rows] if mlp.tile else output, mlp.gating, tile.factors):
            continue
        product, narrow = _activation(mlp, tile)
        tile.factors.clear()
        mlp.last.write([rows], product, narrow)
        del product


def _activation(mlp: Any, tile: _Tile) -> tuple[Tensor, Sequence[Tensor]]:
    """With the last group's narrow products."""
    if not mlp.is_fused:
        product = mlp.gating(*tile.factors)
        return product, mlp.last.narrow(product, tile.last_masks, is_tile=bool(mlp.tile))
    product, *narrow = mlp.first.products.gate(
        mlp.gating.formula.function, mlp.last.products, tile.factors, *tile.narrow, *tile.last_masks
    )
    mlp.last.keep(narrow, product, is_tile=bool(mlp.tile))
    return product, narrow


def _forward(ctx: Any, *arguments: Any) -> Tensor:
    count = 1 if type(arguments[1]) is Mlp else 2
    inputs, (mlp, later) = arguments[:count], arguments[count : count + 2]
    output, saved = _start(mlp, inputs, later)
    ctx.mlp, ctx.count = mlp, count
    hold(ctx, *mlp.groups)
    ctx.save_for_backward(*inputs, *saved)
    return output


@not_compiled
def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (grad,), needs, mlp, count = dense((grad,)), wanted_gradients(ctx), ctx.mlp, ctx.count
    saved = [*ctx.saved_tensors]
    inputs, saved = saved[:count], saved[count:]
    for group in ctx.groups:
        group.check_versions()
    if is_plain_backward([grad]):
        found = _gradients(mlp, rows_of(grad), inputs, saved, needs[0], needs[count + 2 :])
    else:
        reference = partial(_reference, mlp, count, *_unpacked(mlp, saved)[1:3])
        found = by_reference(reference, inputs, ctx.groups, needs, [grad])
    let_go(ctx)
    return *found[:count], None, None, *found[count:]


def _gradients(
    mlp: Mlp, grad: Tensor, inputs: Sequence[Tensor], saved: list[Any], needs_x: bool, needs: Sequence[bool]
) -> Sequence[Any]:
    """Of the inputs and the variables. A backward for each tile would tell DDP of a parameter too early."""
    totals, d_x = list[Any](), grad.new_empty(inputs[0].shape) if needs_x and mlp.first else None
    for tile in _tiles(mlp, inputs, saved):
        backward = _fused_backward if mlp.is_fused else _backward_in_steps
        d_factors, d_narrow, found = backward(mlp, tile, grad[tile.rows] if mlp.tile else grad, needs)
        if mlp.first is None:
            return *(each.view(inputs[0].shape) for each in d_factors), *found
        if d_x is not None:
            rows = rows_of(d_x)[tile.rows] if mlp.tile else rows_of(d_x)
            mlp.first.write_input_gradient(rows, d_factors, d_narrow, tile.first_masks)
        del d_factors
        totals = _added(totals, found) if mlp.tile else found
    return d_x, *totals


def _backward_in_steps(mlp: Mlp, tile: _Tile, grad: Tensor, needs: Sequence[bool]) -> tuple[Any, ...]:
    """The gradients of the factors, of the first group's narrow products, and of the variables."""
    (first, gating, last, *_), masks = mlp, tile.last_masks
    middle, d_narrow = len(needs) - len(last.variables), last.products.narrow_gradients([grad])
    d_product = grad.new_empty((grad.shape[0], last.layers[0].weight.shape[1]))
    last.write_input_gradient(d_product, [grad], d_narrow, masks)
    *d_factors, product = gating.gradients_and_result(d_product, *tile.factors)
    tile.factors.clear()
    del d_product
    narrow = last.narrow(product, masks, is_tile=bool(mlp.tile))
    found = last.variable_gradients([grad], product, narrow, d_narrow, masks, needs[middle:])
    del product
    if first is not None:
        d_narrow, masks = first.products.narrow_gradients(d_factors), tile.first_masks
        found[:0] = first.variable_gradients(d_factors, tile.x, tile.narrow, d_narrow, masks, needs[:middle])
    return d_factors, d_narrow, found


def _fused_backward(mlp: Any, tile: _Tile, grad: Tensor, needs: Sequence[bool]) -> tuple[Any, ...]:
    first, last, middle = mlp.first, mlp.last, len(mlp.first.variables)
    narrow = (
        *tile.narrow,
        *(last.kept_narrow or _activation(mlp, tile)[1]),
        *last.products.narrow_gradients([grad]),
    )
    last.write_input_gradient(d_gate := grad.new_empty(tile.factors[0].shape), [grad], (), ())
    wide, masks = (grad, tile.x, d_gate, *tile.factors), (*tile.first_masks, *tile.last_masks)
    d_up, d_narrow, of_first, of_last = first.products.gate_backward(
        mlp.gating.formula.function, last.products, wide, narrow, masks
    )
    tile.factors.clear()
    found = first.with_other_gradients(of_first, (d_gate, d_up), tile.x, needs[:middle])
    return (
        (d_gate, d_up),
        (d_narrow,),
        found + last.with_other_gradients(of_last, [grad], None, needs[middle:]),
    )


def _added(totals: list[Any], found: list[Any]) -> list[Any]:
    if not totals:
        return [each if each is None else each.to(torch.float32) for each in found]
    return [total if total is None else total.add_(each) for total, each in zip(totals, found, strict=True)]


def _reference(mlp: Mlp, count: int, first_masks: Masks, last_masks: Masks, *tensors: Any) -> Tensor:
    factors, middle = tensors[:count], len(tensors) - len(mlp.last.variables)
    if mlp.first is not None:
        factors = (*mlp.first.reference(tensors[0], first_masks, tensors[1:middle]),)
    return mlp.last.reference(mlp.gating(*factors), last_masks, tensors[middle:])[0]


_apply = autograd_function("grouped_mlp", _forward, _backward)
