"""Capturing each layer's forward and backward as two CUDA graphs.

All graphs share one pool, and the buffers through which tensors enter. So a graph may overwrite the saved
activations of the layers after its own, and a backward those of its own too. Its results stay in the pool,
and are copied out before another graph runs. The graphs of other sizes share the pool too.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..._compat.modules import own_parameters
from ...ops._gradients import leaves_of
from ...recognize.formulas import Refusal
from ...runtime.collector import gc_disabled
from ..attention.layout import CAPTURE
from ..record import Record, counters_of, record_of, uncounted
from .calls import Form, emptied, layouts_in
from .cuda import Recorder, borrowed, drawing_from, free_bytes, random_state, side_stream, used_bytes
from .purity import OnDeviceOnly
from .snapshot import State

# The graphs keep their memory for good, so they take only this share of what the steps have left free.
_SHARE_OF_FREE = 1 / 4
_STATE_BYTES = 8  # Adam's, for each weight.
_WORKING_LAYERS = 3  # A backward's temporaries, in units of a layer's saved activations.


@dataclass(eq=False)
class Slot:
    """One layer's call, and its graphs."""

    layer: nn.Module
    function: Callable[..., Any]
    form: Form
    state: State
    inputs: list[Tensor]
    homes: list[tuple[Mapping[str, Any], str]]  # Of the variables, which the slot must not keep alive.
    output: Any = None  # As the gradients, it does not own its memory.
    result: Any = None  # What the layer returns, `emptied`.
    d_output: Any = None
    d_inputs: list[Tensor | None] = field(default_factory=list)
    # For each dtype, the flat gradients of its variables, and those variables' indices.
    d_variables: list[tuple[list[Tensor], list[int]]] = field(default_factory=list)
    graphs: list[Any] = field(default_factory=list)
    draws: bool = False
    saved_bytes: int = 0
    counts: list[tuple[dict[str, int], str, int]] = field(default_factory=list)  # Of the report, in a call.

    @cached_property
    def constants(self) -> list[int]:
        """The places of the inputs after the hidden state that have no gradient."""
        return [i for i, each in enumerate(layouts_in(self.form.values)) if i and not each.requires_grad]

    @property
    def variables(self) -> list[nn.Parameter]:
        return [table[name] for table, name in self.homes]

    def call(self, inputs: Sequence[Tensor], variables: Sequence[Tensor]) -> Any:
        """The layer's Python, with other tensors in place of its variables."""
        (args, kwargs), dtype = self.form.arguments(inputs), self.form.autocast
        # Autocast's cache would outlast the graph.
        casting = torch.autocast(inputs[0].device.type, dtype, enabled=bool(dtype), cache_enabled=False)
        with _swapped(self.layer, dict(zip(map(id, self.variables), variables, strict=True))), casting:
            return self.function(self.layer, *args, **kwargs)


class Pool:
    def __init__(self) -> None:
        self.recorder = Recorder()
        self.needs = [0]
        """The bytes of each capture that was larger than all before, and so could not reuse their blocks."""
        self.owners: dict[int, object] = {}
        """By a layer's place, the call whose activations it has."""
        self.user: object = None
        """What stands for the graphs that made them."""


