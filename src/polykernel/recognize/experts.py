"""Modules that use transformers' experts interface, which describes their weights by a few flags.

The interface's own implementation is run on samples, so that a flag that is unknown here cannot be missed.
"""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from .._compat.experts import APPLY_GATE, DEFAULT_GATE, EXPERT_PARALLEL, TABLE_PARTS
from .._compat.introspection import closure_of
from .._compat.modules import forward_of, own_parameters
from ..ops.moe import reference
from . import numbers
from .attributes import Reader, Reads
from .bytecode import code_objects
from .conditions import DTYPES, errors_as_refusals
from .formulas import Experts, Path, Refusal
from .gates import match_gate
from .purity import Dependencies, Place
from .routes import CLASS
from .routing import RoutingWatcher

_INTERFACE = "transformers.integrations.moe"
# The implementations that transformers picks by itself. Any other is somebody's choice of kernel.
_DEFAULTS = ("auto", "grouped_mm", "batched_mm")
_MXFP4 = "Mxfp4GptOssExperts"
_TOKENS, _EXPERTS, _HIDDEN, _INTERMEDIATE = 24, 4, 16, 8


def holds_experts(module: nn.Module) -> bool:
    classes = type(module).__mro__
    if any(_is_dispatcher(vars(cls).get("forward")) or cls.__name__ == _MXFP4 for cls in classes):
        return True
    stacked = (tensor.dim() == 3 for tensor in own_parameters(module).values() if tensor is not None)
    return type(module).__name__.endswith("Experts") and any(stacked)


def match_experts(module: nn.Module, activations: Mapping[str, str]) -> Experts:
    """`activations` gives the operator of each submodule that is a known activation."""
    scope, eager = _interface(type(module))
    if getattr(module, "has_post_expert_norm", False):
        raise Refusal("it normalises each expert's output")
    gated, biased = getattr(module, "has_gate", True), getattr(module, "has_bias", False)
    weights = ("gate_up_proj" if gated else "up_proj", "down_proj")
    formula = Experts(
        gated=gated,
        transposed=getattr(module, "is_transposed", False),
        tensors=(*weights, *(f"{name}_bias" for name in weights if biased)),
        method=getattr(getattr(module, APPLY_GATE), "__func__", None),
    )
    table, reads = scope["ALL_EXPERTS_FUNCTIONS"], Reads()
    cls = (CLASS, type(module))
    dispatcher = reads.code.step(cls, ("member", "forward"))
    # Written out in a forward, the default gate shows only as a call of `act_fn`.
    opaque_gate = gated and formula.method is not scope.get(DEFAULT_GATE)
    samples = _Samples(module, formula, opaque_gate, reads)
    samples.require_same(scope["batched_mm_experts_forward"])
    served: list[Any] = [name for name in _DEFAULTS if getattr(table.get(name), "__globals__", None) is scope]
    _note_interface(reads.code, dispatcher, served)
    with suppress(Refusal), errors_as_refusals():
        cell = ("cell", dispatcher[1].__code__.co_freevars.index("original_forward"))
        reads.code.require_pure(reads.code.step(dispatcher, cell), cls)
        samples.require_any_size(eager)
        samples.require_same(eager)
        samples.require_plain_precision(eager)
        served += ["eager", None] if formula.method and "eager" not in table else []
    formula = replace(formula, implementations=tuple(served), **reads.facts(module))
    if gated and isinstance(formula.method, FunctionType):
        with suppress(Refusal), errors_as_refusals():
            return replace(formula, gate=match_gate(module, formula.method, activations))
    return formula


def _note_interface(code: Dependencies, dispatcher: Place, served: list[str | None]) -> None:
    """Note the table's entries, and the interface's own functions that they reach."""
    scope = dispatcher[1].__globals__
    table = code.step(dispatcher, ("global", "ALL_EXPERTS_FUNCTIONS"))
    places = [dispatcher, code.step(dispatcher, ("global", DEFAULT_GATE))]
    inner = [name for name in TABLE_PARTS if hasattr(table[1], name)]
    for entries in [code.step(table, ("attribute", name)) for name in inner] or [table]:
        places += [code.step(entries, ("item", name)) for name in (*served, "eager")]
    seen = set()
    for place in places:  # It grows.
        code.note_code(place)
        if isinstance(place[1], FunctionType) and place[1].__globals__ is scope:
            names = (name for part in code_objects(place[1].__code__) for name in part.co_names)
            for name in names:
                if name not in seen and isinstance(scope.get(name), FunctionType):
                    seen.add(name)
                    places.append(code.step(dispatcher, ("global", name)))


def _is_dispatcher(forward: object) -> bool:
    return isinstance(forward, FunctionType) and forward.__globals__.get("__name__") == _INTERFACE


