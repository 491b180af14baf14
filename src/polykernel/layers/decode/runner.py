"""A form of call's traced step, and the tensors and the graph through which one thread runs it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...recognize.formulas import Refusal
from . import cuda, host, recurrences
from .cache import LEAST_ROOM, Earlier, StaticCache, capacity_for, length_of
from .confirming import require_close
from .forms import MASK, POSITIONS, TOKENS, Form, arguments_of, name_of_cache
from .fusion import fused
from .program import Program, plainly
from .stand_ins import POSITION, SLOTS, call_on
from .tracing import trace

_KEPT_BYTES = 64 * 2**20  # A cache up to this size stays for the next call, which then needs no capture.
_TRIAL_SLOTS = 16
_POISON = 30.0  # In the slots that the step must not see.


class Step:
    """The programs of one form of call. Those that work on a whole cache tensor serve one capacity."""

    def __init__(self, form: Form, outputs: Any) -> None:
        self.form, self.output_type = form, type(outputs)
        self.cache_key = name_of_cache(outputs)
        self.programs: dict[int | None, Program] = {}
        self.outline: object = None

    def storages(self) -> list[Any]:
        return [storage for each in [*self.programs.values()] for storage in each.storages()]


class Runner:
    def __init__(self, step: Step) -> None:
        self._step, self.cache = step, _cache_for(step.form)
        self._buffers: dict[str, Tensor] = {}
        self._is_on_host, self._captured = host.replays_on(step.form.device), object()
        self._graph = host.Graph() if self._is_on_host else cuda.Graph(step.form.device)
        self._is_bound, self._end = False, 0
        self._logits: Tensor | None = None
        self._outputs: Any = None  # Of this call's latest launch.

    @property
    def _fill(self) -> float | None:
        """The model's own attention reads the empty slots too, and zero times NaN is NaN."""
        return None if None in self._step.programs else 0.0

    def open(self, source: Any, steps: int) -> None:
        with plainly():
            self._end, self._is_bound = (length := length_of(source)) + steps, False
            self.cache.load(source, length, capacity_for(length, steps), self._fill)

    def confirm(
        self, model: Any, inputs: Mapping[str, Any], outputs: Any, earlier: Earlier, steps: int
    ) -> None:
        """It repeats the step that gave `outputs`, and then takes the cache over. Raises Refusal."""
        step, expected = self._step, outputs.get("logits")
        if {*outputs} != {"logits", step.cache_key} or not any(
            each is outputs[step.cache_key] for each in inputs.values()
        ):
            raise Refusal("its step gives more than logits and its cache")
        source, length = outputs[step.cache_key], length_of(outputs[step.cache_key]) - 1
        self._end = length + 1 + steps
        with plainly():
            self.cache.load(
                source, length, capacity_for(length, max(steps + 1, LEAST_ROOM // 8)), _POISON, earlier
            )
            step.outline = self._trial(model, inputs).outline()
            program = self._bind(model, inputs)
            self._feed(inputs)
            is_half = step.form.autocast is not None or any(
                x.is_floating_point() and x.element_size() < 4 for x in _named({}, self.cache).values()
            )
            require_close(program.run(self._inputs)[0], expected, is_half=is_half)
            written = recurrences.at(self.cache.states, self.cache.rings, length + 1)
            for ours, theirs in zip(written, self.cache.states_of_source, strict=True):
                require_close(ours, theirs, is_half=is_half)
        self.cache.take_over()

    def launch(self, model: Any, inputs: Mapping[str, Any]) -> Any:
        """Raises Refusal."""
        step, cache = self._step, self.cache
        if arguments_of(inputs, cache.source, step.form.device, cache.length) != step.form.arguments:
            raise Refusal("its arguments changed from step to step")
        if cache.length == cache.capacity or not self._is_bound:
            with plainly():
                if cache.length == cache.capacity:
                    self._drop_host_graph()
                    cache.grow(capacity_for(cache.length, self._end - cache.length), self._fill)
                self._capture(self._bind(model, inputs))
        self._feed(inputs)
        self._graph.replay()
        self._outputs = step.output_type(logits=self._logits, **{step.cache_key: cache.source})
        return self._outputs

    def advance(self, tokens: Tensor | None) -> Any:
        """The step after the latest. None if it needs all its inputs. Without `tokens`, those are ready."""
        if self._outputs is None or self.cache.length == self.cache.capacity:
            return None
        if tokens is not None:
            given, *positions = self.moving_inputs
            given.copy_(tokens[:, None])
            for each in positions:
                if each is not None:
                    each.add_(1)
        if MASK in self._buffers and self._fill is not None:
            self._buffers[MASK][:, self.cache.length] = 1
        self._graph.replay()
        return self._outputs

    @property
    def moving_inputs(self) -> list[Any]:
        """The tokens, the position and any position ids."""
        return [self._buffers.get(name) for name in (TOKENS, POSITION, POSITIONS)]

    def close(self, *, gives_back: bool) -> None:
        try:
            if gives_back:
                self._drop_host_graph()
                self.cache.give_back()
        finally:
            self.cache.leave_source()
            self._outputs = None
            if self.cache.nbytes > _KEPT_BYTES:
                self.cache.tensors.clear()
                self.cache.rings = {}
            if not self.cache.tensors:
                self._drop_host_graph()

    def _drop_host_graph(self) -> None:
        """It holds the cache's tensors, which should go layer by layer."""
        if self._is_on_host:
            self._graph, self._captured = host.Graph(), None

    @property
    def _inputs(self) -> dict[object, Tensor]:
        return _named(self._buffers, self.cache)

    def _bind(self, model: Any, inputs: Mapping[str, Any]) -> Program:
        """The program for the cache as it is now."""
        step, capacity = self._step, self.cache.capacity
        if SLOTS not in self._buffers or len(self._buffers[SLOTS]) != capacity:
            self._buffers = _buffers_for(inputs, step.form.device, capacity)
        if (program := step.programs.get(None) or step.programs.get(capacity)) is None:
            self._feed(inputs)
            program = _traced(model, inputs, self._buffers, self.cache)
            if program.outline() != step.outline:
                raise Refusal("its step computes with the size of its cache")
            program = fused(program, is_on_host=self._is_on_host)
            step.programs[capacity if program.is_bound_to_shapes() else None] = program
        if MASK in self._buffers:  # Our attention reads none of it beyond the position.
            self._buffers[MASK].fill_(self._fill is None)
        return program

    def _trial(self, model: Any, inputs: Mapping[str, Any]) -> Program:
        """On a tiny cache, to show what in a program follows from the capacity."""
        form = self._step.form
        cache, buffers = _cache_for(form), _buffers_for(inputs, form.device, _TRIAL_SLOTS)
        cache.rings = recurrences.allocate(cache.states, form.device)
        cache.source, cache.capacity = self.cache.source, _TRIAL_SLOTS
        cache.tensors = {index: cache.allocate(index, _TRIAL_SLOTS, 0.0) for index in self.cache.tensors}
        return _traced(model, inputs, buffers, cache)

    def _capture(self, program: Program) -> None:
        inputs = self._inputs
        if (key := (program, [(x.data_ptr(), x.shape) for x in inputs.values()])) != self._captured:
            self._captured = self._logits = None
            (self._logits,) = self._graph.capture(program, inputs)
            self._captured = key
        self._is_bound = True

    def _feed(self, inputs: Mapping[str, Any]) -> None:
        length = self.cache.length
        for name, buffer in self._buffers.items():
            if name in inputs:
                (buffer[:, : length + 1] if name == MASK else buffer).copy_(inputs[name])
        self._buffers[POSITION].fill_(length)


def _cache_for(form: Form) -> StaticCache:
    return StaticCache(form.layers, form.recurrences.states, form.device)


def _buffers_for(inputs: Mapping[str, Any], device: torch.device, capacity: int) -> dict[str, Tensor]:
    buffers = {
        name: x.new_zeros(len(x), capacity)
        if name == MASK
        else x.clone(memory_format=torch.contiguous_format)
        for name, x in inputs.items()
        if isinstance(x, Tensor)
    }
    position = torch.zeros(1, dtype=torch.int64, device=device)
    return buffers | {POSITION: position, SLOTS: torch.arange(capacity, device=device)}


def _named(buffers: Mapping[str, Tensor], cache: StaticCache) -> dict[object, Tensor]:
    states = {(index, i): x for index, pair in cache.tensors.items() for i, x in enumerate(pair)}
    return {**buffers, **states, **cache.rings}  # type: ignore[dict-item]


def _traced(
    model: Any, inputs: Mapping[str, Any], buffers: Mapping[str, Tensor], cache: StaticCache
) -> Program:
    named = _named(buffers, cache)
    return trace(
        lambda: [call_on(model, inputs, buffers, cache)],
        named,
        resizable={MASK, SLOTS, *(named.keys() - buffers.keys() - cache.rings.keys())},
        writable=named.keys() - buffers.keys(),
    )
