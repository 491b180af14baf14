"""Matching a trace to an RMS norm or a layer norm."""

from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import permutations, product

from torch import Tensor

from ..ops.norm import reference
from .algebra import Expression, lift, symbol
from .conditions import DTYPE_PAIRS, FP32, SampleError
from .formulas import ComposedNorm, Norm, Path, Refusal
from .meanings import DEFAULT_RMS_EPS, normalized, silu
from .probe import GATE, INPUT, Dtypes, Probe, Trace


def match_norm(probe: Probe, trace: Trace) -> Norm | None:
    """None if the trace is that of neither norm."""
    found = next((guess for guess in _guesses(probe, trace) if key_of(*guess) == trace.key), None)
    if found is None:
        return None
    norm, eps = found
    has_parameters = bool(probe.reads.tensors)
    castings = {
        dtypes: casting
        for dtypes in DTYPE_PAIRS
        if (has_parameters or dtypes[0] == dtypes[1])
        and (casting := _confirm(probe, trace, norm, eps, dtypes))
    }
    if FP32 not in castings:
        raise Refusal(f"its values or gradients differ from {norm.kind}'s")
    return replace(
        norm,
        eps=eps_attribute(probe, norm, eps, castings) or eps,
        dtypes=tuple(castings),
        rounds_once=tuple(dtypes for dtypes, casting in castings.items() if casting == "gemma"),
        single_call=trace.single_call(),
        widens=trace.widens,
        follows_strides=trace.follows_strides(),
        highest_rank=probe.highest_rank,
    )


def rms_guesses(probe: Probe, trace: Trace) -> Iterator[tuple[str | None, float, float]]:
    """Every weight, offset and eps that the trace's tensors and constants could be."""
    tensors = list(probe.reads.tensors)
    roles = list(product(tensors, _constants(trace))) if tensors else [(None, 0.0)]
    return ((weight, offset, eps) for eps in _eps_guesses(trace) for weight, offset in roles)


def key_of(norm: Norm, eps: float) -> Hashable:
    """The normal form of a norm."""
    before, after, group = lift(1), lift(1), None
    if isinstance(norm, ComposedNorm):
        group = norm.group
        if norm.gate:
            before, after = (_gate(norm), after) if norm.gates_input else (before, _gate(norm))
    result = normalized(symbol(INPUT) * before, eps, centered=norm.kind == "layer_norm", group=group) * after
    if norm.weight:
        result = result * (symbol(norm.weight) + norm.offset)
    return (result + symbol(norm.bias) if norm.bias else result).key()


def eps_attribute(probe: Probe, norm: Norm, eps: float, confirmed: Collection[Dtypes]) -> Path | None:
    """The attribute that serves as eps and as nothing else in every confirmed call, found by changing it."""

    def follows(path: Path, value: float) -> bool:
        ungated = replace(norm, gate=None) if isinstance(norm, ComposedNorm) else norm
        keys = {2: key_of(ungated, value), 3: key_of(norm, value)}
        try:
            for dtypes in confirmed:
                probe.require_same(keys[len(dtypes)], dtypes, {path: value})
        except Refusal:
            return False
        return True

    paths = [path for path, value in probe.reads.settings.items() if type(value) is float and value == eps]
    return next((path for path in paths if all(follows(path, value) for value in (0.0, 1e-20, 3.7))), None)


def _gate(norm: ComposedNorm) -> Expression:
    return silu(symbol(GATE)) if norm.activation == "silu" else symbol(GATE).through("sigmoid")


def _guesses(probe: Probe, trace: Trace) -> Iterator[tuple[Norm, float]]:
    """Every way to give the trace's constants and tensors their roles."""
    for weight, offset, eps in rms_guesses(probe, trace):
        yield Norm(kind="rms_norm", width=probe.width, weight=weight, eps=eps, offset=offset), eps
    tensors = list(probe.reads.tensors)
    roles = dict.fromkeys(permutations([*tensors, None, None][:2])) if len(tensors) <= 2 else {}
    for eps, (weight, bias) in product(_eps_guesses(trace), roles):
        norm = Norm(kind="layer_norm", width=probe.width, weight=weight, bias=bias, eps=eps)
        for offset in _constants(trace) if weight else [0.0]:
            yield replace(norm, offset=offset), eps


def _constants(trace: Trace) -> list[float]:
    arguments = [arg for call in trace.calls for arg in (*call.args, *call.kwargs.values())]
    return list(dict.fromkeys([0.0, *(float(arg) for arg in arguments if isinstance(arg, (int, float)))]))


def _eps_guesses(trace: Trace) -> list[float]:
    return [value for value in (*_constants(trace), DEFAULT_RMS_EPS, 1e-5) if value >= 0]


def _confirm(probe: Probe, trace: Trace, norm: Norm, eps: float, dtypes: Dtypes) -> str | None:
    """The casting with which the operator agrees with the layer in these dtypes, if there is one."""

    def expected(casting: str, x: Tensor, parameters: Mapping[str, Tensor]) -> Tensor:
        weight, bias = (parameters[name] if name else None for name in (norm.weight, norm.bias))
        if norm.kind == "layer_norm":
            return reference.layer_norm(x, None if weight is None else weight + norm.offset, bias, eps)
        return reference.rms_norm(x, weight, eps, norm.offset, casting)

    castings = ("llama", "gemma") if norm.kind == "rms_norm" else ("llama",)
    try:
        probe.require_same(trace.key, dtypes)
        distances = probe.distances(dtypes, [partial(expected, casting) for casting in castings])
    except Refusal as refusal:
        # Many layers do something else for mixed dtypes, and some cannot run in half precision on a CPU.
        if dtypes == FP32 or (dtypes[0] == dtypes[1] and not isinstance(refusal, SampleError)):
            raise
        return None
    return castings[distances.index(min(distances))] if min(distances) <= 1 else None
