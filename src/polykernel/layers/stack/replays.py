"""When a list of layers runs as CUDA graphs: once a call repeats, and the device is waiting for the host."""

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
from ...recognize.formulas import Refusal
from ..attention.masks import CURRENT
from ..buckets import REPEATS, Bucket, Buckets, rounded
from ..calls import replayed_lazily
from ..linear.fp8 import is_few
from ..recomputation import PASS
from ..record import Outcome, Record, record_of
from . import cuda
from .calls import Documents, Form, form_of, tensors_of
from .capture import Buffers, Pool, Slot, can_follow, capture, homes_of_variables
from .node import Graphs, replay
from .purity import Trace
from .snapshot import State
from .traced import Traced, check_layer, may_have_graphs

KIND = "cuda_graph"
_ENTRY = Outcome(
    KIND, True, "for training calls that repeat while the device waits for the host", by_a_call=True
)
_FIRST_OF = "first layer of"  # Among its resources, the `Replays` whose graphs begin with it.
_CHANGED = "the call or a setting differed from the capture's"
_LAG = 2  # A device that is no more layers behind than this is waiting.
# Tokens times the width squared. From here on an H100 takes longer over a layer than its Python does.
_MOST_WORK = 2**35
_IN_FP8 = 4  # Its GEMMs are shorter and its launches more, and at twice that work an H200 still waits.


class Replays:
    """What one list of layers keeps from call to call."""

    def __init__(self) -> None:
        self.buckets = Buckets()
        self.exact = self.buckets.exact
        self.witness: object = None
        self.latest: Form | None = None
        self.was_waiting = False
        self.largest = 0  # The elements of the hidden state, in the calls that are known to fit.

    @property
    def graphs(self) -> list[Graphs]:
        return [each.graphs for each in self.buckets if each.graphs]

    def drop_graphs(self) -> None:
        for each in self.buckets:
            each.graphs = each.traced = None