class Buffers:
    def __init__(self, device: torch.device) -> None:
        self._device, self._made = device, dict[object, Tensor]()

    def get(self, role: object, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if (key := (role, *shape, dtype)) not in self._made:
            self._made[key] = torch.zeros(shape, dtype=dtype, device=self._device)
        return self._made[key]


def capture(slots: Sequence[Slot], buffers: Buffers, pool: Pool, like: Sequence[Slot] = ()) -> None:
    """Raises Refusal. It leaves the random state and the report's counts as they were.

    `like` are the same layers' slots for another bucket, which save most of the rehearsal.
    """
    device, records = slots[0].inputs[0].device, [each for slot in slots for each in _records(slot.layer)]
    for slot in slots:  # The gradients alone may be too much, and then no rehearsal is needed.
        slot.saved_bytes = sum(each.nbytes for each in slot.variables)
    _need(slots, pool, free := free_bytes(device))  # While the steps' cached memory counts as taken.
    with _undisturbed(device, records), side_stream(device):
        for slot, other in zip(slots[:-1], like, strict=False):
            _inherit(slot, other, buffers)
        for slot in slots[-1:] if like else slots:
            _rehearse(slot, buffers)
        need = _need(slots, pool, free)
        recorder, backwards = pool.recorder, []
        for slot in slots:
            with recorder.recording(slot.graphs):
                output, backward = _forward(slot)
            slot.output = borrowed(output)
            backwards.append(backward)
            del output, backward
        for slot in reversed(slots):
            with recorder.recording(slot.graphs):
                gradients = backwards.pop()()
            _note(slot, [*map(borrowed, gradients)])
            del gradients
        pool.needs += [need] * (need > pool.needs[-1])


def _need(slots: Sequence[Slot], pool: Pool, free: int) -> int:
    kept = sum(slot.saved_bytes for slot in slots if not slot.form.is_checkpointed)
    need = kept + _WORKING_LAYERS * max(slot.saved_bytes for slot in slots)
    # With accumulation, the optimizer may not have made its state yet.
    state = _STATE_BYTES * sum(each.numel() for slot in slots for each in slot.variables)
    taken, free = sum(pool.needs), free - state
    if need > pool.needs[-1] and taken + need > _SHARE_OF_FREE * (taken + free):
        raise Refusal("its graphs would take too much of the free memory")
    return need


def _inherit(slot: Slot, other: Slot, buffers: Buffers) -> None:
    """Dropping the pads has proven that the layer's Python does not depend on the number of tokens."""
    hidden = slot.inputs[0]
    slot.result, slot.draws, slot.counts = other.result, other.draws, other.counts
    slot.saved_bytes = other.saved_bytes * hidden.numel() // other.inputs[0].numel()
    slot.d_output = buffers.get("d", hidden.shape, other.d_output.dtype)


def can_follow(slots: Sequence[Slot], like: Sequence[Slot]) -> bool:
    """Whether `like` are of the same layers, as they are now, and of calls that differ only in size."""
    return len(slots) == len(like) and all(
        slot.layer is other.layer
        and slot.form.outline == other.form.outline
        and other.output.shape == other.inputs[0].shape
        and other.state.holds(slot.layer)
        for slot, other in zip(slots, like, strict=True)
    )


def _rehearse(slot: Slot, buffers: Buffers) -> None:
    """It fills in the slot, and loads every kernel."""
    device = slot.inputs[0].device
    fixed = [*slot.inputs, *slot.layer.parameters(), *slot.layer.buffers()]
    with OnDeviceOnly(device, fixed):
        (inputs, variables), outputs = _leaves(slot), list[Tensor]()
        slot.result = emptied(slot.call(inputs, variables), outputs)
        if len(outputs) != 1 or not outputs[0].requires_grad or not outputs[0].is_contiguous():
            raise Refusal("its layers return more than a hidden state with a gradient")
        if not leaves_of(outputs[0]) <= {*map(id, inputs), *map(id, variables)}:
            raise Refusal("a layer trains a tensor that is not among its parameters")
        slot.d_output = buffers.get("d", outputs[0].shape, outputs[0].dtype)
        if any(each is None for each in _gradients(slot, outputs.pop(), [*inputs, *variables])):
            raise Refusal("a layer has an input or a weight that gets no gradient")
    used, generator = used_bytes(device), random_state(device)
    output = slot.call(inputs, variables)
    used, slot.draws = used_bytes(device) - used, not generator.equal(random_state(device))
    del output
    counters = counters_of(_records(slot.layer))
    before = [dict(each) for each in counters]
    _forward(slot)[1]()
    for counter, old in zip(counters, before, strict=True):
        slot.counts += [
            (counter, key, n - old.get(key, 0)) for key, n in counter.items() if n != old.get(key, 0)
        ]
    slot.saved_bytes += used


def _leaves(slot: Slot) -> tuple[list[Tensor], list[Tensor]]:
    """New ones: the real variables' nodes belong to another stream, and may have hooks."""
    needs = (each.requires_grad for each in layouts_in(slot.form.values))
    inputs = [x.detach().requires_grad_(need) for x, need in zip(slot.inputs, needs, strict=True)]
    return inputs, [nn.Parameter(each.detach()) for each in slot.variables]


def _forward(slot: Slot) -> tuple[Tensor, Callable[[], Sequence[Tensor]]]:
    """Gives the output and the backward."""
    (inputs, variables), outputs = _leaves(slot), list[Tensor]()
    run = partial(slot.call, inputs, variables)
    # At each replay of its backward, the generator is set back as it was in forward.
    is_checkpointed = slot.form.is_checkpointed
    emptied(
        checkpoint(run, use_reentrant=False, preserve_rng_state=False) if is_checkpointed else run(), outputs
    )
    # Backward needs only the output's node, and its memory can serve the next layer.
    edge = torch.autograd.graph.get_gradient_edge(outputs[0])
    return outputs[0].detach(), partial(_gradients, slot, edge, [*inputs, *variables])


def _gradients(slot: Slot, output: Any, leaves: list[Tensor]) -> Sequence[Tensor]:
    with torch.autocast(slot.d_output.device.type, enabled=False):
        wanted = [each for each in leaves if each.requires_grad]
        found = torch.autograd.grad([output], wanted, [slot.d_output], allow_unused=True)
        return [each if each is None else each.contiguous() for each in found]


def _note(slot: Slot, gradients: list[Tensor]) -> None:
    slot.d_inputs = [
        gradients.pop(0) if each.requires_grad else None for each in layouts_in(slot.form.values)
    ]
    for dtype in dict.fromkeys(each.dtype for each in gradients):
        places = [place for place, each in enumerate(gradients) if each.dtype is dtype]
        slot.d_variables.append(([gradients[place].view(-1) for place in places], places))


def homes_of_variables(layer: nn.Module) -> list[tuple[Mapping[str, Any], str]]:
    tables = (own_parameters(module) for module in layer.modules())
    homes = {
        id(x): (each, name)
        for each in tables
        for name, x in each.items()
        if x is not None and x.requires_grad
    }
    return [*homes.values()]


def _records(layer: nn.Module) -> list[Record]:
    return [record for module in layer.modules() if (record := record_of(module))]


@contextmanager
def _swapped(layer: nn.Module, others: Mapping[int, Tensor]) -> Iterator[None]:
    tables: list[Any] = [own_parameters(module) for module in layer.modules()]
    places = [(table, name, each) for table in tables for name, each in table.items() if id(each) in others]
    try:
        for table, name, each in places:
            table[name] = others[id(each)]
        yield
    finally:
        for table, name, each in places:
            table[name] = each


@contextmanager
def _undisturbed(device: torch.device, records: list[Record]) -> Iterator[None]:
    """A collection might destroy another graph, which a capture forbids."""
    CAPTURE.is_on = True
    try:
        with gc_disabled(), drawing_from(random_state(device), device), uncounted(records):
            yield
    finally:
        CAPTURE.is_on = False
