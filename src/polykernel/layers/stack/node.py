"""A layer's call as one autograd node that replays its graphs."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._compat.autograd import not_compiled
from ..._compat.engine import keeps_graph, wanted_gradients
from ..._compat.versions import have_changed, version_of
from ...ops._context import dense
from ...ops._gradients import autograd_function, pull_back, spread
from ...ops.projection.conditions import is_plain_backward
from ..overwritten import CHANGED
from . import cuda
from .calls import emptied, filled
from .capture import Pool, Slot
from .snapshot import Names, process_settings


class Graphs:
    """Those of one list of layers, in the order of their capture."""

    def __init__(self, slots: Sequence[Slot], pool: Pool, names: Names) -> None:
        self.slots, self.places = slots, {slot.layer: place for place, slot in enumerate(slots)}
        self.pool, self._names, self._settings = pool, names, process_settings(slots[0].output.device)
        self._mark = object()  # The pool must not keep the graphs.
        self.copies: dict[int, tuple[Tensor, object, Tensor]] = {}
        """By id, the latest call's tensors that layers share, each with its version and a copy."""
        self.loaded: dict[int, Tensor] = {}
        """By the id of a buffer, the copy whose values it has."""

    def is_current(self) -> bool:
        """Of what lies outside the layers."""
        return self._settings == process_settings(self.slots[0].output.device) and self._names.hold()

    def copy_of(self, x: Tensor, *, keeps: bool) -> Tensor:
        """The layer itself may not save its positions, which the caller may then overwrite."""
        if (known := self.copies.get(id(x))) is not None and known[1] == version_of(x):
            return known[2]
        copy = x.clone()
        if keeps and not x.is_inference():
            self.copies[id(x)] = x, version_of(x), copy
        return copy

    def overwrite_from(self, place: int) -> None:
        kept = place if self.pool.user is self._mark else 0
        self.pool.owners = {each: owner for each, owner in self.pool.owners.items() if each < kept}
        self.pool.user = self._mark


def replay(graphs: Graphs, place: int, tensors: list[Tensor], *, is_forward: bool) -> Any:
    slot = graphs.slots[place]
    for each in slot.constants:
        tensors[each] = graphs.copy_of(tensors[each], keeps=is_forward)
    # In a checkpoint's recomputation this saves the inputs, and goes no further.
    output = _apply(graphs, place, owner := object(), *tensors, *slot.variables)
    with torch.no_grad():
        _run_forward(graphs, place, owner, tensors)
        output.copy_(slot.output)
    for counter, key, count in slot.counts:
        counter[key] = counter.get(key, 0) + count
    return filled(slot.result, iter((output,)))


def _run_forward(graphs: Graphs, place: int, owner: object, inputs: Sequence[Tensor]) -> None:
    _load(graphs, slot := graphs.slots[place], inputs)
    graphs.overwrite_from(place)
    slot.graphs[0].replay()
    graphs.pool.owners[place] = owner


def _load(graphs: Graphs, slot: Slot, inputs: Sequence[Tensor]) -> None:
    for place, (buffer, x) in enumerate(zip(slot.inputs, inputs, strict=True)):
        # A checkpoint gives a saved tensor back as another object.
        if (loaded := graphs.loaded.pop(id(buffer), None)) is None or loaded.data_ptr() != x.data_ptr():
            buffer.copy_(x)
        if place in slot.constants:
            graphs.loaded[id(buffer)] = x


def _forward(ctx: Any, graphs: Graphs, place: int, owner: object, *tensors: Tensor) -> Tensor:
    slot, ctx.call = graphs.slots[place], (graphs, place, owner)
    ctx.save_for_backward(*tensors[: len(slot.inputs)])
    ctx.random_state = cuda.random_state(slot.output.device) if slot.draws else None
    ctx.versions = None if slot.form.is_checkpointed else [*map(version_of, slot.variables)]
    return torch.empty_like(slot.output)


@not_compiled
def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    inputs, (graphs, place, owner), (grad,) = ctx.saved_tensors, ctx.call, dense((grad,))
    if not keeps_graph():  # A loss that is kept must not keep the graphs.
        ctx.call = None
    variables = (slot := graphs.slots[place]).variables
    if ctx.versions is not None and have_changed(variables, ctx.versions):
        raise RuntimeError(CHANGED)
    drawing = partial(cuda.drawing_from, ctx.random_state, grad.device) if slot.draws else nullcontext
    if not (is_plain_backward([grad]) and slot.state.has_its_memory()):
        with drawing():
            needs = wanted_gradients(ctx)[3:]
            found = pull_back(partial(_by_python, slot), [*inputs, *variables], needs, grad)
        return None, None, None, *spread(found, needs)
    if graphs.pool.owners.get(place) is owner:
        _load(graphs, slot, inputs)
    else:  # Another forward has come between, or this is a second backward.
        with drawing():
            _run_forward(graphs, place, owner, inputs)
    slot.d_output.copy_(grad)
    graphs.overwrite_from(place)
    with drawing():
        slot.graphs[1].replay()
    d_variables: list[Any] = [None] * len(variables)
    for flats, places in slot.d_variables:
        parts = torch.cat(flats).split_with_sizes([*map(Tensor.numel, flats)])
        for each, part in zip(places, parts, strict=True):
            d_variables[each] = part.view_as(variables[each])
    return None, None, None, *(each if each is None else each.clone() for each in slot.d_inputs), *d_variables


def _by_python(slot: Slot, *tensors: Tensor) -> Tensor:
    count, outputs = len(slot.inputs), list[Tensor]()
    emptied(slot.call(tensors[:count], tensors[count:]), outputs)
    return outputs[0]


_apply = autograd_function("layer_graph", _forward, _backward)