def _drop_graphs(replays: Callable[[], Replays | None], _: object) -> None:
    if (kept := replays()) is not None:
        kept.drop_graphs()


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
        self.is_served, self.size = False, 0
        self.in_fp8 = record.request is not None and record.request.fp8
        self.home: Bucket | None = None  # Where the graphs for this call's size are, if it may have any.
        self.wanted: Bucket | None = None  # That of its tokens, if they could be rounded up.

    def begin(self, form: Form, x: Tensor) -> None:
        kept, batch = self.kept, CURRENT.batch
        self.is_served = may_have_graphs(x)
        most = _MOST_WORK * (_IN_FP8 if self.in_fp8 else 1)
        self.is_served &= x.dim() > 1 and rounded(x.shape[:-1].numel()) * x.shape[-1] ** 2 < most
        if not self.is_served:
            return
        is_new, is_first, kept.latest = form != kept.latest, kept.latest is None, form
        if Documents in map(type, form.values):
            if batch is None or (packing := batch.packing) is None:
                return
            kept.exact.repeats, self.wanted = 0, kept.buckets.of(packing.rows, packing.count - packing.filler)
            self.home = kept.buckets.of(packing.rows, packing.count) if packing.is_rounded else None
            is_due = self.home is self.wanted and self.wanted.repeats >= self.wanted.needed - 1
        else:
            self.home, kept.exact.repeats = kept.exact, 1 if is_new else kept.exact.repeats + 1
            is_due = kept.exact.repeats >= kept.exact.needed and kept.was_waiting
            if is_new and not is_first and batch is not None and batch.real.shape == x.shape[:2]:
                self.wanted = kept.buckets.of(len(batch.real), batch.real.numel())
        if (
            self.home
            and (graphs := self.home.graphs)
            and form == graphs.slots[0].form
            and graphs.is_current()
        ):
            self.graphs = graphs
            graphs.copies.clear()
        elif is_due and not sys.getprofile():
            self.slots, self.buffers = [], Buffers(x.device)
        if self.wanted and batch is not None:
            batch.buckets = kept.buckets
        kept.buckets.latest_shape = () if batch is None else (*batch.real.shape,)

    def route(self, layer: nn.Module, args: Any, kwargs: Any) -> tuple[Graphs, int] | None:
        """The graphs that serve this layer's call, and its place among them."""
        self.seen += 1
        if self.seen > 1 and not self.is_served:
            return None
        if self.seen > 1 and not self.graphs:
            if self.seen == max(len(self.layers) - _LAG, 2):
                self.mark = cuda.mark(self.kept.latest.device)  # type: ignore[union-attr]
            return None
        try:
            form, tensors = _form_of(args, kwargs)
        except Refusal:
            self.kept.exact.repeats = 0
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
            check_layer(layer, self.slots)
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
        kept, record, home = self.kept, self.record, self.home
        kept.was_waiting = self.is_served and (self.mark is None or self.mark.query())
        kept.largest = max(kept.largest, self.size)
        if home and (self.slots or self.refusal):
            self._end_trace(home)
            return
        self._note_wait()
        if home and self.replayed and self.replayed == self.seen:
            record.calls[KIND] += 1
            home.repeats, home.misses = 0, max(home.misses - 1, 0)
        elif kept.graphs or any(each.traced for each in kept.buckets):
            record.count_fallback(KIND, _CHANGED)
            # A layer has changed for good, or a bucket's filler is wasted.
            if home and home.graphs and (self.graphs or home is not kept.exact):
                home.miss()

    def _end_trace(self, home: Bucket) -> None:
        home.back_off()
        self.record.add(_ENTRY)
        self.record.latest_fallbacks.pop(KIND, None)
        if not self.slots:
            self._note_refusal(self.refusal)
            return
        home.graphs, home.traced = None, Traced(self.slots, self.buffers, self.trace)
        # The graphs go when the weights leave the device, as in `model.cpu()`.
        weight = next(self.slots[0].layer.parameters())
        self.kept.witness = ref(weight.untyped_storage(), partial(_drop_graphs, ref(self.kept)))

    def _note_refusal(self, reason: str) -> None:
        if self.kept.graphs:
            self.record.count_fallback(KIND, reason)
        else:
            self.record.latest_fallbacks[KIND] = reason

    def _note_wait(self) -> None:
        if (wanted := self.wanted) is None or (self.graphs and self.home is self.kept.exact):
            return
        wanted.repeats = wanted.repeats + 1 if self.kept.was_waiting else 0

    def capture_traced(self) -> None:
        for home in self.kept.buckets:
            if (traced := home.traced) is None:
                continue
            if not traced.holds():  # Two adapters may take turns.
                traced.misses += 1
                home.traced = traced if traced.misses <= REPEATS else None
                continue
            home.traced = None
            if reason := self._capture(home, traced):
                self._note_refusal(reason)

    def _capture(self, home: Bucket, traced: Traced) -> str:
        """Gives the reason if it cannot."""
        kept, slots = self.kept, traced.slots
        pool = next((each.pool for each in kept.graphs), None) or Pool()
        others = (
            each.graphs for each in kept.buckets.by_size.values() if each.graphs and home is not kept.exact
        )
        like = next(
            (each.slots for each in others if each.is_current() and can_follow(slots, each.slots)), ()
        )
        if self.in_fp8 and like and is_few(slots[0].inputs[0]) != is_few(like[0].inputs[0]):
            like = ()  # Only one of them multiplies in FP8.
        try:
            capture(slots, traced.buffers, pool, like)
        except Refusal as refusal:
            return str(refusal)
        except RuntimeError as error:  # The layers' own calls have just worked, and go on doing so.
            return f"its capture failed with {type(error).__name__}: {str(error).splitlines()[0]}"
        home.graphs = Graphs(slots, pool, traced.names())
        kept.largest = max(each.slots[0].inputs[0].numel() for each in kept.graphs)
        vars(slots[0].layer)["_polykernel"].resources[_FIRST_OF] = ref(kept)
        return ""


class _Current(threading.local):
    call: _Call | None = None


_CURRENT = _Current()


@contextmanager
def with_graphs(record: Record, layers: Sequence[nn.Module]) -> Iterator[None]:
    is_alone = threading.current_thread() is threading.main_thread() and not saved_tensors_hooks(False)
    is_wanted = not (cuda.is_turned_off() or subclasses.MISSING)
    call = _Call(record, layers) if is_alone and is_wanted and not torch.is_anomaly_enabled() else None
    if call is not None:
        call.capture_traced()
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
            return replay(*found, tensors_of(args, kwargs), is_forward=_CURRENT.call is not None)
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
    if kept is None or not args or not isinstance(x := args[0], Tensor) or x.numel() <= kept.largest:
        return
    if kept.graphs and not (
        cuda.has_graphs(x.device) and cuda.has_room_to_grow(x.device, x.numel() / kept.largest)
    ):
        kept.drop_graphs()
    elif (call := _CURRENT.call) is not None:
        call.size = x.numel()


def _form_of(args: Any, kwargs: Any) -> tuple[Form, list[Tensor]]:
    if intercepted() or has_function_modes():
        raise Refusal("a mode was in force")
    hooks = saved_tensors_hooks(True)
    return form_of(args, kwargs, hooks is not None and hasattr(hooks[0], PASS))
