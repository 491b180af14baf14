"""What stands in for transformers' mask functions: a mask that is dense only if some code reads it."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from types import BuiltinFunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import functional

from ..._compat import subclasses
from ..._compat.attention import attention_implementation
from ..._compat.modes import has_function_modes
from ..._compat.modules import is_compiled
from ..._compat.versions import version_of
from ...ops._context import autocast_dtype, may_wait
from ...runtime import backends
from ..buckets import Buckets
from ..calls import replayed
from ..decorators import redecorated, with_globals, wrapper_chain
from ..lazy import Lazy
from .layout import DeviceLayout, Layout
from .packing import Packing
from .recognition import FOR_ALL_LAYERS, ROLES, document_starts, is_dynamic_cache, is_mask_function, rule_of

MAKES_MASKS = "_polykernel_mask"
_LONG_PROMPT = 8192  # From here on, cuDNN's faster kernel makes up for its planning.


@dataclass(eq=False)
class Batch:
    """The 2-D mask of a model's call, its copy on the host, and what the layers need to drop its pads."""

    attention_mask: Tensor
    real: Tensor
    packing: Packing | None = None
    drop: Any = None
    buckets: Buckets | None = None  # From the list of layers, if it could run this batch as graphs.
    version: object = field(init=False)

    def __post_init__(self) -> None:
        self.version = None if self.attention_mask.is_inference() else version_of(self.attention_mask)

    def is_current(self) -> bool:
        """Whether the mask is as it was. A model may edit it before its layers run."""
        mask = self.attention_mask
        if mask.is_cpu or self.version is None:
            return self.real.equal(mask.cpu() != 0)
        return version_of(mask) == self.version


class _Current(threading.local):
    batch: Batch | None = None
    is_prompt: bool = False  # Whose length is new in most calls, so that cuDNN would make a plan for each.


CURRENT = _Current()


@dataclass(eq=False)
class Meaning:
    """All that a `Mask` knows. It outlives a copy of the tensor, such as offloading makes."""

    layout: Layout | DeviceLayout
    batch: Batch | None = None

    @cached_property
    def packed(self) -> "Mask":
        """What the layers that drop the pads get in its place."""
        assert self.batch is not None and isinstance(self.layout, Layout)
        return Mask.of(Meaning(replace(self.layout, packing=self.batch.packing)))


