"""What a model is like now: what may watch its insides, and all that a proof about it took as fixed."""

import copy
from collections.abc import Collection, Hashable, Mapping, Sequence
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from ..._compat.attention import checkpoints_reentrantly
from ..._compat.modules import hooks_of, is_compiled, is_watched, own_parameters
from ..._compat.parallel import FSDP_MANAGED
from ..binding import free_slot
from ..calls import is_ordinary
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


def settings_of(modules: Sequence[Any]) -> Hashable:
    found: list[Any] = []
    for module in modules:
        found += type(module), type(module).forward, is_ordinary(own_parameters(module).get("weight"))
        found.append(getattr(vars(module).get("forward"), "__func__", None))
        _add_settings(found, vars(module))
        if has_users_code(module):
            found += [value.shape for value in vars(module).values() if isinstance(value, Tensor)]
    for config in {id(each): each for module in modules if (each := vars(module).get("config"))}.values():
        _add_settings(found, getattr(config, "__dict__", {}))
    return tuple(found)


def _add_settings(found: list[Any], attributes: Mapping[str, Any]) -> None:
    for name, value in attributes.items():
        if (kind := type(value)) in _SCALARS:
            found.append(value)
        elif kind in _CONTAINERS and value and name not in _TORCHS:
            found += [each for each in (value.values() if kind is dict else value) if type(each) in _SCALARS]


def copy_settings(module: nn.Module) -> dict[str, Any]:
    """Those attributes that `settings_of` sees whole, such as an adapter's switches."""

    def is_plain(value: Any) -> bool:
        members = value.values() if type(value) is dict else value if type(value) in _CONTAINERS else [value]
        return all(type(each) in _SCALARS for each in members)

    own = {name: copy.copy(x) for name, x in vars(module).items() if name not in _TORCHS and is_plain(x)}
    return {name: value for name, value in own.items() if not callable(value)} | {"training": module.training}


def has_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def obstacle(modules: Sequence[nn.Module], *, zeroes: bool) -> str | None:
    """Something that a twin does not have. `modules` are the model and all inside it."""
    if is_watched(type(modules[0])):
        return "a global hook may be watching"
    if not zeroes and any(vars(module).get(FSDP_MANAGED) for module in modules):
        return _SHARDED
    for module in modules[1:]:
        if is_compiled(module):
            return "a part of it is compiled"
        if "forward" in vars(module) and free_slot(module) is None:
            return f"a {type(module).__name__} in it has a forward of its own"
    return None if zeroes else watcher(modules[1:], _HARMLESS)


def obstacle_in_layers(layers: Collection[nn.Module], *, zeroes: bool) -> str | None:
    if zeroes:  # The hooks of a layer itself see the padded batch.
        inner = [module for layer in layers for module in layer.modules() if module is not layer]
        return watcher(inner, (*_HARMLESS, _FSDP))
    return _REENTRANT if has_process_group() and any(map(checkpoints_reentrantly, layers)) else None


def watcher(modules: Sequence[nn.Module], harmless: tuple[str, ...]) -> str | None:
    for module in modules:
        for hook in hooks_of(module):
            if not comes_from(hook, harmless):
                return f"a {type(module).__name__} in it has a hook"
    return None
