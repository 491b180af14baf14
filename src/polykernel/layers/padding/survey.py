"""What a model is like now: what may watch its insides, and all that a proof about it took as fixed."""

import copy
from collections.abc import Collection, Hashable, Sequence
from itertools import chain
from operator import attrgetter
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ..._compat.attention import checkpoints_reentrantly
from ..._compat.many_modules import COMPILED_CALL, Alike, census_of, modules_in
from ..._compat.modules import ACCELERATE_FORWARD, forward_of, hooks_of, is_compiled, is_watched
from ..._compat.parallel import FSDP_MANAGED
from ..binding import free_slot
from ..calls import is_ordinary
from ..record import ATTRIBUTE
from ..rewrite.effects import comes_from
from .copies import has_users_code

_SCALARS = {bool, int, float, str, type(None), FunctionType, BuiltinFunctionType, type}
_CONTAINERS = {list, tuple, dict}
_TORCHS = set(vars(nn.Module()))
# The hooks that collect outputs when asked to, and those of `enable_input_require_grads`.
_HARMLESS = ("transformers.utils.", "transformers.modeling_utils", "peft.utils.other")
_FSDP = "torch.distributed.fsdp."
_SHARDED = "reading the logits would need all ranks to run the model again; pass unpad=True"
_REENTRANT = "DDP could not take a second pass through reentrant checkpoints; pass use_reentrant=False"


class Survey:
    """It is made afresh for each call, while the device may idle, and a model has thousands of modules.

    Few kinds of them, though. So each question is asked of a kind, or of a column of values in one loop in C.
    """

    def __init__(self, model: nn.Module) -> None:
        self.modules, self._kinds, self._hooked = census_of(model)

    def having(self, name: str) -> list[nn.Module]:
        return [module for alike in self._kinds if name in alike.columns for module in alike.modules]

    def settings(self) -> Hashable:
        found: list[Any] = []
        configs: dict[int, Any] = {}
        for modules, places, weights, columns in self._kinds:
            cls, is_users = type(modules[0]), has_users_code(modules[0])
            found += cls, forward_of(cls), is_users, places
            found.append(tuple(map(is_ordinary, weights if len({*map(type, weights)}) > 1 else weights[:1])))
            if "forward" in columns:  # `follow_fsdp` may have replaced it since.
                found += [getattr(vars(each).get("forward"), "__func__", None) for each in modules]
            for name, column in columns.items():
                found += name, _settings_in(column)
                if is_users:
                    found += [value.shape for value in column if isinstance(value, Tensor)]
            configs.update({id(each): each for each in columns.get("config", ()) if each})
        for config in configs.values():
            found += [_settings_in((value,)) for value in getattr(config, "__dict__", {}).values()]
        return tuple(found)

    def obstacle(self, *, zeroes: bool) -> str | None:
        """Something that a twin does not have."""
        if is_watched(type(self.modules[0])):
            return "a global hook may be watching"
        if not zeroes and any(vars(module)[FSDP_MANAGED] for module in self.having(FSDP_MANAGED)):
            return _SHARDED
        for alike in self._kinds[1:]:
            for module in _with_distinct_calls(alike):
                if is_compiled(module):
                    return "a part of it is compiled"
                if "forward" in alike.columns and free_slot(module) is None:
                    return f"a {type(module).__name__} in it has a forward of its own"
        return None if zeroes else _watcher(self._watched(_HARMLESS))

    def obstacle_in_layers(self, layers: Collection[nn.Module], *, zeroes: bool) -> str | None:
        if not zeroes:
            return _REENTRANT if has_process_group() and any(map(checkpoints_reentrantly, layers)) else None
        if not (watched := self._watched((*_HARMLESS, _FSDP))):
            return None
        # The hooks of a layer itself see the padded batch.
        inner = {module for layer in layers for module in modules_in(layer)[1:]}
        return _watcher([module for module in watched if module in inner])

    def watcher(self) -> str | None:
        """Of any module, the model too."""
        harmless = (*_HARMLESS, _FSDP)
        is_clear = all(comes_from(hook, harmless) for hook in hooks_of(self.modules[0]))
        return _watcher(self._watched(harmless) if is_clear else self.modules[:1])

    def _watched(self, harmless: tuple[str, ...]) -> list[nn.Module]:
        modules = (each for each in self._hooked if each is not self.modules[0])
        return [each for each in modules if not all(comes_from(hook, harmless) for hook in hooks_of(each))]


def _settings_in(column: tuple[Any, ...]) -> Hashable:
    """The scalars among the values, and in those that are containers."""
    if (kinds := {*map(type, column)}) <= _SCALARS:
        return column
    if kinds.isdisjoint(_SCALARS) and kinds.isdisjoint(_CONTAINERS):
        return None
    if len(kinds) > 1:
        return tuple(_settings_in((value,)) for value in column)
    if not any(column):
        return None
    members = tuple(chain.from_iterable(map(dict.values, column) if dict in kinds else column))
    if {*map(type, members)} <= _SCALARS:
        return tuple(map(len, column)), members
    # A list that collects tensors is no new setting each time that it grows.
    values = map(dict.values, column) if dict in kinds else column
    return tuple(tuple(each for each in value if type(each) in _SCALARS) for value in values)


def _with_distinct_calls(alike: Alike) -> Collection[nn.Module]:
    """Any other is called through the same functions as one of these."""
    modules, columns = alike.modules, alike.columns
    if COMPILED_CALL in columns or ACCELERATE_FORWARD in columns:
        return modules
    if (forwards := columns.get("forward")) is None:
        return modules[:1]
    if {*map(type, forwards)} != {MethodType}:
        return modules
    functions = [*map(attrgetter("__func__"), forwards)]
    are_ours = functions == [getattr(record, "function", None) for record in columns.get(ATTRIBUTE, ())]
    return dict(zip(map(id, functions), modules, strict=True)).values() if are_ours else modules


def _watcher(modules: Sequence[nn.Module]) -> str | None:
    return f"a {type(modules[0]).__name__} in it has a hook" if modules else None


def copy_settings(module: nn.Module) -> dict[str, Any]:
    """Those attributes that `Survey.settings` sees whole, such as an adapter's switches."""

    def is_plain(value: Any) -> bool:
        members = value.values() if type(value) is dict else value if type(value) in _CONTAINERS else [value]
        return all(type(each) in _SCALARS for each in members)

    own = {name: copy.copy(x) for name, x in vars(module).items() if name not in _TORCHS and is_plain(x)}
    return {name: value for name, value in own.items() if not callable(value)} | {"training": module.training}


def has_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()
