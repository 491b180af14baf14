"""What stands in for transformers' mask functions: a mask that is dense only if some code reads it."""

import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from itertools import product
from types import BuiltinFunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import functional

from ..._compat import subclasses
from ..._compat.attention import IMPLEMENTATION, attention_implementation
from ..._compat.modes import has_function_modes
from ..._compat.modules import is_compiled
from ...ops.attention.documents import Visibility
from ...ops.loss.loop import may_wait
from ...runtime import backends
from ..calls import replayed
from ..lazy import Lazy
from .layout import Layout
from .packing import Packing

_MASKING = "transformers.masking_utils"
_FUNCTIONS = {
    f"create_{window}{kind}_mask"
    for window in ("", "sliding_window_")
    for kind in ("causal", "bidirectional")
}
# Their arguments, by all the names that they have had. Any other one means another kind of mask.
_ROLES = {
    **{name: name for name in ("config", "attention_mask", "position_ids", "cache_position", "layer_idx")},
    **dict.fromkeys(("inputs_embeds", "input_embeds"), "embeds"),
    **dict.fromkeys(("cache", "past_key_values"), "cache"),
}
_PROBE_WINDOW = 3


@dataclass(eq=False)
class Batch:
    """The 2-D mask of a model's call, its copy on the host, and what the layers need to drop its pads."""

    attention_mask: Tensor
    real: Tensor
    packing: Packing | None = None
    drop: Any = None


class _Current(threading.local):
    batch: Batch | None = None


CURRENT = _Current()


@dataclass(eq=False)
class Meaning:
    """All that a `Mask` knows. It outlives a copy of the tensor, such as offloading makes."""

    layout: Layout
    batch: Batch | None = None

    @cached_property
    def packed(self) -> Layout:
        assert self.batch is not None
        return replace(self.layout, packing=self.batch.packing)