class Mask(Lazy):
    """Once it has been read it may have been changed, and then it is just a dense mask."""

    meaning: Meaning

    @classmethod
    def of(cls, meaning: Meaning) -> "Mask":
        layout = meaning.layout
        rows, length = layout.shape
        mask = cls.empty((rows, 1, length, length), layout.dtype, layout.device)
        mask.meaning = meaning
        return mask

    def make(self) -> Tensor:
        if isinstance(self.meaning.layout, DeviceLayout):
            return self.meaning.layout.in_place_of_documents("a layer reads its mask")
        layout = replace(self.meaning.layout)  # Not the dense mask that attention may have saved.
        if layout.packing is None:
            return layout.dense
        layout.packing.has_dense_mask = True
        return layout.dense_of_packed()

    def without_values(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self.made is None and name == "detach":  # As a reentrant checkpoint does.
            return self
        if (name in ("grad", "grad_fn") and len(args) == 1) or (
            name == "requires_grad" and args[-1] is False
        ):
            return None
        if self.made is None and name == "to":  # As Accelerate does.
            like = torch.empty(0, dtype=self.dtype, device=self.device)
            return self if func(like, *args[1:], **kwargs) is like else NotImplemented
        return NotImplemented


class AttendingMask(Lazy):
    """While nothing has read it, it has its own way to attend. Its cache makes it, by `MAKES_MASKS`."""

    def attend(self, module: nn.Module, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


def meaning_of(mask: object) -> Meaning | None:
    return mask.meaning if type(mask) is Mask and mask.made is None else None


def mask_function_for(module: nn.Module, function: Any, copies: dict[int, Any]) -> Any:
    """What to call in place of `function`. `copies` lasts for one call of the module's forward."""
    return function if is_compiling() else partial(_create, module, function, copies)


def sdpa_is_patched() -> bool:
    return type(functional.scaled_dot_product_attention) is not BuiltinFunctionType


def can_skip_masks(mask: Tensor) -> bool:
    """Whether nothing traces or patches torch, and the host may look at this tensor."""
    is_patched = sdpa_is_patched() or has_function_modes()
    return not (subclasses.MISSING or is_patched or backends.forced == "reference") and may_wait(mask)


def _create(module: nn.Module, function: Any, copies: dict[int, Any], /, *args: Any, **kwargs: Any) -> Any:
    given = {ROLES.get(name): value for name, value in kwargs.items() if value is not None}
    own = getattr(given.get("cache"), MAKES_MASKS, None)
    if args or None in given or not (own or _is_first_pass(given)) or not is_mask_function(function):
        return function(*args, **kwargs)
    if function.__name__ == FOR_ALL_LAYERS:
        return _with_stand_ins(function, partial(mask_function_for, module, copies=copies))(**kwargs)
    if own:
        return own(function, kwargs, given)
    embeds, mask = given["embeds"], given.get("attention_mask")
    batch = replayed(module, "batch", batch_of(mask))
    drops = batch is not None and batch.packing is not None
    implementation = attention_implementation(given.get("config")) or ""
    is_served = (
        implementation in ("sdpa", "eager") if drops else implementation == "sdpa" and can_skip_masks(embeds)
    )
    rule = rule_of(function, kwargs, implementation) if is_served else None
    if rule is None or ("cache_position" in given and not _counts_from_zero(given["cache_position"])):
        return function(**kwargs)
    # The graphs of a bucket serve rows of any length.
    is_rounded = batch is not None and batch.packing is not None and batch.packing.is_rounded
    sees = rule.sees if is_rounded else rule.sees.within(embeds.shape[1])
    positions = given.get("position_ids") if rule.separates else None
    real, starts = on_host(embeds.shape[:2], mask, positions, batch, copies)
    is_half = (autocast_dtype(embeds) or embeds.dtype).itemsize == 2
    suits_flash = CURRENT.is_prompt and embeds.is_cuda and is_half and embeds.shape[1] < _LONG_PROMPT
    if sees.window is None and starts is None and not (drops or suits_flash) and real.all():
        # transformers need not wait to find the same.
        return function(**kwargs | dict.fromkeys(kwargs.keys() & {"attention_mask", "position_ids"}))
    layout = Layout(
        real, starts, sees, torch.bool if implementation == "sdpa" else embeds.dtype, embeds.device
    )
    if not drops and any(map(is_compiled, module.modules())):  # It would break their graphs.
        return layout.dense
    return Mask.of(Meaning(layout, batch if drops else None))


def _with_stand_ins(decorated: Any, stand_in: Callable[[Any], Any]) -> Any:
    """A copy of a function that finds mask functions among its globals, or in a table there."""
    function = wrapper_chain(decorated)[-1]
    names = function.__globals__
    used = {name: _replaced(names[name], stand_in) for name in function.__code__.co_names if name in names}
    return redecorated(decorated, with_globals(function, used))


def _replaced(value: Any, stand_in: Callable[[Any], Any]) -> Any:
    if type(value) is dict:
        return {name: _replaced(each, stand_in) for name, each in value.items()}
    return stand_in(value) if is_mask_function(value) else value


def batch_of(mask: Tensor | None) -> Batch | None:
    """The current one, if this is its mask or a view that is just like it."""
    if (batch := CURRENT.batch) is None or mask is None:
        return None
    ours, theirs = ((x.data_ptr(), x.shape, x.stride(), x.dtype) for x in (mask, batch.attention_mask))
    return batch if ours == theirs and batch.is_current() else None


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


def _counts_from_zero(positions: Tensor) -> bool:
    return positions.tolist() == [*range(len(positions))]


def on_host(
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
    starts = None if positions is None else copy(positions, document_starts).expand(*shape)
    return real, starts if starts is not None and starts[:, 1:].any() else None
