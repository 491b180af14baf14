"""Running a twin's operators, and refusing those whose effect a small batch may not show."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from ..._compat.modes import TorchDispatchMode
from ...ops._library import NAMESPACE
from ...recognize.formulas import Refusal
from ...runtime import use_backend
from ..attention.packing import Packing
from .twin import Twin

_RANDOM = {"bernoulli", "bernoulli_", "uniform_", "normal_", "rand", "randn"}
_RANKINGS = {"sort", "topk", "kthvalue"}
_SCANS = {"cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"}
_EXTREMES = {"max", "min", "amax", "amin", "argmax", "argmin", "median"}
# Of integers, as in `one_hot` and in counting the tokens of each expert, these only steer a loop.
_SUMS = {"aminmax", "sum", "mean", "var", "std", "var_mean", "logsumexp", "prod", "_softmax", "_log_softmax"}


class Mixing(BaseException):
    """What a layer does across its tokens. It passes through the model's `except Exception`."""


class TwinMode(TorchDispatchMode):  # type: ignore[misc]
    """Each instance draws the same random numbers, and leaves the process's generator alone."""

    def __init__(self, twin: Twin, packing: Packing | None) -> None:
        super().__init__()
        self._twin, self._packing, self._generator = twin, packing, torch.Generator().manual_seed(0)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        is_ours = func.namespace == NAMESPACE  # A backend that is forced may not run on the CPU.
        if "c10d" in func.namespace:  # The other ranks would not join in.
            raise Refusal("it communicates with other processes")
        in_layer = self._packing is not None and self._packing.in_layer
        # SDPA has the tag even without dropout, and on the CPU does dropout with `bernoulli_`.
        if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in name:
            if in_layer:
                raise Mixing("draws random numbers other than dropout's")
            if name not in _RANDOM:
                raise Refusal(f"it draws random numbers with {name}")
            func, kwargs = func.overloadpacket, kwargs | {"generator": self._generator}
        if (result := self._twin.gemm(func, args)) is None:
            with use_backend("reference") if is_ours else nullcontext():
                result = func(*args, **kwargs)
        # Qwen3.5 splits off the tokens whose states it must keep, which are none.
        is_rest = self._twin.mixers and name == "slice" and not result.numel()
        if in_layer and self._packing is not None and not is_rest:
            _refuse_mixing(name, args, kwargs, result, self._packing.count)
        return result


def _refuse_mixing(
    name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any, tokens: int
) -> None:
    def has_tokens(size: int) -> bool:
        return size > 0 and size % tokens == 0

    if name == "arange" and has_tokens(len(result)):
        raise Mixing("counts its tokens")
    if name == "slice" and _cuts_tokens(has_tokens, *args):
        raise Mixing("slices its tokens")
    if name == "constant_pad_nd" and any(
        has_tokens(args[0].shape[-1 - i // 2]) for i, n in enumerate(args[1]) if n and i > 1
    ):
        raise Mixing("pads or crops its tokens")
    if name == "convolution":
        raise Mixing("has a convolution")
    reduces = name in _RANKINGS | _SCANS | _EXTREMES or (name in _SUMS and args[0].is_floating_point())
    if reduces and any(map(has_tokens, _reduced_sizes(name, args, kwargs))):
        raise Mixing(f"takes a {name.strip('_')} over its tokens")


def _cuts_tokens(
    has_tokens: Callable[[int], bool],
    x: Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> bool:
    """A bound beyond the small batch counts too. Python's open end arrives as the largest integer."""
    is_whole = not start and step == 1 and (end is None or end >= 2**62 or end == x.shape[dim])
    # A width may happen to be a multiple of the number of tokens.
    return has_tokens(x.shape[dim]) and dim % x.dim() < max(x.dim() - 1, 1) and not is_whole


def _reduced_sizes(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[int]:
    shape, place = args[0].shape, 2 if name in ("topk", "kthvalue") else 1
    dims = args[place] if len(args) > place else kwargs.get("dim", -1 if name in _RANKINGS else None)
    if isinstance(dims, Tensor) or not shape:  # The larger of two tensors, or of one number.
        return []
    return [shape[dims]] if type(dims) is int else [shape[dim] for dim in dims or range(len(shape))]
