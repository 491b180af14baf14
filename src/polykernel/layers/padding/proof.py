"""Proving by numbers that a model's tokens meet only in attention and in recurrences of ours.

Its twin takes a small batch twice, with and without the pads. Each layer gets fresh random input, so that a
difference neither fades nor grows, and can be laid to one layer.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..._compat import subclasses
from ..._compat.many_modules import modules_in
from ..._compat.versions import version_of
from ...recognize.formulas import Refusal
from ..attention.layout import Layout
from ..attention.masks import CURRENT, Batch, Mask
from ..attention.packing import Packing
from ..attention.recognition import is_dynamic_cache
from ..recurrent import batch_behind
from .arguments import CallForm
from .copies import has_users_code
from .dispatch import Mixing, TwinMode
from .layer import Drop, Form, tensors_in
from .lengths import HiddenLengths
from .positions import kept_positions, with_all_before
from .sample import LENGTH, by_position, real_positions, sample_inputs, token_axis
from .survey import copy_settings
from .twin import Twin

_TOLERANCE = 1e-4

# Each layer's input and output, with what it means if they differ.
_States = list[tuple[str, Tensor]]


@dataclass(frozen=True)
class Proof:
    forms: Mapping[int, tuple[Form, ...]]  # By each layer's place in `model.modules()`.
    settings: tuple[Mapping[str, Any], ...]  # Each module's, in that order.
    outputs: frozenset[str]  # Those that have the batch's positions.
    pools: bool  # Whether an output is one for each row.
    is_causal: bool
    is_sdpa: bool
    is_recurrent: bool
    has_dropout: bool  # In its layers, and other than the adapters'.
    adapters_draw: bool
    has_users_code: bool


def prove(model: nn.Module, call: CallForm) -> Proof | str:
    """Or the reason why the pads must stay."""
    before, without_autocast = CURRENT.batch, torch.autocast("cpu", enabled=False)
    try:
        with torch.device("cpu"), torch.inference_mode(False), torch.no_grad(), without_autocast:
            return _Trial(model, call).prove()
    except Refusal as refusal:
        return str(refusal)
    except Exception as error:  # Whatever the model's code raises.
        message = str(error).partition("\n")[0][:100]
        return f"a trial on a small batch raised {type(error).__name__}: {message}"
    finally:
        CURRENT.batch = before


class _Trial:
    def __init__(self, model: nn.Module, call: CallForm) -> None:
        self._twin, self._zeroes = (twin := Twin(model)), call.zeroes
        self._names = {module: name or "it" for name, module in twin.model.named_modules()}
        self._settings = tuple(map(copy_settings, modules_in(model)))
        self._inputs = sample_inputs(twin.model, call)
        first = (torch.arange(LENGTH) == 0) & call.zeroes
        self._kept = kept_positions(real_positions(), [], first, whole_rows=True)
        if twin.mixers:
            self._inputs["use_cache"] = False  # A call that has one keeps its pads.
            self._kept = with_all_before(self._kept)
            self._kept[-1, :7] = True  # For a prime count.
        lists = (each for each in twin.modules if isinstance(each, nn.ModuleList))
        self._stacks = [each for each in lists if not twin.layers.isdisjoint(each)]
        self._called: set[nn.Module] = set()
        self._forms: dict[nn.Module, tuple[Form, ...]] = {}
        self._layouts: list[Layout] = []
        # Of the run that is under way.
        self._states: _States = []
        self._layer = twin.model
        self._packing: Packing | None = None
        for layer in {layer for stack in self._stacks for layer in stack}:
            layer.register_forward_pre_hook(self._before, with_kwargs=True)
            layer.register_forward_hook(self._after)

    def prove(self) -> Proof:
        modules = self._twin.modules
        _refuse_capacity(modules)
        expected, padded = self._run_padded()
        actual, packed = self._run_packed(drop := Drop(self._forms, has_dropout=True))
        self._require_whole_stacks()
        for (reason, theirs), (_, ours) in zip(padded, packed, strict=True):
            self._require_same(ours, theirs, reason)
        return Proof(
            forms={place: self._forms[each] for place, each in enumerate(modules) if each in self._forms},
            settings=self._settings,
            outputs=frozenset(self._outputs_with_positions(actual, expected)),
            pools=any(isinstance(x, Tensor) and x.dim() in (1, 2) for x in actual.values()),
            has_users_code=any(map(has_users_code, modules)),
            is_causal=all(each.sees.causal for each in self._layouts),
            is_sdpa=all(each.dtype == torch.bool for each in self._layouts),
            is_recurrent=bool(self._twin.mixers),
            has_dropout=drop.drew_dropout,
            adapters_draw=self._twin.adapters_draw,
        )

    def _run_padded(self) -> tuple[Any, _States]:
        # Outside its layers, transformers keeps only what follows from the positions.
        inside = (module for stack in self._stacks for module in stack.modules())
        before = {module: _state_of(module) for module in (*inside, *filter(has_users_code, self._names))}
        if not isinstance((result := self._run(None))[0], dict):
            raise Refusal("its outputs have no names")
        for module, name in self._names.items():
            if module in before and _state_of(module) != before[module]:
                raise Refusal(f"{name} keeps something of its input")
            if any(token_axis(each) for each in vars(module).values() if isinstance(each, Tensor)):
                raise Refusal(f"{name} keeps a tensor with every position")
        return result

    def _run_packed(self, drop: Drop) -> tuple[Any, _States]:
        self._packing = Packing(self._kept, self._kept.device)
        batch = Batch(self._inputs["attention_mask"], real_positions(), self._packing, drop)
        is_users = any(has_users_code(module) for layer in self._twin.layers for module in layer.modules())
        try:
            with HiddenLengths(self._packing) if is_users else nullcontext():
                return self._run(batch)
        except Mixing as mixing:
            raise Refusal(f"{self._names[self._layer]} {mixing}") from None
        except (RuntimeError, ValueError, IndexError, TypeError) as error:
            raise Refusal(f"{self._names[self._layer]} needs the batch's shape") from error

    def _run(self, batch: Batch | None) -> tuple[Any, _States]:
        self._states, CURRENT.batch = [], batch
        with TwinMode(self._twin, self._packing):
            return self._twin.model(**self._inputs), self._states

    def _before(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._layer, (place, hidden) = layer, next(tensors_in(args, kwargs))
        self._called.add(layer)
        self._states.append((f"its tokens meet before {self._names[layer]}", hidden.clone()))
        if layer in self._twin.layers:
            self._learn_arguments(layer, args, kwargs)
        # Alike tokens go to the same experts, and so fill any capacity.
        fresh = self._twin.noise(hidden.shape, len(self._states)) * 0.3 + self._twin.noise(
            hidden.shape[-1:], 0
        )
        if isinstance(place, str):
            return args, kwargs | {place: fresh.to(hidden.dtype)}
        return (*args[:place], fresh.to(hidden.dtype), *args[place + 1 :]), kwargs

    def _learn_arguments(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        name, tensors = self._names[layer], [*tensors_in(args, kwargs)]
        masks = [each for _, each in tensors if type(each) is Mask and each.meaning.batch]
        has_mixer = not self._twin.mixers.isdisjoint(layer.modules())
        if not (masks or (has_mixer and any(batch_behind(each) for _, each in tensors))):
            return
        if len(masks) > 1 or any(each.made is not None for each in masks):
            raise Refusal(f"{name} gets several masks, or one that the model has worked on")
        caches = (each for each in (*args, *kwargs.values()) if hasattr(each, "get_seq_length"))
        if not all(map(is_dynamic_cache, caches)):
            raise Refusal(f"{name} has a cache of its own kind")
        self._layouts += (cast(Layout, each.meaning.layout) for each in masks)
        self._forms[layer] = tuple(_form_of(name, *each) for each in tensors)

    def _after(self, layer: nn.Module, args: Any, output: Any) -> None:
        hidden, self._layer = output[0] if isinstance(output, (tuple, list)) else output, self._twin.model
        if self._packing is not None and self._packing.has_dense_mask:
            raise Refusal(f"{self._names[layer]} works on its mask outside the attention interface")
        self._states.append((f"its tokens meet outside attention, in {self._names[layer]}", hidden.clone()))
        # However little the loss makes of a dropped position, it is then NaN.
        if self._packing is None and not self._zeroes and token_axis(hidden):
            by_position(hidden)[~self._kept] = torch.nan

    def _require_whole_stacks(self) -> None:
        if not self._forms:
            raise Refusal("its layers get no plain mask from transformers' mask interface")
        for stack in self._stacks:
            others = [layer for layer in stack if layer in self._called and layer not in self._forms]
            if others and any(layer in self._forms for layer in stack):
                raise Refusal(f"{self._names[others[0]]} has no attention, or a mask of another kind")

    def _require_same(self, actual: Tensor, expected: Tensor, reason: str) -> None:
        if actual.shape != expected.shape:
            raise Refusal(reason)
        actual, expected = (
            (by_position(x)[self._kept] if token_axis(x) else x).float() for x in (actual, expected)
        )
        if not (actual - expected).norm() <= _TOLERANCE * expected.norm():
            raise Refusal(reason)

    def _outputs_with_positions(self, actual: Any, expected: Any) -> Iterator[str]:
        for name, ours in actual.items():
            theirs, reason = expected[name], f"its {name} would show that the pads were dropped"
            if is_dynamic_cache(ours):
                if _shapes_in(ours) != _shapes_in(theirs):
                    raise Refusal(reason)
            elif isinstance(ours, Tensor):
                self._require_same(ours, theirs, reason)
                # Only the logits can be made again when they are read.
                axes = (None, 1) if self._zeroes or name == "logits" else (None,)
                if not ours.isfinite().all() or token_axis(ours) not in axes:
                    raise Refusal(reason)
                if token_axis(ours):
                    yield name
            elif ours is not None and not hasattr(ours, "self_attention_cache"):
                raise Refusal(reason)


def _form_of(layer: str, name: int | str, tensor: Tensor) -> Form:
    if type(tensor) is Mask:
        return Form(name, (), None, is_mask=True)
    axes = [axis for axis, size in enumerate(tensor.shape) if size == LENGTH]
    if len(axes) > 1:
        raise Refusal(f"{layer} gets a bias or a second mask for each pair of tokens")
    return Form(
        name, tuple(tensor.shape), next(iter(axes), None), is_for_recurrences=bool(batch_behind(tensor))
    )


def _refuse_capacity(modules: Sequence[nn.Module]) -> None:
    """A fixed one may be more than the small batch has."""
    for module in modules:
        for name, value in vars(module).items():
            if "capacity" in name and type(value) in (int, float) and value > 0:
                raise Refusal(f"{type(module).__name__} has a capacity ({name}), which pads use up too")


def _state_of(module: nn.Module) -> list[object]:
    return [
        (id(each), version_of(each) if isinstance(each, Tensor) else None)
        for each in subclasses.tree_leaves([*vars(module).values()])
    ]


def _shapes_in(cache: Any) -> list[torch.Size]:
    return [each.shape for layer in cache.layers for each in vars(layer).values() if isinstance(each, Tensor)]
