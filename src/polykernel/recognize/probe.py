"""Runs a layer on sample tensors, in place of its own input, gate and parameters."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from .._compat.modules import own_parameters
from . import numbers
from .attributes import Reader, Reads
from .conditions import QuietNorms, errors_as_refusals
from .formulas import ANY_RANK, Path, Refusal
from .meanings import OPERATIONS, RESHAPES, ROW_OPERATIONS, expression_of
from .tracer import Node, Tracer

INPUT, GATE = "<input>", "<gate>"
Dtypes = tuple[torch.dtype, ...]  # Of the input, of the parameters, and of the gate if one is passed.

# One of each rank, so that `dim=2` is not taken for the last dimension and no branch on the rank is missed.
_SHAPES = ((2, 3, 24), (3, 10), (2, 1, 3, 7), (24,), (2, 3, 1, 2, 5))
_TRAINING: Path = ("training",)
_BY_WIDTH = ("sum", "rms_norm", "layer_norm")


@dataclass(frozen=True)
class Trace:
    key: Hashable  # The normal form.
    calls: Sequence[Node]
    widens: bool
    dtype: torch.dtype
    sees_rank: bool  # Whether the code asked for a size, or named a dimension by counting from the first.
    sees_width: bool  # Whether it could be right for one width alone.

    def follows_strides(self) -> bool:
        reordering = ("contiguous", "rms_norm", "layer_norm", *RESHAPES)
        return not any(call.operation in reordering or "memory_format" in call.kwargs for call in self.calls)

    def single_call(self) -> str | None:
        return self.calls[0].operation if len(self.calls) == 1 else None


class Probe:
    """`forward` takes `self`, the input, and a second tensor by the name `gate` if that is given.

    `width` is None if the layer has no width of its own.
    """

    def __init__(
        self,
        module: nn.Module,
        forward: Callable[..., Any],
        width: int | None,
        gate: str | None = None,
        reads: Reads | None = None,
    ) -> None:
        self.module, self.width, self.gate = module, width, gate
        self.reads = reads or Reads()
        self.fp32: Dtypes = (torch.float32,) * (3 if gate else 2)
        # What holds for all the traces so far.
        self.widens, self.sees_width, self.highest_rank = False, False, ANY_RANK
        self._forward, self._calls_rms_norm = forward, False
        self._weights: dict[torch.dtype, dict[str, Tensor]] = {}

    def trace(
        self,
        dtypes: Dtypes | None = None,
        shape: Sequence[int] = _SHAPES[0],
        overrides: Mapping[Path, Any] | None = None,
    ) -> Trace:
        """`overrides` are attributes that the layer's code sees in place of the module's."""
        shape, dtypes = (*shape[:-1], self.width or shape[-1]), dtypes or self.fp32
        tracer = Tracer(OPERATIONS, dtypes, self.width)
        x = tracer.add_input(INPUT, torch.ones(shape, dtype=dtypes[0], requires_grad=True))
        tensors = {name: tracer.add_input(name, value) for name, value in self._samples(dtypes, x).items()}
        with errors_as_refusals():
            with tracer:
                result = self._run(x, tensors, overrides or {})
            output = tracer.node_of(result)
            key = expression_of(output, tracer.calls, shape[-1]).key()
        if output.shape != shape:
            raise Refusal("its result is not shaped like its input")
        if sees_rank := tracer.read_sizes or any(map(_counts_from_first, tracer.calls)):
            self.highest_rank = max(map(len, _SHAPES))
        sees_width = sees_rank or any(call.operation in _BY_WIDTH for call in tracer.calls)
        self.widens |= output.widens
        self.sees_width |= sees_width
        self._calls_rms_norm |= any(call.operation == "rms_norm" for call in tracer.calls)
        return Trace(key, tracer.calls, output.widens, result.dtype, sees_rank, sees_width)

    def require_same(
        self, key: Hashable, dtypes: Dtypes, overrides: Mapping[Path, Any] | None = None
    ) -> Trace:
        """Refuse unless the layer computes `key` for every shape, in training and evaluation."""
        traces: list[Trace] = []
        for shape in _SHAPES:
            traces.append(self.trace(dtypes, shape, overrides))
            traces += [self.trace(dtypes, shape, {**mode, **(overrides or {})}) for mode in self._modes()[1:]]
            if not any(trace.sees_rank or (trace.sees_width and not self.width) for trace in traces):
                break
        if any(trace.key != key or trace.dtype != traces[0].dtype for trace in traces):
            raise Refusal("what it computes depends on the mode, the dtype or the input's shape")
        return traces[0]

    def distances(self, dtypes: Dtypes, references: Sequence[Callable[..., Tensor]]) -> list[float]:
        """How far the layer is from each `reference(x, other tensors)`, in training and evaluation."""
        # Small rows show eps and large ones saturate, but their squares would leave fp16's range.
        wide = all(dtype == torch.float32 for dtype in dtypes[::2])
        scales = [1e-3, 0.05, 1.0, 4.0, 50.0] if wide else [0.5, 1.0, 2.0, 4.0]
        shape = (2, len(scales), self.width or _SHAPES[0][-1])
        x = numbers.sample(shape, dtypes[0], seed=0, scale=torch.tensor(scales, dtype=torch.float32)[:, None])
        tensors = self._samples(dtypes, x)
        inputs = [x, *tensors.values()]
        with errors_as_refusals():
            with QuietNorms() if self._calls_rms_norm else nullcontext():
                results = [numbers.evaluate(partial(self._run, x, tensors, m), inputs) for m in self._modes()]
            expected = [numbers.evaluate(partial(function, x, tensors), inputs) for function in references]
        return [max(numbers.distance(result, values) for result in results) for values in expected]

    def _modes(self) -> list[Mapping[Path, Any]]:
        """Code that has never asked for the mode does the same in both."""
        return [{}, {_TRAINING: True}] if _TRAINING in self.reads.overridden else [{}]

    def _samples(self, dtypes: Dtypes, x: Tensor) -> dict[str, Tensor]:
        """The parameters, and a gate for `x` if `dtypes` has one."""
        if (dtype := dtypes[1]) not in self._weights:
            names = [name for name, tensor in own_tensors(self.module).items() if self._fits(tensor)]
            samples = (numbers.sample([self.width or 1], dtype, seed) for seed in count(2))
            self._weights[dtype] = dict(zip(names, map(nn.Parameter, samples), strict=False))
        gate = {GATE: numbers.sample(x.shape, dtypes[2], seed=1)} if len(dtypes) == 3 else {}
        return self._weights[dtype] | gate

    def _fits(self, tensor: Tensor) -> bool:
        return tensor.is_floating_point() and tensor.shape == (self.width,)

    def _run(self, x: Tensor, tensors: Mapping[str, Tensor], overrides: Mapping[Path, Any]) -> Any:
        refusal = "{} is not a floating-point vector as wide as the input"
        reader = Reader(self.module, self.reads, tensors, {_TRAINING: False, **overrides}, refusal)
        return self._forward(reader.stand_in(), x, *([tensors[GATE]] if GATE in tensors else []))


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The module's parameters, buffers and other tensors, without those of its submodules."""
    buffers = dict(module.named_buffers(recurse=False, remove_duplicate=False))
    members = {**own_parameters(module), **buffers, **vars(module)}
    return {name: value for name, value in members.items() if isinstance(value, Tensor)}


def _counts_from_first(call: Node) -> bool:
    if call.operation not in ROW_OPERATIONS - {"rms_norm", "layer_norm"}:
        return call.operation in RESHAPES
    return call.kwargs.get("dim", call.args[1] if len(call.args) > 1 else None) not in (-1, [-1], (-1,))
