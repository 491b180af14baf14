"""When a list of layers runs as CUDA graphs: once a call repeats, and the device is waiting for the host."""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import ref

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_compiling

from ..._compat import subclasses
from ..._compat.autograd import saved_tensors_hooks
from ..._compat.modes import has_function_modes, intercepted
from ..._compat.modules import hooks_of, is_compiled, is_watched
from ..._compat.parallel import FSDP_MANAGED
from ...ops._context import may_wait
from ...ops._plans import tensors_in
from ...recognize.formulas import Refusal
from ..calls import replayed_lazily
from ..padding.copies import has_users_code
from ..recomputation import PASS
from ..record import Outcome, Record, record_of
from . import cuda
from .calls import Form, form_of
from .capture import Buffers, Slot, capture, homes_of_variables
from .node import Graphs, replay
from .purity import Trace
from .snapshot import Names, State, process_settings

KIND = "cuda_graph"
_ENTRY = Outcome(KIND, True, "for training calls that repeat while the device waits for the host")
_FIRST_OF = "first layer of"  # Among its resources, the `Replays` whose graphs begin with it.
_CHANGED = "the call or a setting differed from the capture's"
# Alike calls before the first capture. Each further one needs four times as many, so that few are wasted.
REPEATS, _BACK_OFF = 3, 4
_LAG = 2  # A device that is no more layers behind than this is waiting.
# Tokens times the width squared. From here on an H100 takes as long over a layer as its Python does.
_MOST_WORK = 2**35


class Replays:
    """What one list of layers keeps from call to call."""

    def __init__(self) -> None:
        self.graphs: Graphs | None = None
        self.names: Names | None = None
        self.settings: object = None
        self.witness: object = None
        self.latest: Form | None = None
        self.repeats, self.needed, self.was_waiting = 0, REPEATS, False


def _drop_graphs(replays: Callable[[], Replays | None], _: object) -> None:
    if (kept := replays()) is not None:
        kept.graphs = None


class _Call:
    """One call of the list."""

    def __init__(self, record: Record, layers: Sequence[nn.Module]) -> None:
        self.record, self.layers, self.seen, self.replayed = record, layers, 0, 0
        self.kept: Replays = record.resources.get(KIND) or record.resources.setdefault(KIND, Replays())
        self.graphs: Graphs | None = None
        self.slots: list[Slot] | None = None  # While this call is traced.
        self.trace, self.refusal = Trace(), ""
        self.mark: Any = None
        self.buffers: Any = None
        self.is_served = False

    def begin(self, form: Form, x: Tensor) -> None:
        kept = self.kept
        self.is_served = cuda.has_graphs(x.device) and may_wait(x) and not is_watched(nn.Module)
        self.is_served = self.is_served and x.dim() > 1 and x.numel() * x.shape[-1] < _MOST_WORK
        if not self.is_served:
            return
        kept.repeats, kept.latest = kept.repeats + 1 if form == kept.latest else 1, form
        if kept.graphs and kept.names and form == kept.graphs.slots[0].form:
            is_current = kept.settings == process_settings(x.device) and kept.names.hold()
            self.graphs = kept.graphs if is_current else None
            kept.graphs.copies.clear()
        if not self.graphs and kept.repeats >= kept.needed and kept.was_waiting and not sys.getprofile():
            self.slots, self.buffers = [], Buffers(x.device)

    def route(self, layer: nn.Module, args: Any, kwargs: Any) -> tuple[Graphs, int] | None:
        """The graphs that serve this layer's call, and its place among them."""
        self.seen += 1
        if self.seen > 1 and not self.is_served:
            return None
        if self.seen == max(len(self.layers) - _LAG, 1) and not self.graphs and self.is_served:
            self.mark = cuda.mark(self.kept.latest.device)  # type: ignore[union-attr]
        if self.seen > 1 and not self.graphs:
            return None
        try:
            form, tensors = _form_of(args, kwargs)
        except Refusal:
            self.kept.repeats = 0
            return None
        if self.seen == 1:
            self.begin(form, tensors[0])
        if not self.graphs or (place := self.graphs.places.get(layer)) is None:
            return None
        if (slot := self.graphs.slots[place]).form != form or not slot.state.holds(layer):
            return None
        self.replayed += 1
        return self.graphs, place

    def traced(self, function: Callable[..., Any], layer: nn.Module, args: Any, kwargs: Any) -> Any:
        """The layer's own call, which shows whether its Python has any effect but on the device."""
        assert self.slots is not None
        try:
            _check(layer, self.slots)
            form, tensors = _form_of(args, kwargs)
        except Refusal as refusal:
            self.slots, self.refusal = None, str(refusal)
            return function(layer, *args, **kwargs)
        # Each buffer needs some real call's values for the rehearsal, as it may hold indices.
        inputs = [self.buffers.get(i, x.shape, x.dtype).copy_(x.detach()) for i, x in enumerate(tensors)]
        state = State(layer)
        with self.trace.following():
            result = function(layer, *args, **kwargs)
        self.slots.append(Slot(layer, function, form, state, inputs, homes_of_variables(layer)))
        if self.trace.refusal or not state.holds(layer):
            self.slots, self.refusal = None, self.trace.refusal or "a layer keeps state"
        return result

    def end(self) -> None:
        kept, record = self.kept, self.record
        if self.slots:
            self._capture(self.slots)
        if self.slots or self.refusal:
            kept.repeats, kept.needed = 0, kept.needed * _BACK_OFF
            record.add(_ENTRY)
            record.latest_fallbacks.pop(KIND, None)
            record.latest_fallbacks.update({KIND: self.refusal} if self.refusal else {})
        elif self.replayed and self.replayed == self.seen:
            record.calls[KIND] += 1
            kept.repeats = 0
        elif kept.graphs:
            reasons = record.fallbacks.setdefault(KIND, {})
            reasons[_CHANGED] = reasons.get(_CHANGED, 0) + 1
            if self.graphs and kept.repeats >= kept.needed:  # A layer has changed for good.
                kept.graphs = None
        kept.was_waiting = self.is_served and (self.mark is None or self.mark.query())

    def _capture(self, slots: list[Slot]) -> None:
        kept = self.kept
        kept.graphs = None
        try:
            capture(slots, self.buffers)
        except Refusal as refusal:
            self.refusal = str(refusal)
        except RuntimeError as error:  # The layers' own calls have just worked, and go on doing so.
            self.refusal = f"its capture failed with {type(error).__name__}: {str(error).splitlines()[0]}"
        else:
            kept.graphs, kept.settings = Graphs(slots), process_settings(slots[0].output.device)
            # The graphs go when the weights leave the device, as in `model.cpu()`.
            weight = next(slots[0].layer.parameters())
            kept.witness = ref(weight.untyped_storage(), partial(_drop_graphs, ref(kept)))
            vars(slots[0].layer)["_polykernel"].resources[_FIRST_OF] = ref(kept)
            kept.names = Names(
                self.trace.functions, (each for slot in slots for each in slot.layer.modules())
            )