class Mask(Lazy):
    """Once it has been read it may have been changed, and then it is just a dense mask."""

    meaning: Meaning

    @classmethod
    def of(cls, meaning: Meaning) -> "Mask":
        layout = meaning.layout
        rows, length = layout.real.shape if layout.packing is None else (1, layout.packing.count)
        mask = cls.empty((rows, 1, length, length), layout.dtype, layout.device)
        mask.meaning = meaning
        return mask

    def make(self) -> Tensor:
        layout = replace(self.meaning.layout)  # Not the dense mask that attention may have saved.
        if layout.packing is None:
            return layout.dense
        layout.packing.has_dense_mask = True
        return layout.dense_of_packed()

    def without_values(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self.made is None and name == "detach":  # As a reentrant checkpoint does.
            return self
        if self.made is None and name == "requires_grad" and args[1:] == (False,):
            return None
        if self.made is None and name == "to":  # As Accelerate does.
            like = torch.empty(0, dtype=self.dtype, device=self.device)
            return self if func(like, *args[1:], **kwargs) is like else NotImplemented
        return NotImplemented


def meaning_of(mask: object) -> Meaning | None:
    return mask.meaning if type(mask) is Mask and mask.made is None else None


def is_mask_function(function: object) -> bool:
    home = getattr(function, "__globals__", {}).get("__name__", "")  # A patch may have copied the others.
    names = (getattr(function, name, None) for name in ("__module__", "__name__"))
    return next(names) == _MASKING and next(names) in _FUNCTIONS and home.startswith("transformers.")


def mask_function_for(module: nn.Module, function: Any, copies: dict[int, Any]) -> Any:
    """What to call in place of `function`. `copies` lasts for one call of the module's forward."""
    return function if is_compiling() else partial(_create, module, function, copies)


def can_skip_masks(mask: Tensor) -> bool:
    """Whether nothing traces or patches torch, and the host may look at this tensor."""
    is_patched = (
        type(functional.scaled_dot_product_attention) is not BuiltinFunctionType or has_function_modes()
    )
    return not (subclasses.MISSING or is_patched or backends.forced == "reference") and may_wait(mask)


def _create(module: nn.Module, function: Any, copies: dict[int, Any], /, *args: Any, **kwargs: Any) -> Any:
    given = {_ROLES.get(name): value for name, value in kwargs.items() if value is not None}
    if args or None in given or not _is_first_pass(given):
        return function(*args, **kwargs)
    embeds, mask, positions = given["embeds"], given.get("attention_mask"), given.get("position_ids")
    is_current = CURRENT.batch is not None and CURRENT.batch.attention_mask is mask
    batch = replayed(module, "batch", CURRENT.batch if is_current else None)
    drops, implementation = (
        batch is not None and batch.packing is not None,
        attention_implementation(given.get("config")),
    )
    is_served = implementation == "sdpa" or (drops and implementation == "eager")
    if not is_served or not (drops or can_skip_masks(embeds)) or not is_mask_function(function):
        return function(**kwargs)
    roles = tuple((name, value is not None) for name, value in kwargs.items())
    builder = sys.modules[_MASKING].ALL_MASK_ATTENTION_FUNCTIONS[implementation]
    found = _recognize(function, builder, implementation, getattr(given["config"], "is_causal", True), roles)
    if found is None or ("cache_position" in given and not _counts_from_zero(given["cache_position"])):
        return function(**kwargs)
    (causal, window), separates = found
    if window is not None:
        if type(size := getattr(given["config"], "sliding_window", None)) is not int or size < 1:
            return function(**kwargs)
        window = size + window - _PROBE_WINDOW if size + window - _PROBE_WINDOW < embeds.shape[1] else None
    real, starts = _on_host(embeds.shape[:2], mask, positions if separates else None, batch, copies)
    if window is None and starts is None and real.all():  # transformers need not wait to find the same.
        return function(
            **kwargs | {name: None for name in ("attention_mask", "position_ids") if name in kwargs}
        )
    dtype = torch.bool if implementation == "sdpa" else embeds.dtype
    layout = Layout(real, starts, Visibility(causal, window), dtype, embeds.device)
    if not drops and any(map(is_compiled, module.modules())):  # It would break their graphs.
        return layout.dense
    return Mask.of(Meaning(layout, batch if drops else None))


def _is_first_pass(given: dict[Any, Any]) -> bool:
    """Whether the queries are the keys, and the arguments have their usual shapes."""
    embeds, mask, positions = given.get("embeds"), given.get("attention_mask"), given.get("position_ids")
    if type(embeds) is not Tensor or embeds.dim() < 3 or embeds.shape[1] < 2 or not embeds.shape[0]:
        return False
    shape, cache = embeds.shape[:2], given.get("cache")
    if mask is not None and (type(mask) is not Tensor or mask.shape != shape):
        return False
    if (
        mask is None
        and positions is not None
        and (type(positions) is not Tensor or positions.shape not in (shape, (1, shape[1])))
    ):
        return False
    return cache is None or (is_dynamic_cache(cache) and cache.get_seq_length(given.get("layer_idx", 0)) == 0)


def is_dynamic_cache(value: object) -> bool:
    return type(value) is sys.modules["transformers.cache_utils"].DynamicCache


def _counts_from_zero(positions: Tensor) -> bool:
    return positions.tolist() == [*range(len(positions))]


def _on_host(
    shape: Sequence[int],
    mask: Tensor | None,
    positions: Tensor | None,
    batch: Batch | None,
    copies: dict[int, Any],
) -> tuple[Tensor, Tensor | None]:
    """Which positions are real, and where documents start if any row has several."""

    def copy(tensor: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
        if id(tensor) not in copies:
            copies[id(tensor)] = tensor, convert(tensor.cpu())
        return copies[id(tensor)][1]  # type: ignore[no-any-return]

    if mask is not None:
        return batch.real if batch is not None else copy(mask, lambda host: host != 0), None
    real = torch.ones(*shape, dtype=torch.bool, device="cpu")
    starts = None if positions is None else copy(positions, _starts).expand(*shape)
    return real, starts if starts is not None and starts[:, 1:].any() else None


def _starts(positions: Tensor) -> Tensor:
    return functional.pad(positions.diff() != 1, (1, 0), value=True)


@lru_cache(maxsize=64)
def _recognize(
    function: Any, builder: Any, implementation: str, is_causal: Any, roles: tuple[tuple[str, bool], ...]
) -> tuple[Visibility, bool] | None:
    """What a mask function makes of such arguments, by its numbers, and whether positions part documents."""
    if builder.__module__ != _MASKING:
        return None
    with subclasses.isolated(), torch.device("cpu"):
        real = torch.tensor([[1] * 9, [1] * 6 + [0] * 3, [0, 0, 1, 1, 0, 1, 1, 1, 1]], device="cpu")
        positions = torch.tensor(
            [[*range(9)], [0, 1, 2, 3, 4, 5, 0, 0, 1], [3, 4, 7, 8, 9, 10, 11, 11, 2]], device="cpu"
        )
        samples = {
            "config": SimpleNamespace(
                is_causal=is_causal, sliding_window=_PROBE_WINDOW, **{IMPLEMENTATION: implementation}
            ),
            "embeds": torch.zeros(3, 9, 1, dtype=torch.float32, device="cpu"),
            "attention_mask": real,
            "position_ids": positions,
            "cache_position": positions[0],
            "cache": sys.modules["transformers.cache_utils"].DynamicCache(),
            "layer_idx": 0,
        }
        try:
            dense = function(
                **{name: samples[_ROLES[name]] if is_given else None for name, is_given in roles}
            )
        except (AttributeError, TypeError, ValueError, IndexError):
            return None
        has_mask = ("attention_mask", True) in roles
        real = real != 0 if has_mask else torch.ones_like(real, dtype=torch.bool)
        dtype = torch.bool if implementation == "sdpa" else torch.float32
        windows = None, _PROBE_WINDOW, _PROBE_WINDOW + 1
        for causal, window, separates in product((True, False), windows, {False, not has_mask}):
            sees, starts = Visibility(causal, window), _starts(positions) if separates else None
            ours = Layout(real, starts, sees, dtype, real.device).dense
            if isinstance(dense, Tensor) and dense.dtype == dtype and torch.equal(dense, ours):
                return sees, separates
    return None
