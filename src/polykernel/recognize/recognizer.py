"""Choosing the modules to examine, and examining each distinct layer once."""

import inspect
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import FunctionType
from typing import Any, TypeVar

from torch import nn

from .._compat.modules import ACCELERATE_FORWARD, ACCELERATE_HOOK, REPLICATE, forward_of, own_parameters
from .activations import match_activation, match_method
from .attributes import Reads, summarize
from .composed_norms import match_composed_norm
from .conditions import attempt
from .experts import holds_experts, match_experts
from .facts import facts_hold
from .formulas import Activation, Experts, Formula, GroupNorm, Norm, Refusal, Rope, Unrecognized
from .group_norms import match_group_norm
from .meanings import ROW_OPERATIONS
from .norms import match_norm
from .probe import Probe, own_tensors
from .registries import checked_forward
from .rope import match_rope
from .routes import CLASS, FUNCTION, TORCH_LAYERS, is_constant

Result = TypeVar("Result")

_BOOKKEEPING = {*vars(nn.Module()), "forward", "_polykernel", "__reduce_ex__"}
_BOOKKEEPING |= {ACCELERATE_FORWARD, ACCELERATE_HOOK, REPLICATE}


def candidate_kind(module: nn.Module) -> str | None:
    """What the module might be, or None if it cannot be a norm, an activation or a layer of experts.

    The class's name only labels a layer that turns out to be unrecognised. It never gets one replaced.
    """
    cls = type(module)
    if holds_experts(module):
        return "experts"
    if cls.__module__.startswith("torch.") and cls.__module__ not in TORCH_LAYERS:
        return None
    name, tensors = cls.__name__.lower(), own_tensors(module).values()
    if isinstance(module, nn.GroupNorm):
        return "group_norm"
    if name.endswith("norm") or "rmsnorm" in name:
        return "layer_norm" if "rms" not in name and "layer" in name else "rms_norm"
    if any(tensor.dim() > 1 for tensor in tensors) or any(True for _ in module.children()):
        return None
    required = _required_arguments(forward_of(cls))
    if any(tensor.numel() > 1 for tensor in tensors):
        return "rms_norm" if required == 2 or (required == 3 and own_parameters(module)) else None
    return "activation" if required == 2 else None


class Recognizer:
    """Remembers its answers, so make a new one whenever code may have changed."""

    def __init__(self) -> None:
        self._layers: dict[tuple[type, int | None], list[_Finding]] = {}
        self._functions: dict[Hashable, Any] = {}

    def layer(self, module: nn.Module) -> Formula | Unrecognized:
        """What the forward of the module's class computes when it is given one tensor, or that and a gate."""
        if holds_experts(module):
            return self._experts(module)
        width = _width(module)
        findings = self._layers.setdefault((type(module), width), [])
        finding = next((finding for finding in findings if finding.covers(module)), None)
        if finding is None:
            findings.append(finding := _Finding(module, width))
        return finding.result_for(module)

    def activation(
        self, function: Callable[..., Any], options: Mapping[str, Any]
    ) -> Activation | Unrecognized:
        """What `function(x, **options)` computes."""

        def match() -> Activation:
            facts = _function_facts(function)
            probe = Probe(nn.Module(), lambda _, x: function(x, **options), width=None)
            return replace(match_activation(probe, probe.trace()), **facts)

        return self._once((Activation, function, *options.items()), match)

    def activation_method(self, module: nn.Module, name: str) -> Activation | Unrecognized:
        """What `module.<name>(x)` computes."""
        match = partial(match_method, module, name)
        key: Any = Activation, type(module), name
        found = self._once(key, match)
        return found if isinstance(found, Unrecognized) or facts_hold(module, found) else attempt(match)

    def norm(self, function: Callable[..., Any], options: Mapping[str, Any]) -> Norm | Unrecognized:
        """The RMS norm with no weight that `function(x, **options)` computes."""

        def match() -> Norm:
            facts = _function_facts(function)
            probe = Probe(nn.Module(), lambda _, x: function(x, **options), width=None)
            if (norm := match_norm(probe, probe.trace())) is None or norm.kind != "rms_norm":
                raise Refusal("it is no RMS norm")
            return replace(norm, **facts)

        return self._once((Norm, function, *options.items()), match)

    def rope(
        self,
        function: Callable[..., Any],
        extra: tuple[Any, ...],
        options: Mapping[str, Any],
        names: tuple[str | None, ...] = (None,) * 4,
    ) -> Rope | Unrecognized:
        """What `function(*tensors, *extra, **options)` computes. `names` are the tensors' keywords."""

        def call(*tensors: Any) -> Any:
            positional = names.count(None)
            named: dict[Any, Any] = dict(zip(names[positional:], tensors[positional:], strict=True))
            return function(*tensors[:positional], *extra, **named, **options)

        def match() -> Rope:
            facts = _function_facts(function)
            return replace(match_rope(call, len(names) - 2), **facts)

        return self._once((Rope, function, names, extra, *options.items()), match)

    def _experts(self, module: nn.Module) -> Formula | Unrecognized:
        children = {
            name: self.layer(child) if candidate_kind(child) == "activation" else None
            for name, child in module.named_children()
        }
        activations = {name: f.operator for name, f in children.items() if isinstance(f, Activation)}
        # Layers are alike if all that is set on them is, besides what every module has.
        settings = [
            (name, type(value), value if is_constant(value) else id(value))
            for name, value in vars(module).items()
            if name not in _BOOKKEEPING
        ]
        key = (type(module), *children, *activations.items(), *settings)
        found = self._once(key, partial(match_experts, module, activations))
        if not isinstance(found, Experts):
            return found
        return _with_own_facts(replace(found, gate=_with_own_facts(found.gate)))

    def _once(self, key: Hashable, match: Callable[[], Result]) -> Result | Unrecognized:
        if key not in self._functions:
            self._functions[key] = attempt(match)
        result: Result | Unrecognized = self._functions[key]
        return result