class _Current(threading.local):
    call: _Call | None = None


_CURRENT = _Current()


@contextmanager
def with_graphs(record: Record, layers: Sequence[nn.Module]) -> Iterator[None]:
    is_alone = threading.current_thread() is threading.main_thread() and not saved_tensors_hooks(False)
    is_wanted = os.environ.get("POLYKERNEL_CUDA_GRAPHS") != "0" and not subclasses.MISSING
    call = _Call(record, layers) if is_alone and is_wanted and not torch.is_anomaly_enabled() else None
    before, _CURRENT.call = _CURRENT.call, call
    try:
        yield
    finally:
        _CURRENT.call = before
    if call is not None:
        call.end()


def replaying(forward: Callable[..., Any]) -> Callable[..., Any]:
    """It goes inside the layer's checkpoint, whose recomputation so takes the same way."""

    def replayed(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return forward(self, *args, **kwargs)
        if (record := record_of(self)) is not None and record.resources:  # The proof's twin has no record.
            _make_room(record.resources, args)
        if not is_grad_enabled():
            return forward(self, *args, **kwargs)
        if (found := replayed_lazily(self, KIND, _route, self, args, kwargs)) is not None:
            tensors = [*tensors_in((*args, *kwargs.values()))]
            return replay(*found, tensors, is_forward=_CURRENT.call is not None)
        if (call := _CURRENT.call) is not None and call.slots is not None and self in call.layers:
            return call.traced(forward, self, args, kwargs)
        return forward(self, *args, **kwargs)

    return replayed


def _route(layer: nn.Module, args: Any, kwargs: Any) -> tuple[Graphs, int] | None:
    call = _CURRENT.call
    return None if call is None or layer not in call.layers else call.route(layer, args, kwargs)


def _make_room(resources: dict[Any, Any], args: Any) -> None:
    """A larger call may need the graphs' memory, in evaluation too."""
    kept = resources[_FIRST_OF]() if _FIRST_OF in resources else None
    if kept and kept.graphs and args and isinstance(args[0], Tensor):
        is_larger = args[0].numel() > kept.graphs.slots[0].inputs[0].numel()
        kept.graphs = None if is_larger else kept.graphs


def _form_of(args: Any, kwargs: Any) -> tuple[Form, list[Tensor]]:
    if intercepted() or has_function_modes():
        raise Refusal("a mode was in force")
    hooks = saved_tensors_hooks(True)
    return form_of(args, kwargs, hooks is not None and hasattr(hooks[0], PASS))


def _check(layer: nn.Module, earlier: Sequence[Slot]) -> None:
    modules = [*layer.modules()]
    if any(map(has_users_code, modules)):
        raise Refusal("a layer has a forward that is not a library's")
    if any(map(hooks_of, modules[1:])) or any(map(is_compiled, modules)):
        raise Refusal("a part of a layer has a hook, or is compiled")
    is_sharded = any(vars(module).get(FSDP_MANAGED) for module in modules)
    if is_sharded or any(type(each) is not nn.Parameter for each in layer.parameters() if each.requires_grad):
        raise Refusal("its weights are sharded, or of a subclass")
    if any(slot.layer is layer for slot in earlier):
        raise Refusal("a layer is called more than once")