def _interface(cls: type[nn.Module]) -> tuple[dict[str, Any], Callable[..., Any]]:
    """The globals of the interface, and the forward that the class had before it was decorated."""
    if cls.__name__ == _MXFP4:
        raise Refusal(
            "its weights are arranged for the Hub's kernels; "
            "load the model with quantization_config=polykernel.mxfp4_config()"
        )
    if not _is_dispatcher(forward := forward_of(cls)):
        inherits = any(_is_dispatcher(vars(base).get("forward")) for base in cls.__mro__)
        if inherits or _is_dispatcher(inspect.unwrap(forward, stop=_is_dispatcher)):
            raise Refusal("it has a forward of its own in place of transformers' experts interface")
        raise Refusal("it does not use transformers' experts interface")
    scope, closure = forward.__globals__, closure_of(forward)
    if "original_forward" not in closure or not hasattr(cls, APPLY_GATE):
        raise Refusal("this version of transformers' experts interface is not known")
    if closure.get("experts_interface", scope["ALL_EXPERTS_FUNCTIONS"]) is not scope["ALL_EXPERTS_FUNCTIONS"]:
        raise Refusal("it has implementations of its own, as quantised experts do")
    return scope, closure["original_forward"]


class _Samples:
    """Runs a forward on small weights, with an activation that no code would have written out."""

    def __init__(self, module: nn.Module, formula: Experts, opaque_gate: bool, reads: Reads) -> None:
        self._module, self._formula, self._reads = module, formula, reads
        self._overrides: dict[Path, Any] = {
            ("num_experts",): _EXPERTS,
            (EXPERT_PARALLEL,): False,
            (APPLY_GATE,): _odd_gate if opaque_gate else _halves_gate,
        }
        if not opaque_gate:
            self._overrides["act_fn",] = torch.asinh
        self._activation = self._overrides[APPLY_GATE if formula.gated else "act_fn",]
        first = _INTERMEDIATE * (1 + formula.gated)
        weights = [(first, _HIDDEN), (_HIDDEN, _INTERMEDIATE)]
        shapes = [shape[::-1] if formula.transposed else shape for shape in weights] + [(first,), (_HIDDEN,)]
        self._shapes: list[tuple[int, ...]] = [(_TOKENS, _HIDDEN), (_TOKENS, 2)]
        self._shapes += [(_EXPERTS, *shape) for shape in shapes[: len(formula.tensors)]]
        self._experts = (torch.arange(_TOKENS)[:, None] + torch.tensor([2, 0])) % _EXPERTS

    def require_same(self, forward: Callable[..., Any]) -> None:
        for training, scale in ((False, 0.5), (True, 0.5), (False, 50.0)):
            inputs = self._inputs(torch.float32, scale)
            found = numbers.evaluate(partial(self._run, forward, training, *inputs), inputs)
            if numbers.distance(found, numbers.evaluate(partial(self._expected, *inputs), inputs)) > 1:
                raise Refusal("its values or gradients differ from moe's")

    def require_any_size(self, forward: Callable[..., Any]) -> None:
        """Refuse a forward that could do something else for more tokens, or for other tensors."""
        for training, dtype in product((False, True), DTYPES):
            inputs = self._inputs(dtype, 0.5)
            watcher = RoutingWatcher([*inputs, self._experts], largest_integer=_EXPERTS + 1)
            with watcher:
                self._run(forward, training, *inputs)
            if dtype == DTYPES[0] and not training:
                first = watcher.arithmetic
            elif watcher.arithmetic != first:
                raise Refusal("what it computes depends on the mode or the dtype")

    def require_plain_precision(self, forward: Callable[..., Any]) -> None:
        """Refuse a forward that widens half-precision GEMMs, which it would do for a reason."""
        seen = set()

        def watched(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
            seen.add(x.dtype)
            return function(x)

        spies = {path: partial(watched, value) for path, value in self._overrides.items() if callable(value)}
        result = self._run(forward, False, *self._inputs(torch.bfloat16, 0.5), overrides=spies)
        if seen | {result.dtype} != {torch.bfloat16}:
            raise Refusal("it sets its own precision")

    def _inputs(self, dtype: torch.dtype, scale: float) -> list[Tensor]:
        factor = torch.tensor(scale, dtype=torch.float32)
        return [numbers.sample(shape, dtype, seed, factor) for seed, shape in enumerate(self._shapes)]

    def _run(
        self,
        forward: Callable[..., Any],
        training: bool,
        x: Tensor,
        gates: Tensor,
        *tensors: Tensor,
        overrides: Mapping[Path, Any] | None = None,
    ) -> Any:
        named = dict(zip(self._formula.tensors, tensors, strict=True))
        overrides = {**self._overrides, **(overrides or {}), ("training",): training}
        reader = Reader(self._module, self._reads, named, overrides)
        return forward(reader.stand_in(), x, self._experts, gates)

    def _expected(self, x: Tensor, gates: Tensor, up: Tensor, down: Tensor, *biases: Tensor) -> Tensor:
        up, down = (up.mT, down.mT) if self._formula.transposed else (up, down)
        named = dict(zip(("gate_up_bias", "down_bias"), biases, strict=False))
        return reference.moe(x, self._experts, gates, up, down, **named, activation=self._activation)


def _halves_gate(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return torch.asinh(gate) * up


def _odd_gate(x: Tensor) -> Tensor:
    return _halves_gate(x.roll(1, dims=-1))