class _Finding:
    """One examination. It holds for every module of the class that answers the same to what was asked."""

    def __init__(self, module: nn.Module, width: int | None) -> None:
        self._reads = Reads()
        self._result = attempt(partial(_match_layer, module, width, self._reads))
        self._summaries = {path: summarize(module, path) for path in self._reads.paths()}

    def covers(self, module: nn.Module) -> bool:
        return all(summarize(module, path) == summary for path, summary in self._summaries.items())

    def result_for(self, module: nn.Module) -> Formula | Unrecognized:
        if isinstance(self._result, Unrecognized):
            return self._result
        eps = self._result.eps if isinstance(self._result, Norm) else None
        return replace(self._result, **self._reads.facts(module, free=eps))


def _function_facts(function: Callable[..., Any]) -> dict[str, Any]:
    reads = Reads()
    reads.code.require_pure((FUNCTION, function))
    return reads.facts(None, function)


def _with_own_facts(formula: Result) -> Result:
    return formula and replace(formula, facts=replace(formula.facts))  # type: ignore[type-var, attr-defined]


def _match_layer(module: nn.Module, width: int | None, reads: Reads) -> Formula:
    cls = type(module)
    required, gate = _required_arguments(forward_of(cls)), _second_input(forward_of(cls))
    if required != 2 and not (required == 3 and gate):
        raise Refusal("its forward does not take one input, or one and a gate")
    match = match_group_norm if isinstance(module, nn.GroupNorm) else _match_forward
    formula = match(module, checked_forward((CLASS, cls), reads.code), width, reads)
    roles = (formula.weight, formula.bias) if isinstance(formula, (Norm, GroupNorm)) else ()
    # Its dtype, or its mere presence, has steered the code.
    if idle := next((name for name in reads.tensors if name not in roles), None):
        raise Refusal(f"it uses self.{idle}, which is neither its weight nor its bias")
    return formula


def _match_forward(
    module: nn.Module, forward: Callable[..., Any], width: int | None, reads: Reads
) -> Formula:
    required, gate = _required_arguments(forward), _second_input(forward)
    if gate:
        # An optional argument that is no gate leaves the calls without it.
        with suppress(*([Refusal] if required == 2 else [])):
            probe = Probe(module, forward, width, gate, reads)
            return match_composed_norm(probe, probe.trace())
    probe = Probe(module, forward, width, reads=reads)
    trace = probe.trace()
    if not any(call.operation in ROW_OPERATIONS for call in trace.calls):
        probe.width = None  # An activation must hold at any width.
        return match_activation(probe, trace)
    norm = match_norm(probe, trace) or match_composed_norm(probe, trace)
    # The module may have a vector that its code ignores, along with its size.
    return norm if reads.tensors or probe.sees_width else replace(norm, width=None)


def _second_input(forward: object) -> str | None:
    """The name of the parameter after the input, if it could be a gate."""
    if not isinstance(forward, FunctionType):
        return None
    for parameter in list(inspect.signature(forward).parameters.values())[2:3]:
        could_be_tensor = parameter.default is None or parameter.default is parameter.empty
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and could_be_tensor:
            return parameter.name
    return None


def _width(module: nn.Module) -> int | None:
    """The size of the module's vectors or, failing that, of a shape that it stores."""
    shapes: list[Any] = [t.shape for t in own_tensors(module).values() if not nn.parameter.is_lazy(t)]
    shapes += [value for value in vars(module).values() if isinstance(value, tuple)]
    return next((s[0] for s in shapes if len(s) == 1 and type(s[0]) is int and s[0] > 0), None)


def _required_arguments(forward: object) -> int | None:
    if not isinstance(forward, FunctionType):
        return None
    parameters = inspect.signature(forward).parameters.values()
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return sum(each.default is each.empty and each.kind not in variadic for each in parameters)
